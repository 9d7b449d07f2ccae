"""Follows the queues, and finds the consumers that only look alive."""
