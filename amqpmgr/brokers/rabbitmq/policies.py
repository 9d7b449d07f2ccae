"""A vhost's policies, as the management API lists them, and which of them a queue gets."""

import re
from typing import Any, NamedTuple

from amqpmgr.brokers.rabbitmq.management import Management
from amqpmgr.util.errors import ServerError

EXCHANGE = "exchange"  # used where a type of queue is expected

_APPLIES_TO = {
    "classic": ("all", "queues", "classic_queues"),
    "quorum": ("all", "queues", "quorum_queues"),
    EXCHANGE: ("all", "exchanges"),
}
# RabbitMQ passes over a whole policy if it has a key that the queue's type does not support.
_UNSUPPORTED = {
    "classic": ("delivery-limit", "dead-letter-strategy", "max-in-memory", "max-age", "stream-"),
    "quorum": ("ha-", "queue-mode", "queue-master-locator", "max-priority", "max-age", "stream-"),
    EXCHANGE: (),
}


class Policy(NamedTuple):
    name: str
    pattern: str
    apply_to: str
    priority: int
    definition: dict[str, Any]
    # It applies beside a user's, and only the broker's operator can change it.
    is_operator_policy: bool

    def applies(self, name: str, kind: str) -> bool:
        if self.apply_to not in _APPLIES_TO.get(kind, ()):
            return False
        if any(key.startswith(_UNSUPPORTED[kind]) for key in self.definition):
            return False
        try:
            return bool(re.search(self.pattern, name))
        except re.error:  # in a syntax that only Erlang reads, so it may match
            return True

    def __str__(self) -> str:
        return f"{'operator policy' if self.is_operator_policy else 'policy'} {self.name}"


class Policies(NamedTuple):
    listed: list[Policy]

    @classmethod
    def fetch(cls, api: Management) -> "Policies":
        keys = ("name", "pattern", "apply-to", "priority", "definition")
        try:
            listed = [
                Policy._make((*(found[key] for key in keys), path != "policies"))
                for path in ("policies", "operator-policies")
                for found in api.get(path, api.vhost)
            ]
        except (KeyError, TypeError):
            raise ServerError(f"{api} does not answer as RabbitMQ does") from None
        return cls(sorted(listed, key=lambda policy: -policy.priority))

    def of(self, name: str, kind: str) -> list[Policy]:
        """Returns the policies that apply: the highest of the user's, and of the operator's."""
        chosen: dict[bool, Policy] = {}
        for policy in self.listed:
            if policy.is_operator_policy not in chosen and policy.applies(name, kind):
                chosen[policy.is_operator_policy] = policy
        return list(chosen.values())

    def lowest(self, key: str, name: str, kind: str) -> tuple[int, Policy] | None:
        """Returns the lowest limit that the queue gets under that key, and the policy behind it."""
        values = ((policy.definition.get(key), policy) for policy in self.of(name, kind))
        limits = [(value, policy) for value, policy in values if isinstance(value, int)]
        return min((pair for pair in limits if pair[0] >= 0), key=lambda p: p[0], default=None)
