"""RabbitMQ. No other package imports pika."""
