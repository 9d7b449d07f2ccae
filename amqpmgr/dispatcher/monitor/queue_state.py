"""All that is known of one queue or tube, from every source."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from amqpmgr.dispatcher.monitor.flow import Flow
from amqpmgr.dispatcher.monitor.management_snapshot import ManagementSnapshot, QueueStats
from amqpmgr.dispatcher.monitor.queue_watcher import Watcher
from amqpmgr.dispatcher.monitor.subscribers import SharedSubscriberTracker, SubscriberTracker
from amqpmgr.dispatcher.spawn.child import Child
from amqpmgr.dispatcher.supervisor.counters import ProgramCounters
from amqpmgr.dispatcher.supervisor.pool import Pool

if TYPE_CHECKING:
    from amqpmgr.brokers.base import Depth


class Traffic(NamedTuple):
    """Null for what no source tells."""

    unacked: int | None = None
    rate_in: float | None = None
    rate_out: float | None = None
    time_to_clear: float | None = None


class QueueState:
    def __init__(self, name: str, watcher: Watcher[Any]) -> None:
        self.name = name
        self.watcher = watcher
        self.pools: list[Pool] = []
        self.depth: Depth | None = None  # at the last look
        self.was_polled = False
        self.flow = Flow()
        self.subscribers: SubscriberTracker[Child] | SharedSubscriberTracker[Child] = (
            SubscriberTracker()
        )
        self.api_stats: QueueStats | None = None
        self.in_doubt_since: float | None = None  # of its census
        self.unserved_at = 0.0  # when a backlog last had nobody to take it
        self._are_all_consumers_ours = False

    @property
    def is_missing(self) -> bool:
        return self.watcher.is_missing(self.name)

    @property
    def is_served(self) -> bool:
        """A process that polls is not among the consumers, and one on another node is not ours."""
        members = (member for pool in self.pools for member in pool.members.values())
        is_running = any(member.is_live and member.is_proven for member in members)
        return is_running or bool(self.depth and self.depth.consumers) or self.flow.drain > 0

    def note_sharing(self, is_shared: bool) -> None:
        if is_shared != isinstance(self.subscribers, SharedSubscriberTracker):
            self.subscribers = SharedSubscriberTracker() if is_shared else SubscriberTracker()

    def update(
        self, now: float, counters: ProgramCounters, snapshot: ManagementSnapshot | None
    ) -> None:
        depth = self.depth
        self.api_stats = snapshot.queues.get(self.name) if snapshot else None
        if not depth:
            self.flow.forget()
        elif depth.deleted is not None:
            self.flow.record(now, depth.ready, depth.deleted)
        else:
            self.flow.record(now, depth.ready, self._reported_total(depth.consumers, counters))
            if self.api_stats and self.api_stats.rate_out:
                self.flow.moved_at = now
        if self.flow.ready and not self.is_served:
            self.unserved_at = now

    @property
    def unacked(self) -> int | None:
        if (depth := self.watcher.depth(self.name)) and depth.reserved is not None:
            return depth.reserved
        if self._are_all_consumers_ours:
            members = (m for pool in self.pools for m in pool.members.values() if m.report)
            counts = [member.stat("unacked") for member in members]
            if all(isinstance(count, int) for count in counts):
                return sum(counts)
        return self.api_stats.unacked if self.api_stats else None

    def _reported_total(self, consumers: int, counters: ProgramCounters) -> float | None:
        """Reports tell a queue's traffic only if nobody else consumes it, and they nothing else."""
        totals = [counters.done(pool.program.name, pool.queues) for pool in self.pools]
        ours = sum(len(pool.members) + len(pool.candidates) for pool in self.pools)
        self._are_all_consumers_ours = (
            bool(totals)
            and None not in totals
            and consumers <= ours
            and all(len(pool.queues) == 1 for pool in self.pools)
        )
        return sum(filter(None, totals)) if self._are_all_consumers_ours else None


def traffic(queues: Sequence[QueueState], ready: int | None) -> Traffic:
    """Of those queues together, in which `ready` messages are waiting."""
    if ready is None or not queues:
        return Traffic()
    rates = [queue.flow.rates or (queue.api_stats and queue.api_stats[1:]) for queue in queues]
    unacked = [queue.unacked for queue in queues]
    drain = sum(queue.flow.drain for queue in queues)
    return Traffic(
        None if None in unacked else sum(filter(None, unacked)),
        round(sum(rate[0] for rate in rates if rate), 1) if all(rates) else None,
        round(sum(rate[1] for rate in rates if rate), 1) if all(rates) else None,
        0 if not ready else round(ready / drain, 1) if drain else None,
    )
