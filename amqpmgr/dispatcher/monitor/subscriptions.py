"""Works out which processes have been subscribed, and since when any of them has not."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache

from amqpmgr.config.model import Config
from amqpmgr.dispatcher.monitor.management_poller import ManagementPoller
from amqpmgr.dispatcher.monitor.management_snapshot import ManagementSnapshot
from amqpmgr.dispatcher.monitor.queue_state import QueueState
from amqpmgr.dispatcher.spawn.child import Child
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.table import Table
from amqpmgr.util import procfs

_LINGERING = 0.3  # how long the broker may still count the process that came before


def update_subscriptions(
    config: Config, table: Table, polled: Iterable[QueueState], management: ManagementPoller
) -> None:
    now = time.monotonic()
    running: dict[tuple[str, str], dict[Child, Process]] = defaultdict(dict)
    for process in table.processes:
        if process.child:
            for name in process.queues:
                running[process.program.broker, name][process.child] = process

    @cache  # /proc is read only if a tracker asks, and then once
    def connected() -> set[int]:
        commands = (p for p in table.processes if p.queues and not p.program.is_worker)
        return connected_pids(config, commands)

    for queue in polled:
        if queue.depth or queue.is_missing:
            processes = running.get((queue.watcher.broker, queue.name), {})
            snapshot = management.snapshot_for(queue.watcher.broker)
            _update_tracker(queue, processes, lambda child: child.record.pid in connected())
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


def _update_tracker(
    queue: QueueState, processes: dict[Child, Process], is_connected: Callable[[Child], bool]
) -> None:
    """Tracks the live commands that do not report. Any other process only counts as `untracked`."""
    tracked, starting, untracked = [], [], 0
    for child, process in processes.items():
        reported, liveness = process.stat("subscribed"), process.liveness
        if not process.is_live or reported is not None or process.program.is_worker:
            if reported is not False:
                untracked += 1
        elif process.restarts and child.uptime < _LINGERING:
            untracked += 1
        else:
            tracked.append(child)
            if liveness.was_listed or (child.is_adopted and liveness.was_subscribed):
                queue.subscribers.seen.add(child)
            elif may_subscribe_soon(process, child):
                starting.append(child)
    count = queue.depth.consumers if queue.depth else 0
    queue.subscribers.update(count, tracked, starting, untracked, is_connected)


def _is_lost(
    process: Process, child: Child, queue: QueueState, snapshot: ManagementSnapshot | None
) -> bool | None:
    """None if it was never seen subscribed, or nothing can be said."""
    liveness = process.liveness
    if (says := process.stat("subscribed")) is not None:
        return False if says else (liveness.was_subscribed and not process.stat("paused")) or None
    stats = snapshot.connections.get(child.record.pid) if snapshot else None
    if stats and stats.polls and not stats.queues and not liveness.was_listed:
        liveness.was_subscribed = False  # a stranger's subscription may have been taken for its own
        return None
    if child in queue.subscribers.lost:
        return True
    if snapshot:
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


def connected_pids(config: Config, processes: Iterable[Process]) -> set[int]:
    """Of those that have a connection to a broker's port."""
    ports = [port for _, port in (*config.amqp.addresses, config.beanstalk.address)]
    found = procfs.connections(process.pid for process in processes if process.pid)
    return {connection.pid for connection in found if connection.server_port in ports}
