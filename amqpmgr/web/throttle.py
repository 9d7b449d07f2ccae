"""Slows the guessing of passwords, without locking out whoever knows one."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from aiohttp import web

T = TypeVar("T")

_FIRST_DELAY = 0.1
_MAX_DELAY = 2.0
_RESET_AFTER = 60.0
_MAX_WAITING = 32
_MAX_ADDRESSES = 10_000

log = logging.getLogger(__name__)


@dataclass
class _Attempts:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: int = 0
    delay: float = 0
    failed_at: float = float("-inf")


class Throttle:
    """Checks the attempts of an address one at a time, with a growing delay after failures."""

    def __init__(self) -> None:
        self._attempts: dict[str, _Attempts] = {}

    async def attempt(self, address: str, check: Callable[[], T | None]) -> T | None:
        attempts = self._attempts.setdefault(address, _Attempts())
        if len(self._attempts) > _MAX_ADDRESSES:
            del self._attempts[next(iter(self._attempts))]
        if attempts.waiting >= _MAX_WAITING:
            raise web.HTTPTooManyRequests(text="too many attempts to sign in; wait a moment")
        attempts.waiting += 1
        # Shielded, so that hanging up early does not end the penalty.
        return await asyncio.shield(self._check_serially(address, attempts, check))

    async def _check_serially(
        self, address: str, attempts: _Attempts, check: Callable[[], T | None]
    ) -> T | None:
        try:
            async with attempts.lock:
                if result := await asyncio.to_thread(check):  # scrypt takes a while
                    return result
                is_first = time.monotonic() - attempts.failed_at > _RESET_AFTER
                attempts.delay = _FIRST_DELAY if is_first else min(attempts.delay * 2, _MAX_DELAY)
                log.warning("refused a sign-in from %s", address)
                await asyncio.sleep(attempts.delay)
                attempts.failed_at = time.monotonic()
                return None
        finally:
            attempts.waiting -= 1
