"""Running totals for each program, which outlast its processes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from amqpmgr.config.program import Queues

REPORTED = ("handled", "failed", "handling_seconds")


class ProgramCounters:
    def __init__(self) -> None:
        self._totals: dict[str, dict[str, float]] = defaultdict(dict)
        self._done: dict[tuple[str, Queues], float] = {}
        self.crashes: Counter[str] = Counter()

    def note_stats(
        self, program: str, queues: Queues, before: Mapping[str, Any], now: Mapping[str, Any]
    ) -> None:
        """Adds the growth between two consecutive reports of one process."""
        for name in REPORTED:
            earlier, later = before.get(name, 0), now.get(name)
            if isinstance(earlier, int | float) and isinstance(later, int | float):
                growth = min(max(later - earlier, 0), 10**12)
                self._totals[program][name] = self._totals[program].get(name, 0) + growth
                if name != "handling_seconds":
                    self._done[program, queues] = self._done.get((program, queues), 0) + growth

    def done(self, program: str, queues: Queues) -> float | None:
        """Returns how many messages one pool has handled or failed."""
        return self._done.get((program, queues))

    def of(self, program: str) -> dict[str, float | None]:
        """Returns a program's totals, with None for any that it has never reported."""
        totals = self._totals.get(program, {})
        return {name: totals.get(name) for name in REPORTED} | {"crashes": self.crashes[program]}
