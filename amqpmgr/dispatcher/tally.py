"""Running totals for each program, which go on when its processes are replaced."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

REPORTED = ("handled", "failed", "handling_seconds")


class Tally:
    def __init__(self) -> None:
        self._totals: dict[str, dict[str, float]] = defaultdict(dict)
        self.crashes: Counter[str] = Counter()

    def note_stats(self, program: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """Both are one process's own totals, from two of its reports."""
        for name in REPORTED:
            earlier, later = before.get(name, 0), now.get(name)
            if isinstance(earlier, int | float) and isinstance(later, int | float):
                growth = min(max(later - earlier, 0), 10**12)
                self._totals[program][name] = self._totals[program].get(name, 0) + growth

    def of(self, program: str) -> dict[str, float | None]:
        """Null for what the program has never reported."""
        totals = self._totals.get(program, {})
        return {name: totals.get(name) for name in REPORTED} | {"crashes": self.crashes[program]}
