"""What /proc says about processes that may not be our children."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple


class Stat(NamedTuple):
    pid: int
    group: int
    session: int
    started: int  # in clock ticks since boot; with the pid, it names one process for good


def stat(pid: int) -> Stat | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()  # the name may hold anything
    except OSError:
        return None
    return Stat(pid, int(fields[2]), int(fields[3]), int(fields[19])) if fields else None


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def holders(paths: Collection[str]) -> Iterator[tuple[str, Stat]]:
    """Each process that has one of these files open, with that file."""
    wanted = {os.path.realpath(path): path for path in paths}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        for held in wanted.keys() & _open_files(pid):
            if found := stat(pid):
                yield wanted[held], found


def _open_files(pid: int) -> set[str]:
    paths = set()
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                paths.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return paths


def command_line(pid: int) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read()
    return b""


def resident_memory(pid: int) -> int:
    """In bytes, with that of its descendants, since the consumer may be behind a wrapper."""
    total, pids = 0, [pid]
    for member in pids:  # grows
        with suppress(OSError):
            with open(f"/proc/{member}/statm", "rb") as file:
                total += int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            for thread in os.listdir(f"/proc/{member}/task"):
                with open(f"/proc/{member}/task/{thread}/children", "rb") as file:
                    pids += map(int, file.read().split())
    return total
