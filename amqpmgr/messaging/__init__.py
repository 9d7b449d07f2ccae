"""Talks to RabbitMQ and beanstalkd: connections, topology, publishing, delay and RPC."""
