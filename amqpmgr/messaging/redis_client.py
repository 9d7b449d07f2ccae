"""Redis, with a deadline on every call and errors in our words."""

from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from amqpmgr.config.servers import Redis
from amqpmgr.errors import ServerError, cause

_TRUSTED_FOR = 0.01


def redis_client(server: Redis, timeout: float) -> redis.Redis:
    host, port = server.address
    return redis.Redis(
        host=host,
        port=port,
        db=server.db,
        username=server.user,
        password=server.password,
        ssl=server.tls,
        socket_timeout=timeout,
        socket_connect_timeout=timeout,
        retry=Retry(NoBackoff(), 0),  # by default a call to a dead server takes seconds
    )


def explained(server: Redis, error: redis.RedisError) -> ServerError:
    reason = cause(error.__context__ if isinstance(error.__context__, OSError) else error)
    return ServerError(f"cannot use {server}: {reason}")


class Wire:
    """One connection, for a hot path: the client and its pool cost as much as a round trip."""

    def __init__(self, client: redis.Redis) -> None:
        pool = client.connection_pool
        self._connection: Any = pool.connection_class(**pool.connection_kwargs)

    def ask(self, *words: object) -> Any:
        self._connection.send_command(*words)
        return self._connection.read_response()

    def check(self, idle_seconds: float) -> None:
        try:
            if idle_seconds > _TRUSTED_FOR:
                self._connection.can_read()
        except (redis.RedisError, OSError) as error:
            raise ServerError(cause(error)) from None

    def close(self) -> None:
        self._connection.disconnect()
