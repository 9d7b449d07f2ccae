"""Reads Supervisor's files by Supervisor's rules."""
