"""Notifies a webhook or a command when a problem begins, and when it ends."""
