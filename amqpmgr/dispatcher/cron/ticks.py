"""When a cron is due. A tick is a whole second of the wall clock, the same on every node."""

from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo

from amqpmgr.config.cron import Cron


def next_tick(cron: Cron, after: float) -> int:
    if cron.every:
        return int((after // cron.every + 1) * cron.every)
    # In the hour that comes twice, a fixed time is given as its first coming.
    return next(tick for tick in _ticks(cron, after, reverse=False) if tick > after)


def due_tick(cron: Cron, after: float, now: float) -> int | None:
    """The last one in that span, so those that were missed become one."""
    if (first := next_tick(cron, after)) > now:
        return None
    if cron.every:
        return int(now // cron.every * cron.every)
    return max(first, next(tick for tick in _ticks(cron, now + 1, reverse=True) if tick <= now))


def _ticks(cron: Cron, start: float, reverse: bool) -> Iterator[int]:
    """As in Debian's cron, a fixed time that the clocks skip comes right after the change."""
    from cronsim import CronSim

    moments = CronSim(str(cron.schedule), datetime.fromtimestamp(start, _zone(cron)), reverse)
    return (int(moment.timestamp()) for moment in moments)


def _zone(cron: Cron) -> tzinfo:
    from zoneinfo import ZoneInfo

    return UTC if cron.timezone == "UTC" else ZoneInfo(cron.timezone)
