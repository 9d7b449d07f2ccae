"""Keeps amqpmgr's own queues on the broker in order: repairs the ladder, and renews leases."""
