"""What a worker does for a message that is a job, or that is under a limit."""
