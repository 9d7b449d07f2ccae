"""Takes a pool's reading from whichever sources it has: reports, a tube, the management API."""

from collections.abc import Iterable
from math import ceil
from typing import NamedTuple

from amqpmgr.control.protocol import State
from amqpmgr.dispatcher.monitor.management_snapshot import API_LAG
from amqpmgr.dispatcher.monitor.queue_state import QueueState
from amqpmgr.dispatcher.supervisor.counters import ProgramCounters
from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.process import Process


class Sample(NamedTuple):
    time: float
    ready: int
    size: int
    serving: int  # those of `size` that have finished booting
    done: float | None = None  # messages finished since the last reading
    load: float | None = None  # how many processes' worth of work is in flight


class PoolSampler:
    def __init__(self, pool: Pool, counters: ProgramCounters, has_api: bool) -> None:
        self._pool = pool
        self._counters = counters
        self._has_api = has_api and pool.program.broker == "amqp"
        self.counts_own = False  # `done` is of this node's processes, not of the queue
        self._last: Sample | None = None
        self._done_before: float | None = None
        self._changed_at = 0.0  # when it last got more processes, or a backlog began or ended

    def read(self, now: float, queues: list[QueueState], weights: list[float]) -> Sample:
        """Each weight is how much of that queue's backlog and traffic is this pool's concern."""
        members = [m for m in self._pool.members.values() if m.state != State.EXITED]

        def weighed(figures: Iterable[float]) -> float:
            return sum(figure * weight for figure, weight in zip(figures, weights, strict=True))

        ready, last = ceil(weighed(queue.flow.ready for queue in queues)), self._last
        serving = sum(_is_serving(member, queues, now) for member in members)
        if not last or serving > last.serving or bool(ready) != bool(last.ready):
            self._changed_at = now
        is_api_current = now - self._changed_at > API_LAG
        total = self._counters.done(self._pool.program.name, self._pool.queues)
        self.counts_own = total is not None
        if total is None and all(q.depth and q.depth.deleted is not None for q in queues):
            total = weighed(queue.flow.done or 0 for queue in queues)
        before, self._done_before = self._done_before, total
        done = None if total is None or before is None else max(total - before, 0)
        if total is None and last and is_api_current:
            rates = [queue.api_stats.rate_out for queue in queues if queue.api_stats]
            done = weighed(rates) * (now - last.time) if len(rates) == len(queues) else None
        load = self._load(members, queues, is_api_current, done)
        self._last = Sample(now, ready, len(members), serving, done, load)
        return self._last

    def _load(
        self, members: list[Process], queues: list[QueueState], is_current: bool, done: float | None
    ) -> float | None:
        if self._pool.program.is_worker or not members or any(m.has_reported_work for m in members):
            return sum(map(_reported_load, members))
        if self._has_api and not is_current:
            return len(members)
        counts = [queue.unacked for queue in queues if queue.unacked is not None]
        if len(counts) < len(queues):
            return None
        is_anyones = any(counts) and not done and not any(m.liveness.is_holding for m in members)
        return len(members) if is_anyones else min(sum(counts), len(members))


def _reported_load(process: Process) -> float:
    if isinstance(unacked := process.stat("unacked"), int):
        return min(max(unacked, 0) / process.program.threads, 1)
    # One that has not reported yet may be busy.
    return process.liveness.is_holding if process.has_reported_ready else 1


def _is_serving(process: Process, queues: list[QueueState], now: float) -> bool:
    """Counting one that still boots would make a slow start look like a slow consumer."""
    if process.restarts or process.liveness.was_subscribed or process.has_reported_ready:
        return True
    if not process.child or process.state != State.RUNNING:
        return False
    if (uptime := process.child.uptime) > process.program.ready_timeout:
        return True
    if process.program.is_worker or any(queue.subscribers.seen for queue in queues):
        return False
    # One that polls shows itself only by taking messages.
    return any(queue.flow.fell_at > now - uptime for queue in queues)
