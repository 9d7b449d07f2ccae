"""Errors, files, hashes and /proc. Every other package may use these."""
