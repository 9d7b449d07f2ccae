"""Decides what follows the exit of a process that nobody asked to stop."""

import random
from typing import NamedTuple

from amqpmgr.config.program import Program
from amqpmgr.dispatcher.spawn.child import ExitInfo

FIRST_DELAY = 0.2
MAX_DELAY = 30.0
MAX_DELAY_AFTER_EXPECTED_EXIT = 0.9  # so that the next one is running within a second
STEADY_AFTER = 30.0  # crashes further apart than this are not a loop
_CRASHES_IN_A_LOOP = 3


class FailureCount(NamedTuple):
    """Counts consecutive exits."""

    quick: int = 0  # before the program's `min_uptime`
    crashes: int = 0

    def is_loop(self, uptime: float) -> bool:
        """Whether these exits, with a child that is now `uptime` old, amount to a crash loop."""
        if self.quick and self.crashes:
            return True
        return self.crashes >= _CRASHES_IN_A_LOOP and uptime < STEADY_AFTER


class Decision(NamedTuple):
    state: str  # starting (at once), backoff, exited or fatal
    failures: FailureCount
    delay: float = 0.0


def after_exit(
    program: Program,
    exit_info: ExitInfo,
    had_started: bool,
    failures: FailureCount,
    jitter: random.Random,
) -> Decision:
    is_expected = exit_info.status in program.exitcodes
    # With a limit on retries, even a clean exit before `startsecs` is a failed start.
    retries = None if had_started else program.startretries
    is_crash = retries is not None or not is_expected
    earlier_crashes = failures.crashes if exit_info.lifetime < STEADY_AFTER else 0
    failures = FailureCount(
        quick=failures.quick + 1 if exit_info.lifetime < program.min_uptime else 0,
        crashes=earlier_crashes + 1 if is_crash else 0,
    )
    if retries is not None:
        if failures.quick > retries:
            return Decision("fatal", failures)
    elif program.autorestart == "false" or (program.autorestart == "unexpected" and is_expected):
        return Decision("fatal" if exit_info.error else "exited", failures)
    if not failures.quick:
        return Decision("starting", failures)
    # A long run of clean exits must not make the first crash wait the longest.
    count = min(failures.quick, failures.crashes or failures.quick, 20)
    cap = MAX_DELAY_AFTER_EXPECTED_EXIT if is_expected else MAX_DELAY
    delay = min(FIRST_DELAY * 2 ** (count - 1), cap) * jitter.uniform(0.5, 1)
    return Decision("backoff", failures, delay)
