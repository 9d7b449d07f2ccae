"""Holds today's code to the first release: what it stored, what it offered, and an upgrade from it.

The samples in tests/samples/release-0.1.0 were written by that release, through `record.py`, and
are never edited. Only `internals.py` imports private parts of the product.
"""
