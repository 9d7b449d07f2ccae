"""Describes a failed attempt, and decides what follows it."""

import math
import random
import traceback
from datetime import UTC, datetime
from typing import Any, NamedTuple

from amqpmgr.config.program import Program
from amqpmgr.message import headers
from amqpmgr.message.exceptions import Reject, Retry

MAX_RETRY_DELAY = 3600.0
_JITTER = 0.25
_MOST_ROUNDING = _JITTER / 4  # so that about a quarter of the retries, at most, share one wait
# All headers must fit in one frame, of 128 KiB by default.
_MAX_ERROR = 1000
_MAX_TRACEBACK = 8000


class Crashed(Exception):
    def __init__(self) -> None:
        super().__init__("the worker's process died while it handled this message")


class ConsumerTimeout(Exception):
    def __init__(self) -> None:
        super().__init__(
            "it ran for longer than the broker's consumer_timeout, so it could not be "
            "acknowledged; its handler may have succeeded"
        )


class Interruption(BaseException):
    """Ends a handler early. It is no Exception, so `except Exception` cannot swallow it."""


class HandlerTimeout(Interruption):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"it ran for longer than timeout = {seconds:g}s")


class Revoked(Interruption):
    def __init__(self) -> None:
        super().__init__("it was terminated")


class LeaseLost(Interruption):
    def __init__(self) -> None:
        super().__init__("its lease under max_concurrent could not be renewed")


class Failure(NamedTuple):
    error: BaseException
    attempt: int
    process: str

    @property
    def summary(self) -> str:
        try:
            text = str(self.error)
        except Exception:
            text = ""
        return _truncate(": ".join(filter(None, (type(self.error).__name__, text))), _MAX_ERROR)

    @property
    def traceback(self) -> str:
        return _truncate("".join(traceback.format_exception(self.error)), -_MAX_TRACEBACK)

    def as_headers(self) -> dict[str, Any]:
        return {
            headers.ERROR: self.summary,
            headers.TRACEBACK: self.traceback,
            headers.ATTEMPTS: self.attempt,
            headers.FAILED_AT: datetime.now(UTC).isoformat(),
            headers.PROCESS: self.process,
        }


def retry_delay(
    failure: Failure, program: Program, has_waiting_caller: bool, rng: random.Random
) -> float | None:
    """Returns the delay, or None for no retry. A waiting caller gets the error at once."""
    error = failure.error
    if failure.attempt > program.retries or isinstance(error, Reject):
        return None
    if isinstance(error, Retry) and error.delay is not None:
        return error.delay
    if has_waiting_caller and not isinstance(error, Retry):
        return None
    grown = program.retry_delay * 2.0 ** min(failure.attempt - 1, 50)
    longest = max(MAX_RETRY_DELAY, program.retry_delay)
    return _with_jitter(min(grown, longest), rng)


def _with_jitter(wait: float, rng: random.Random) -> float:
    """Adds a random part to a wait, and rounds that down to a delay which is cheap to carry out.

    On RabbitMQ, a message passes through one queue for each bit that is set in its delay.
    """
    drawn = wait * rng.uniform(1, 1 + _JITTER)
    per_second = 1000 / headers.DELAY_UNIT_MS
    least = math.ceil(round(max(wait, drawn - wait * _MOST_ROUNDING) * per_second, 6))
    units = math.floor(drawn * per_second)
    if not 0 < least <= units:
        return drawn
    while (without_lowest_bit := units & (units - 1)) >= least:
        units = without_lowest_bit
    return max(units / per_second, wait)


def _truncate(text: str, size: int) -> str:
    """Keeps the first `size` bytes, or the last if `size` is negative."""
    data = text.encode(errors="backslashreplace")
    return (data[:size] if size > 0 else data[size:]).decode(errors="ignore")
