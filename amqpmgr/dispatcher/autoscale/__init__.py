"""Sizes each pool that has `maxprocs` to its backlog."""
