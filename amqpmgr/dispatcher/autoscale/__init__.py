"""Sizes each pool that has `maxprocs` to its backlog.

In each round, a `PoolSampler` measures the pool, a `Scaler` decides its size, and the
`Autoscaler` starts or stops processes, as far as the node's limits allow.
"""
