"""The answer to `status`."""
