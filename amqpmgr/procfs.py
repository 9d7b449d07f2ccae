"""What /proc says about processes that may not be our children."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

_ESTABLISHED = "01"
_CGROUPS = Path("/sys/fs/cgroup")


class Stat(NamedTuple):
    pid: int
    group: int
    session: int
    started: int  # in clock ticks since boot; with the pid, it names one process for good


def stat(pid: int) -> Stat | None:
    fields = _stat_fields(pid)
    return Stat(pid, int(fields[2]), int(fields[3]), int(fields[19])) if fields else None


def _stat_fields(pid: int) -> list[bytes]:
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()  # the name may hold anything
    return []


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def holders(paths: Collection[str]) -> Iterator[tuple[str, Stat]]:
    """Each process that has one of these files open, with that file."""
    wanted = {os.path.realpath(path): path for path in paths}
    for pid in all_pids():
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


class Usage(NamedTuple):
    cpu_seconds: float
    memory: int  # resident, in bytes


def family(pid: int) -> list[int]:
    """It and its descendants."""
    pids = [pid]
    for member in pids:  # grows
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{member}/task"):
                with open(f"/proc/{member}/task/{thread}/children", "rb") as file:
                    pids += map(int, file.read().split())
    return pids


def usage(pid: int) -> Usage:
    """With that of its descendants, since the consumer may be behind a wrapper."""
    ticks = pages = 0
    for fields in filter(None, map(_stat_fields, family(pid))):
        ticks += sum(map(int, fields[11:15]))
        pages += int(fields[21])
    return Usage(ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE"))


def exit_status(pid: int) -> int | None:
    """Of a zombie, as Popen.returncode."""
    fields = _stat_fields(pid)
    return os.waitstatus_to_exitcode(int(fields[49])) if fields else None


class Connection(NamedTuple):
    pid: int
    host: str
    port: int
    server_port: int


def connections(pids: Iterable[int]) -> Iterator[Connection]:
    """Their TCP connections, and those of their descendants."""
    owners = {path: pid for pid in pids for member in family(pid) for path in _open_files(member)}
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/net/{table}") as file:
            for _, local, remote, *rest in map(str.split, list(file)[1:]):
                if rest[0] == _ESTABLISHED and (pid := owners.get(f"socket:[{rest[6]}]")):
                    yield Connection(pid, _host(local), int(local[-4:], 16), int(remote[-4:], 16))


def _host(address: str) -> str:
    words = re.findall(r"\w{8}", address)
    found = ip_address(b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in words))
    return str(getattr(found, "ipv4_mapped", None) or found)


def available_memory() -> int:
    """In bytes: the machine's, or less if a container or a systemd unit sets a limit."""
    available = _figures(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    with suppress(OSError):
        own = _CGROUPS / Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        for group in (own, *own.parents):
            with suppress(OSError, ValueError, KeyError):  # no limit reads as "max"
                limit, used = (int((group / f"memory.{n}").read_text()) for n in ("max", "current"))
                cache = _figures(group / "memory.stat")["inactive_file"]
                available = min(available, limit - used + cache)
    return available


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def is_mount(path: str) -> bool:
    """Unlike os.path.ismount, it knows a bind mount, and an automount that is not yet made."""
    real = os.fsencode(os.path.realpath(path))
    with suppress(OSError):
        os.stat(real + b"/.")  # has an automounter mount it
    with open("/proc/self/mounts", "rb") as file:
        mounts = [line.split()[1:3] for line in file]
    written = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % ord(found[0]), real)
    return any(point == written and kind != b"autofs" for point, kind in mounts)
