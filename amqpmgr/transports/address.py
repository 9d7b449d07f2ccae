"""Names a queue on a server, and opens the transport for it."""

from typing import Any, NamedTuple

from amqpmgr.config.servers import Amqp, Beanstalk, Redis, Server, server_from_json
from amqpmgr.transports.base import Transport


class Address(NamedTuple):
    server: Server
    queue: str

    def connect(self) -> Transport:
        # Import late, so that only the client library in use is loaded.
        match self.server:
            case Amqp():
                from amqpmgr.transports.amqp import AmqpTransport

                return AmqpTransport(self.server, self.queue)
            case Redis():
                from amqpmgr.transports.redis import RedisTransport

                return RedisTransport(self.server, self.queue)
            case Beanstalk():
                from amqpmgr.transports.beanstalk import BeanstalkTransport

                return BeanstalkTransport(self.server, self.queue)
        raise TypeError(f"no transport runs on {self.server}")

    def as_json(self) -> dict[str, Any]:
        return {"server": self.server.as_json(), "queue": self.queue}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Address":
        return cls(server_from_json(values["server"]), values["queue"])
