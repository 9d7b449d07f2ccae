"""Ordered queues of bytes on RabbitMQ, Redis and beanstalkd, for the write queue and reports."""
