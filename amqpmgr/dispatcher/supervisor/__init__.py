"""Pools and processes, and their adoption from the journal. It imports no policy."""
