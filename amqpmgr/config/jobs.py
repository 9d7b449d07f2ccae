"""The [jobs] section, and where the job store is."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from amqpmgr.config import kinds
from amqpmgr.config.keys import Settings, key
from amqpmgr.config.servers import Redis, redis_url_keys, server_from_json
from amqpmgr.config.value import Value

_SHORTEST_LEASE = 3.0


def _lease(value: Value) -> float:
    if (seconds := kinds.delay(value)) < _SHORTEST_LEASE:
        raise ValueError(f"a lease needs at least {_SHORTEST_LEASE:g} s")
    return seconds


@dataclass(frozen=True, kw_only=True)
class Jobs(Settings):
    store: str = key(
        kinds.choice("sqlite", "redis"), "sqlite", "`sqlite`, or `redis` for several machines."
    )
    path: str = key(kinds.path, "", "The SQLite file. `STATE_DIR/jobs/jobs.sqlite` if unset.")
    prefix: str = key(kinds.name, "amqpmgr", "The prefix of the store's keys in Redis.")
    keep: float = key(kinds.duration, 7 * 86400.0, "How long the record of an ended job is kept.")
    lease: float = key(_lease, 15.0, "How long a silent worker keeps its slot under a limit.")


class StoreAddress(NamedTuple):
    path: str = ""
    redis: Redis | None = None
    prefix: str = Jobs.prefix

    @classmethod
    def of(cls, jobs: Jobs, redis: Redis | None, state_dir: str) -> "StoreAddress":
        if redis:
            return cls("", redis, jobs.prefix)
        return cls(jobs.path or f"{state_dir}/jobs/jobs.sqlite")

    @classmethod
    def parse(cls, given: "str | os.PathLike[str]") -> "StoreAddress":
        if "://" in (text := os.fspath(given)):
            return cls("", Redis(**redis_url_keys(text)))
        return cls(os.path.abspath(text))

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "StoreAddress":
        redis = server_from_json(values["redis"]) if values["redis"] else None
        return cls(values["path"], redis if isinstance(redis, Redis) else None, values["prefix"])

    def exists(self) -> bool:
        """Checks without opening the store, which would create a SQLite file."""
        return bool(self.redis) or os.path.exists(self.path)

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"redis": self.redis and self.redis.as_json()}
