"""Starts, signals and reaps operating-system processes, and knows nothing of pools."""
