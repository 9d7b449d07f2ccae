"""A new, empty vhost, seen through the management API, which gives messages as JSON."""

import base64
import http.client
import json
import uuid
from urllib.parse import quote

from tests.support.waiting import wait_for

_LOGIN = {"Authorization": f"Basic {base64.b64encode(b'guest:guest').decode()}"}
_FIELDS = {
    "exchanges": ("name", "type", "durable", "auto_delete", "internal", "arguments"),
    "queues": ("name", "durable", "auto_delete", "arguments"),
    "bindings": ("source", "destination", "destination_type", "routing_key", "arguments"),
}


class Vhost:
    def __init__(self, server):
        self._server = server
        self.name = f"v{uuid.uuid4().hex[:10]}"
        self.port = server.port
        self.section = f"[amqp]\nport = {server.port}\nvhost = {self.name}\n"

    def __enter__(self):
        self._ask("PUT", "vhosts")
        self._ask("PUT", "permissions", "guest", configure=".*", write=".*", read=".*")
        return self

    def __exit__(self, *_):
        self._ask("DELETE", "vhosts")

    def topology(self):
        """Every exchange, queue and binding that a client has declared."""
        definitions = self._ask("GET", "definitions")
        return {
            kind: sorted(({f: item[f] for f in fields} for item in definitions[kind]), key=str)
            for kind, fields in _FIELDS.items()
        }

    def declare(self, topology):
        """Fails, as a client's declare would, on anything that exists with other arguments."""
        existing = {queue["name"] for queue in self.topology()["queues"]}
        # The release declares these only if they are missing, so their arguments may change.
        taken = {name for name in existing if name.endswith((".dead", "_AE", ".undelivered"))}
        taken |= existing & {"refunds"}  # the release made it as a `deliver_to`, without its keys
        for kind in ("exchanges", "queues"):
            for item in topology[kind]:
                if kind == "exchanges" or item["name"] not in taken:
                    self._ask("PUT", kind, item["name"], **item)
        for binding in topology["bindings"]:
            ends = "e", binding["source"], binding["destination_type"][0], binding["destination"]
            self._ask("POST", "bindings", *ends, **binding)

    def declare_queue(self, name):
        self._ask("PUT", "queues", name, durable=True)

    def tap(self, exchange, *keys):
        """Returns the name of a new queue that gets a copy of what the exchange routes."""
        self.declare_queue(name := f"tap-{uuid.uuid4().hex[:6]}")
        for key in keys or [""]:
            self._ask("POST", "bindings", "e", exchange, "q", name, routing_key=key)
        return name

    def publish(self, message):
        """Takes a message in the form that `take` gives."""
        exchange = message["exchange"] or "amq.default"
        assert self._ask("POST", "exchanges", exchange, "publish", **message)["routed"]

    def take(self, queue):
        """Removes the messages that are ready, and returns them."""
        wanted = {"count": 1000, "ackmode": "ack_requeue_false", "encoding": "auto"}
        fields = ("exchange", "routing_key", "payload", "payload_encoding")
        return [
            {name: message[name] for name in fields} | {"properties": message["properties"] or {}}
            for message in self._ask("POST", "queues", queue, "get", **wanted)
        ]

    def take_one(self, queue):
        (message,) = wait_for(lambda: self.take(queue))
        return message

    def _ask(self, method, kind, /, *names, **body):
        path = "/".join(quote(part, safe="") for part in ("api", kind, self.name, *names))
        connection = http.client.HTTPConnection("127.0.0.1", self._server.management_port, 60)
        connection.request(method, f"/{path}", json.dumps(body) if body else None, _LOGIN)
        with connection.getresponse() as response:
            text = response.read().decode()
        connection.close()
        assert response.status < 300, f"{method} {path}: {text}"
        return json.loads(text or "null")
