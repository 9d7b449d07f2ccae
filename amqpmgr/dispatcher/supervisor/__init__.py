"""Pools and processes, and the journal from which they are adopted. It imports no policy."""
