"""Resolves the TARGETs of a command to the processes that they name."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from amqpmgr.config.program import Program, Queues
from amqpmgr.util.errors import Error, suggest


class Targetable(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def program(self) -> Program: ...
    @property
    def queues(self) -> Queues: ...
    @property
    def pid(self) -> int | None: ...


T = TypeVar("T", bound=Targetable)


def select(targets: Iterable[str], candidates: Sequence[T], programs: Iterable[Program]) -> list[T]:
    """Returns the candidates that the targets name, in order. An unknown target is an error."""
    if (targets := set(targets)) == {"all"}:
        return list(candidates)
    positions_by_name: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for program in programs:  # one that is scaled to 0 is still a known name
        for rank, name in _program_names(program):
            positions_by_name[name][rank] = []
    for position, candidate in enumerate(candidates):
        for rank, name in _names(candidate):
            positions_by_name[name][rank].append(position)
    chosen: set[int] = set()
    for target in targets:
        if target.lower() == "all":
            chosen.update(range(len(candidates)))
        elif ranks := positions_by_name.get(target):
            chosen.update(ranks[min(ranks)])
        else:
            raise Error(_unknown(target, positions_by_name))
    return [candidates[position] for position in sorted(chosen)]


def _program_names(program: Program) -> Iterator[tuple[int, str]]:
    for rank, name in enumerate((program.program_group, program.name)):
        if name:
            yield from ((rank, name + suffix) for suffix in ("", ":", ":*"))


def _names(candidate: Targetable) -> Iterator[tuple[int, str]]:
    """Yields each name of a candidate with a rank. If names clash, the lowest rank wins."""
    yield from _program_names(candidate.program)
    if candidate.name:
        yield 2, candidate.name
    if candidate.name and ":" not in candidate.name:
        yield 2, f"{candidate.name}:{candidate.name}"
    yield from ((3, queue) for queue in candidate.queues)
    if candidate.pid:
        yield 4, str(candidate.pid)
    if candidate.program.duplicate > 1:
        yield from ((5, queue) for queue in candidate.program.queues)


def _unknown(target: str, known: Iterable[str]) -> str:
    if target.isdecimal():
        return f"{target[:20]} is not the pid of any of our processes"
    names = (name for name in known if not name.endswith((":", ":*")) and not name.isdecimal())
    return f"no group, program, process or queue is named {target[:100]!r}{suggest(target, names)}"
