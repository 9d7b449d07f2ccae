"""Replaces processes with no gap: restarts, reloads and recycling."""
