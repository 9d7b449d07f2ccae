"""Fetches what only the management API knows. The functions block, so run them in a thread."""

from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from amqpmgr.config.destinations import Destinations
from amqpmgr.config.servers import Amqp
from amqpmgr.util.errors import ServerError

if TYPE_CHECKING:
    from amqpmgr.brokers.rabbitmq.management import Management
    from amqpmgr.brokers.rabbitmq.policies import Policies

API_LAG = 10.0  # the API's figures are 4 to 9 s old

_QUEUE_COLUMNS = (
    "name",
    "messages_unacknowledged",
    "messages_details.rate",
    "message_stats.publish_details.rate",
    "message_stats.deliver_get_details.rate",
)
_CHANNEL_COLUMNS = (
    "connection_details",
    "messages_unacknowledged",
    "message_stats.ack",
    "message_stats.deliver_get",
    "message_stats.get",
    "message_stats.get_empty",
)
_CONSUMER_COLUMNS = ("queue.name", "channel_details.connection_name")


class QueueStats(NamedTuple):
    unacked: int
    rate_in: float
    rate_out: float


class ConnectionStats(NamedTuple):
    """The sum over the connections of one process."""

    queues: frozenset[str] = frozenset()  # that the process is subscribed to
    unacked: int = 0
    traffic: int = 0  # deliveries and acks so far
    polls: bool = False  # it has used basic.get


class ManagementSnapshot(NamedTuple):
    queues: dict[str, QueueStats]
    consumers: Counter[str]  # by queue
    connections: dict[int, ConnectionStats]  # by pid


class BrokerFacts(NamedTuple):
    """What the API provides even with its statistics turned off."""

    alarms: list[str] | None  # None if this user may not see them
    policies: "Policies | None"
    policy_warnings: list[str]


def fetch_facts(destinations: Destinations) -> BrokerFacts:
    from amqpmgr.brokers.rabbitmq.management import DeniedError, Management, alarm_text
    from amqpmgr.brokers.rabbitmq.policies import Policies

    api, alarms = Management(destinations.amqp), None
    try:
        with suppress(DeniedError):
            alarms = list(map(alarm_text, api.alarms()))
    except (KeyError, TypeError, AttributeError):
        raise ServerError(f"{api} does not answer as RabbitMQ does") from None
    try:
        policies = Policies.fetch(api)
    except DeniedError as denial:
        return BrokerFacts(alarms, None, [f"the broker's policies are not known: {denial}"])
    return BrokerFacts(alarms, policies, policy_warnings_of(api, policies, destinations))


def policy_warnings_of(
    api: "Management", policies: "Policies", destinations: Destinations
) -> list[str]:
    from amqpmgr.brokers.rabbitmq.hazards import policy_warnings

    if not policies.listed:
        return []
    found = api.get("queues", api.vhost, columns=("name", "type", "arguments"))
    existing = {q["name"]: {**(q.get("arguments") or {}), "x-queue-type": q["type"]} for q in found}
    return list(policy_warnings(destinations, policies, existing))


def fetch_snapshot(settings: Amqp, pids: Collection[int]) -> ManagementSnapshot:
    """Fetches the queues' statistics, and those of the connections that `pids` own."""
    from amqpmgr.brokers.rabbitmq.management import Management

    api = Management(settings)
    try:
        api.require_statistics()
        found = api.get("queues", api.vhost, columns=_QUEUE_COLUMNS)
        # A new queue has no figures yet.
        queues = {q["name"]: _queue_stats(q) for q in found if "messages_unacknowledged" in q}
        if not pids:
            return ManagementSnapshot(queues, Counter(), {})
        consumers = api.get("consumers", api.vhost, columns=_CONSUMER_COLUMNS)
        channels = api.get("vhosts", api.vhost, "channels", columns=_CHANNEL_COLUMNS)
        counts = Counter(consumer["queue"]["name"] for consumer in consumers)
        return ManagementSnapshot(
            queues, counts, _connection_stats(settings, pids, consumers, channels)
        )
    except (KeyError, TypeError, AttributeError):
        raise ServerError(f"{api} does not answer as RabbitMQ does") from None


def _queue_stats(queue: dict[str, Any]) -> QueueStats:
    def rate(figures: Any, name: str) -> float:
        return float(((figures or {}).get(f"{name}_details") or {}).get("rate") or 0)

    out = rate(queue.get("message_stats"), "deliver_get")
    # A message that arrives by dead-lettering, as after a delay, is not counted as published.
    arriving = rate(queue.get("message_stats"), "publish") or max(out + rate(queue, "messages"), 0)
    return QueueStats(queue["messages_unacknowledged"], arriving, out)


def _connection_stats(
    settings: Amqp, pids: Collection[int], consumers: list[Any], channels: list[Any]
) -> dict[int, ConnectionStats]:
    from amqpmgr.brokers.rabbitmq.management import connection_owners

    channels = [channel for channel in channels if channel.get("connection_details")]
    owners = connection_owners(settings, pids, (c["connection_details"] for c in channels))
    found: dict[int, ConnectionStats] = defaultdict(ConnectionStats)
    for channel in channels:
        if pid := owners.get(channel["connection_details"]["name"]):
            stats, so_far = channel.get("message_stats") or {}, found[pid]
            found[pid] = so_far._replace(
                unacked=so_far.unacked + channel.get("messages_unacknowledged", 0),
                traffic=so_far.traffic + stats.get("ack", 0) + stats.get("deliver_get", 0),
                polls=so_far.polls or bool(stats.get("get") or stats.get("get_empty")),
            )
    for consumer in consumers:
        if pid := owners.get((consumer.get("channel_details") or {}).get("connection_name", "")):
            found[pid] = found[pid]._replace(queues=found[pid].queues | {consumer["queue"]["name"]})
    return dict(found)
