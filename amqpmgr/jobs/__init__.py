"""Tasks, job records, unique keys and limits, on top of the client."""
