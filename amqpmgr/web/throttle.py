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
_FORGOTTEN_AFTER = 60.0
_MAX_WAITING = 32
_MAX_ADDRESSES = 10_000

log = logging.getLogger(__name__)


@dataclass
class _Record:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: int = 0
    delay: float = 0
    failed_at: float = float("-inf")


class Throttle:
    """An address's attempts take turns, and each failure holds up the next for longer."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    async def attempt(self, address: str, check: Callable[[], T | None]) -> T | None:
        record = self._records.setdefault(address, _Record())
        if len(self._records) > _MAX_ADDRESSES:
            del self._records[next(iter(self._records))]
        if record.waiting >= _MAX_WAITING:
            raise web.HTTPTooManyRequests(text="too many attempts to sign in; wait a moment")
        record.waiting += 1
        # Shielded, so that hanging up early does not end the penalty.
        return await asyncio.shield(self._in_turn(address, record, check))

    async def _in_turn(
        self, address: str, record: _Record, check: Callable[[], T | None]
    ) -> T | None:
        try:
            async with record.turn:
                if result := await asyncio.to_thread(check):  # scrypt takes a while
                    return result
                is_fresh = time.monotonic() - record.failed_at > _FORGOTTEN_AFTER
                record.delay = _FIRST_DELAY if is_fresh else min(record.delay * 2, _MAX_DELAY)
                log.warning("refused a sign-in from %s", address)
                await asyncio.sleep(record.delay)
                record.failed_at = time.monotonic()
                return None
        finally:
            record.waiting -= 1
