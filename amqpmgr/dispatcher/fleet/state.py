"""What the nodes tell each other of their work, so that they can share it.

With no fleet there are no colleagues, and each of its users needs no other code for that.
"""

import time
from collections.abc import Callable

from amqpmgr.control.protocol import Json
from amqpmgr.fleet.member import Member


class FleetState:
    def __init__(self, member: Member | None = None) -> None:
        self._member = member
        self._sources: dict[str, Callable[[], Json]] = {}

    @property
    def is_fleet(self) -> bool:
        return bool(self._member)

    @property
    def is_settling(self) -> bool:
        """It has just joined, and may not have heard of them all."""
        roster, now = self._member and self._member.roster, time.monotonic()
        return bool(roster and roster.is_connected(now) and not roster.is_complete(now))

    def share(self, topic: str, source: Callable[[], Json]) -> None:
        self._sources[topic] = source

    def shared(self) -> Json:
        return {topic: source() for topic, source in self._sources.items()}

    def broadcast_soon(self) -> None:
        """What is shared has changed, and the others should not wait for the next beat."""
        if self._member:
            self._member.beat_soon()

    def subscribe(self, topic: str, on_update: Callable[[Json], None]) -> None:
        if self._member:
            self._member.beat_observers.append(lambda beat: on_update(beat["work"].get(topic, {})))

    def of_other_nodes(self, topic: str) -> list[tuple[str, Json]]:
        """From each other node that is up, with its name."""
        if not self._member:
            return []
        roster = self._member.roster
        others = (peer for peer in roster.up(time.monotonic()) if peer is not roster.me)
        return [(peer.name, peer.beat["work"].get(topic, {})) for peer in others]

    def leads(self, topic: str | None = None, key: str = "") -> bool:
        """Of all nodes, or of those that share that key, as their configs may differ."""
        if not self._member:
            return True
        roster, now = self._member.roster, time.monotonic()
        among = (
            peer
            for peer in roster.up(now)
            if not topic or peer is roster.me or key in peer.beat["work"].get(topic, {})
        )
        return bool(roster.me) and roster.leader(now, among) is roster.me
