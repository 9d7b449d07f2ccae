"""Talks to RabbitMQ and beanstalkd, behind the interfaces in `base`."""
