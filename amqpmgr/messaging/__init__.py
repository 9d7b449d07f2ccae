"""Talks to RabbitMQ: connections, queues, publishing and messages."""
