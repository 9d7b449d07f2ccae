"""Records which processes are subscribed, from reports, the management API or the count."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache

from amqpmgr.config.model import Config
from amqpmgr.dispatcher.monitor.management import ManagementPoller, ManagementSnapshot
from amqpmgr.dispatcher.monitor.queue_state import QueueState
from amqpmgr.dispatcher.spawn.child import Child
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.table import Table
from amqpmgr.util import procfs

_LINGERING = 0.3  # how long the broker may still count a restarted process's predecessor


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
            is_unidentified = queue.subscribers.unidentified > 0
            for child, process in processes.items():
                if process.is_live:
                    is_lost = _is_lost(process, child, queue, snapshot)
                    is_unidentified &= not is_lost
                    process.liveness.note_subscription(queue.name, bool(is_lost), now)
                    if is_lost and _may_be_polling(queue, process):
                        process.liveness.lost_since[queue.name] = now  # so it is not stalled
                    if is_lost is False and not process.liveness.was_subscribed:
                        process.liveness.was_subscribed = True
                        table.note_change(process)  # so that the next dispatcher knows
            queue.unidentified_since = (
                (queue.unidentified_since or now) if is_unidentified else None
            )


def may_subscribe_soon(process: Process, child: Child) -> bool:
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
    """Returns whether the process has lost its subscription, or None if that is not known."""
    liveness = process.liveness
    if (reported := process.stat("subscribed")) is not None:
        if reported:
            return False
        return True if liveness.was_subscribed and not process.stat("paused") else None
    stats = snapshot.connections.get(child.record.pid) if snapshot else None
    if stats and stats.polls and not stats.queues and not liveness.was_listed:
        liveness.was_subscribed = False  # a foreign consumer may have been mistaken for it
        return None
    if child in queue.subscribers.lost:
        return True
    if snapshot:
        if stats and queue.name in stats.queues:
            liveness.was_listed = True
            return False
        # The API lags, so its list proves an absence only if it has every consumer.
        is_complete = queue.depth and snapshot.consumers[queue.name] >= queue.depth.consumers
        if liveness.was_listed and is_complete:
            return True
    return False if child in queue.subscribers.seen else None


def _may_be_polling(queue: QueueState, process: Process) -> bool:
    """Returns whether messages leave with nobody subscribed, so that the process may poll."""
    has_fallen = queue.flow.fell_at > process.liveness.lost_since[queue.name]
    is_by_count = process.stat("subscribed") is None and not process.liveness.was_listed
    return has_fallen and is_by_count and bool(queue.depth and not queue.depth.consumers)


def connected_pids(config: Config, processes: Iterable[Process]) -> set[int]:
    """Returns the pids of those processes that are connected to a broker's port."""
    ports = [port for _, port in (*config.amqp.addresses, config.beanstalk.address)]
    found = procfs.connections(process.pid for process in processes if process.pid)
    return {connection.pid for connection in found if connection.server_port in ports}
