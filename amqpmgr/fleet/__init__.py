"""How the nodes of a fleet find and command each other, through RabbitMQ alone."""
