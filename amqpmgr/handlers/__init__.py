"""The process file, and the write queue that feeds it."""
