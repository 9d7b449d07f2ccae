"""Works out what a person changed, against the revision that their editor had opened."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from amqpmgr.config.ini import LineError
from amqpmgr.handlers.format import Contents, ProcessLine

REMEMBERED_LINES = 20_000
_REMEMBERED_EDITS = 1000


class Edit(NamedTuple):
    revision: int
    removed: set[int]  # lineages
    added: list[tuple[int, ProcessLine]]  # with the line number of each


class _Span(NamedTuple):
    line: ProcessLine
    lineage: int
    first: int
    last: int


class _Applied(NamedTuple):
    """The lineages that earlier saves of one revision have removed and added."""

    removed: set[int]
    added: dict[ProcessLine, list[int]]


class Revisions:
    """Keeps recent revisions compactly, as the range of revisions in which each line appeared."""

    def __init__(self, last: int) -> None:
        self.current = last
        self._oldest = last + 1
        self._present: dict[tuple[ProcessLine, int], int] = {}  # the first revision of each
        self._ended: deque[_Span] = deque()
        self._applied: dict[int, _Applied] = {}

    def add(self, lines: Mapping[ProcessLine, int]) -> int:
        """Records the next revision, from its lines and their lineages, and returns its number."""
        self.current += 1
        before = self._present
        self._present = {item: before.pop(item, self.current) for item in lines.items()}
        self._ended.extend(_Span(*item, first, self.current - 1) for item, first in before.items())
        while len(self._ended) > REMEMBERED_LINES:
            self._oldest = self._ended.popleft().last + 1
        return self.current

    def merge(self, saved: Contents) -> Edit:
        """Returns what `saved` changes, apart from what earlier saves of that revision did.

        A later save undoes nothing, since it may come from a second editor. But a new value for an
        added line counts as a correction of that line.
        """
        revision = self.current if saved.revision is None else saved.revision
        if not self._oldest <= revision <= self.current:
            raise LineError(1, f"revision {revision} is not a recent one; open the file afresh")
        base = self._lines_of(revision)
        applied = self._applied.get(revision) or _Applied(set(), {})
        seen: Counter[ProcessLine] = Counter()
        added = []
        for number, line in saved.lines:
            seen[line] += 1
            if seen[line] > (line in base) + len(applied.added.get(line, ())):
                added.append((number, line))
        removed = {base[line] for line in base if not seen[line]} - applied.removed
        if removed and saved.revision is None:
            raise LineError(1, "lines are missing, and so is the `; revision` header")
        changed_keys = {line.key for _, line in added}
        for line, lineages in applied.added.items():
            if line.key in changed_keys:
                removed.update(lineages[max(seen[line] - (line in base), 0) :])
        return Edit(revision, removed, added)

    def note_applied(self, edit: Edit, lineages: Sequence[int]) -> None:
        """Records an applied edit, with the lineages of the processes started for `edit.added`."""
        applied = self._applied.setdefault(edit.revision, _Applied(set(), {}))
        applied.removed.update(edit.removed)
        for earlier in applied.added.values():
            earlier[:] = [lineage for lineage in earlier if lineage not in edit.removed]
        for (_, line), lineage in zip(edit.added, lineages, strict=True):
            applied.added.setdefault(line, []).append(lineage)
        if len(self._applied) > _REMEMBERED_EDITS:
            forgotten = min(self._applied)
            del self._applied[forgotten]
            self._oldest = max(self._oldest, forgotten + 1)

    def _lines_of(self, revision: int) -> dict[ProcessLine, int]:
        ended = (span for span in self._ended if span.first <= revision <= span.last)
        present = (item for item, first in self._present.items() if first <= revision)
        return {span.line: span.lineage for span in ended} | dict(present)
