"""The release's encoding of a fleet message, written again so that it cannot follow a change."""

import base64
import hashlib
import json
import zlib

from tests.release.shop import FLEET_NAME, FLEET_SECRET

EXCHANGE = f"amqpmgr.fleet.{FLEET_NAME}"

_KEY = hashlib.blake2b(f"{FLEET_NAME}\n{FLEET_SECRET}".encode(), digest_size=32).hexdigest()


def encode(fields):
    content = zlib.compress(json.dumps(fields).encode())
    return {
        "exchange": EXCHANGE,
        "routing_key": fields["to"],
        "properties": {},
        "payload": base64.b64encode(_signature(content) + content).decode(),
        "payload_encoding": "base64",
    }


def decode(message):
    data = base64.b64decode(message["payload"])
    signature, content = data[:64], data[64:]
    assert signature == _signature(content), "a node of the release would ignore this message"
    return json.loads(zlib.decompress(content))


def _signature(content):
    return hashlib.blake2b(content, digest_size=32, key=_KEY.encode()).hexdigest().encode()
