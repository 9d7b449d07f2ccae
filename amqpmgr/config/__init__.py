"""Turns ini text into frozen, typed settings."""
