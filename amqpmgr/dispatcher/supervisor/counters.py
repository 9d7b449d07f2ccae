"""Running totals for each program, which go on when its processes are replaced."""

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
        """Both are one process's own totals, from two of its reports."""
        for name in REPORTED:
            earlier, later = before.get(name, 0), now.get(name)
            if isinstance(earlier, int | float) and isinstance(later, int | float):
                growth = min(max(later - earlier, 0), 10**12)
                self._totals[program][name] = self._totals[program].get(name, 0) + growth
                if name != "handling_seconds":
                    self._done[program, queues] = self._done.get((program, queues), 0) + growth

    def done(self, program: str, queues: Queues) -> float | None:
        """The messages that one pool has handled or failed."""
        return self._done.get((program, queues))

    def of(self, program: str) -> dict[str, float | None]:
        """Null for what the program has never reported."""
        totals = self._totals.get(program, {})
        return {name: totals.get(name) for name in REPORTED} | {"crashes": self.crashes[program]}
