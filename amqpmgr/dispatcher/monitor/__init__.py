"""Polls the queues, and works out which processes are subscribed to them."""
