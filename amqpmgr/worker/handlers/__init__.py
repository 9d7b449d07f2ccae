"""The kinds of handler that a worker can run for a message."""
