"""What /proc says about processes that may not be our children, and how to signal them safely."""

import os
import re
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

_ESTABLISHED = "01"
_FEW_PIDS = 200  # beyond that, listing /proc is as quick as asking about each
_MOST_ROUNDS = 100  # a process of another user cannot be suspended, and may fork without end
_CGROUPS = Path("/sys/fs/cgroup")


class Stat(NamedTuple):
    pid: int
    group: int
    session: int
    started: int  # in clock ticks since boot; with the pid, it names one process for good
    parent: int
    has_exited: bool

    def is_same(self, other: "Stat | None") -> bool:
        return other is not None and (self.pid, self.started) == (other.pid, other.started)

    def send(self, number: int) -> None:
        """Signals this very process, if it still exists and we may."""
        with suppress(OSError), open(os.pidfd_open(self.pid), "rb", buffering=0) as pidfd:
            # Checked after opening: the pidfd then cannot name a later holder of the pid.
            if self.is_same(stat(self.pid)):
                signal.pidfd_send_signal(pidfd.fileno(), number)


def stat(pid: int) -> Stat | None:
    if not (fields := _stat_fields(pid)):
        return None
    has_exited = fields[0] in b"ZX" and int(fields[17]) <= 1  # other threads may outlive the first
    return Stat(pid, int(fields[2]), int(fields[3]), int(fields[19]), int(fields[1]), has_exited)


def stats(pids: Iterable[int]) -> list[Stat]:
    """Of those that have not exited."""
    return [found for found in map(stat, pids) if found and not found.has_exited]


def ticks_since_boot(ago: float) -> int:
    """What `Stat.started` is for a process that started that many seconds ago."""
    return int((time.clock_gettime(time.CLOCK_BOOTTIME) - ago) * os.sysconf("SC_CLK_TCK"))


def _stat_fields(pid: int) -> list[bytes]:
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()  # the name may hold anything
    return []


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def pids_after(pid: int) -> Collection[int]:
    """A short cut to the pids given out since this one, which must itself be moments old."""
    with suppress(OSError), open("/proc/sys/kernel/ns_last_pid", "rb", buffering=0) as file:
        if pid <= (last := int(file.read())) < pid + _FEW_PIDS:
            return range(pid + 1, last + 1)
    return all_pids()


def sessions(pids: Iterable[int]) -> dict[int, list[int]]:
    """These processes, by their session."""
    found = defaultdict(list)
    for pid in pids:
        try:
            found[os.getsid(pid)].append(pid)
        except OSError:
            continue
    return found


def session(leader: int) -> list[int]:
    return sessions(all_pids()).get(leader, [])


def variable(pid: int, name: str) -> str | None:
    """From the environment that the process was started with."""
    with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        _, is_set, rest = (b"\0" + file.read()).partition(b"\0%b=" % name.encode())
        if is_set:
            return rest.partition(b"\0")[0].decode(errors="replace")
    return None


def program_name(pid: int) -> str:
    with suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
        return file.read().strip()
    return ""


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


def process_tree(pid: int) -> list[int]:
    """It and its descendants."""
    pids = [pid]
    for member in pids:  # grows
        for thread in threads(member):
            pids += children(member, thread)
    return pids


def with_descendants(roots: Iterable[Stat]) -> list[Stat]:
    alive = (root for root in roots if root.is_same(stat(root.pid)))
    return stats({pid for root in alive for pid in process_tree(root.pid)})


def kill_all(find: Callable[[], Iterable[Stat]]) -> None:
    """Suspends what `find` gives until it finds no more, so that none can fork, then kills them."""
    suspended: dict[int, Stat] = {}
    for _ in range(_MOST_ROUNDS):
        if not (running := [process for process in find() if process.pid not in suspended]):
            break
        for process in running:
            process.send(signal.SIGSTOP)
            suspended[process.pid] = process
    for process in suspended.values():
        process.send(signal.SIGKILL)


def threads(pid: int) -> list[int]:
    with suppress(OSError):
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return []


def children(pid: int, thread: int) -> list[int]:
    """Those that this thread of the process has started."""
    with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
        return [int(word) for word in file.read().split()]
    return []


def usage(pid: int) -> Usage:
    """With that of its descendants, since the consumer may be behind a wrapper."""
    ticks = pages = 0
    for fields in filter(None, map(_stat_fields, process_tree(pid))):
        ticks += sum(map(int, fields[11:15]))
        pages += int(fields[21])
    return Usage(ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE"))


def exit_status(pid: int) -> int | None:
    """Of a zombie, as Popen.returncode."""
    fields = _stat_fields(pid)
    return os.waitstatus_to_exitcode(int(fields[49])) if fields else None


class TcpConnection(NamedTuple):
    pid: int
    host: str
    port: int
    server_port: int


def connections(pids: Iterable[int]) -> Iterator[TcpConnection]:
    """Their TCP connections, and those of their descendants."""
    owners = {
        path: pid for pid in pids for member in process_tree(pid) for path in _open_files(member)
    }
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/net/{table}") as file:
            for _, local, remote, *rest in map(str.split, list(file)[1:]):
                if rest[0] == _ESTABLISHED and (pid := owners.get(f"socket:[{rest[6]}]")):
                    yield TcpConnection(
                        pid, _host(local), int(local[-4:], 16), int(remote[-4:], 16)
                    )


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
