"""Names log files after the processes that write to them."""

from collections import defaultdict
from collections.abc import Iterable


def label_logs(writers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Takes each process's name and file, and gives a label for each file that can be read."""
    names = defaultdict(set)
    for name, pattern in writers:
        if not pattern.startswith(("/dev/", "/proc/")) or pattern.startswith("/dev/shm/"):
            names[pattern].add(name)
    return {
        pattern: min(group) if len(group) == 1 else f"{min(group)} +{len(group) - 1}"
        for pattern, group in names.items()
    }
