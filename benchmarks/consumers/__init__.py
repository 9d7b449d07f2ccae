"""The consumers under test. Each does nothing with its messages, and acks them afterwards."""

import os

URL = os.environ.get("BENCH_URL", "")
QUEUE = os.environ.get("BENCH_QUEUE", "")
PREFETCH = int(os.environ.get("BENCH_PREFETCH", 1))


def nothing(message: object) -> None:
    pass
