"""The children's output, the dispatcher's own logs, and its events."""
