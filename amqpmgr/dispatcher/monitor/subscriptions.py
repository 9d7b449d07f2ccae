"""Works out which processes have been subscribed, and since when any of them has not."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from amqpmgr.config.model import Config
from amqpmgr.dispatcher.monitor.management_snapshot import ManagementSnapshot
from amqpmgr.dispatcher.monitor.queue_state import QueueState
from amqpmgr.dispatcher.spawn.child import Child
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.table import Table
from amqpmgr.util import procfs

_LINGERING = 0.3  # how long the broker may still count the process that came before


def update_subscriptions(
    config: Config,
    table: Table,
    now: float,
    polled: Iterable[QueueState],
    snapshot: ManagementSnapshot | None,
) -> None:
    running: dict[tuple[str, bool], dict[Child, Process]] = defaultdict(dict)
    for process in table.processes:
        if process.child:
            for name in process.queues:
                running[name, process.program.broker == "beanstalk"][process.child] = process
    connections = _Connections(config, table)
    for queue in polled:
        if queue.depth or queue.is_missing:
            processes = running.get((queue.name, queue.is_tube), {})
            _take_census(queue, processes, connections)
            is_in_doubt = queue.subscribers.unidentified > 0
            for child, process in processes.items():
                if process.is_live:
                    is_lost = _is_lost(process, child, queue, snapshot)
                    is_in_doubt &= not is_lost
                    process.liveness.note_subscription(queue.name, bool(is_lost), now)
                    if is_lost and _is_polled(queue, process):
                        process.liveness.lost_since[queue.name] = now
                    if is_lost is False and not process.liveness.was_subscribed:
                        process.liveness.was_subscribed = True
                        table.note_change(process)  # so that the next dispatcher knows
            queue.in_doubt_since = (queue.in_doubt_since or now) if is_in_doubt else None


def may_subscribe_soon(process: Process, child: Child) -> bool:
    """It may still be about to subscribe."""
    return child.uptime < process.program.startsecs + process.program.ready_timeout


def _take_census(
    queue: QueueState, ours: dict[Child, Process], connections: "_Connections"
) -> None:
    subscribers, live, young, others = queue.subscribers, [], [], 0
    for child, process in ours.items():
        says = process.stat("subscribed")
        if not process.is_live or says is not None or process.program.is_worker:
            others += says is not False
        elif process.restarts and child.uptime < _LINGERING:
            others += 1
        else:
            live.append(child)
            if process.liveness.was_listed or (
                child.is_adopted and process.liveness.was_subscribed
            ):
                subscribers.seen.add(child)
            elif may_subscribe_soon(process, child):
                young.append(child)
    count = queue.depth.consumers if queue.depth else 0
    subscribers.update(
        count, live, young, others, lambda child: child.record.pid in connections.pids
    )


def _is_lost(
    process: Process, child: Child, queue: QueueState, snapshot: ManagementSnapshot | None
) -> bool | None:
    """None if it was never seen subscribed, or nothing can be said."""
    liveness = process.liveness
    if (says := process.stat("subscribed")) is not None:
        return False if says else (liveness.was_subscribed and not process.stat("paused")) or None
    stats = snapshot.connections.get(child.record.pid) if snapshot and not queue.is_tube else None
    if stats and stats.polls and not stats.queues and not liveness.was_listed:
        liveness.was_subscribed = False  # a stranger's subscription may have been taken for its own
        return None
    if child in queue.subscribers.lost:
        return True
    if snapshot and not queue.is_tube:
        if stats and queue.name in stats.queues:
            liveness.was_listed = True
            return False
        # Only a list that has every consumer proves an absence.
        if liveness.was_listed and queue.depth and snapshot.consumers[queue.name] >= queue.depth[1]:
            return True
    return False if child in queue.subscribers.seen else None


def _is_polled(queue: QueueState, process: Process) -> bool:
    """Messages leave with nobody subscribed, so a stranger may have been taken for it."""
    has_left = queue.flow.fell_at > process.liveness.lost_since[queue.name]
    is_by_count = process.stat("subscribed") is None and not process.liveness.was_listed
    return has_left and is_by_count and bool(queue.depth and not queue.depth.consumers)


class _Connections:
    """/proc is read only if a census asks."""

    def __init__(self, config: Config, table: Table) -> None:
        self._config = config
        self._table = table

    @cached_property
    def pids(self) -> Collection[int]:
        commands = (p for p in self._table.processes if p.queues and not p.program.is_worker)
        return connected_pids(self._config, commands)


def connected_pids(config: Config, processes: Iterable[Process]) -> set[int]:
    """Of those that have a connection to a broker's port."""
    ports = [port for _, port in (*config.amqp.addresses, config.beanstalk.address)]
    found = procfs.connections(process.pid for process in processes if process.pid)
    return {connection.pid for connection in found if connection.server_port in ports}
