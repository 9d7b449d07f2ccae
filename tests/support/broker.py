import queue

import pika

from amqpmgr.demo.servers import HOST


class Broker:
    """The tests' own view of RabbitMQ, through pika alone."""

    def __init__(self, server):
        self.port = server.port
        self.url = f"amqp://{HOST}:{server.port}"
        self.section = f"[amqp]\nport = {server.port}\n"
        self.managed = f"{self.section}management_url = http://{HOST}:{server.management_port}\n"

    def __enter__(self):
        self._connection = pika.Connection(pika.ConnectionParameters(HOST, self.port))
        self.channel = self._connection.channel()
        self._confirms = queue.SimpleQueue()
        self._sent = self._confirmed = 0
        self.channel.confirm_delivery(lambda frame: self._confirms.put(frame.method.delivery_tag))
        return self

    def __exit__(self, *_):
        self._connection.close()

    def declare(self, name, **arguments):
        self.channel.queue_declare(name, durable=True, arguments=arguments)

    def publish(self, name, bodies, **properties):
        for body in bodies:
            self.channel.basic_publish("", name, body, pika.BasicProperties(**properties))
            self._sent += 1
        while self._confirmed < self._sent:
            self._confirmed = max(self._confirmed, self._confirms.get(timeout=30))

    def look(self, name):
        """The passive declare's reply, or None if there is no such queue."""
        channel = self._connection.channel()
        try:
            return channel.queue_declare(name, passive=True).method
        except pika.exceptions.ChannelClosedByBroker:
            return None
        finally:
            channel.close()

    def ready(self, name):
        return (found := self.look(name)) and found.message_count

    def consumers(self, name):
        return (found := self.look(name)) and found.consumer_count

    def take(self, name):
        """Empties a queue, and returns the properties and body of each message."""
        taken = []
        while (message := self.channel.basic_get(name, auto_ack=True))[0]:
            taken.append(message[1:])
        return taken
