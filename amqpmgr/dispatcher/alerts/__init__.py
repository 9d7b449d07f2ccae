"""Tells a webhook or a command when trouble begins, and when it ends."""
