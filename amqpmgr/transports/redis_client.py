"""Connects to Redis with a deadline on every call, and explains its errors."""

from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from amqpmgr.config.servers import Redis
from amqpmgr.util.errors import ServerError, cause

_TRUSTED_FOR = 0.01
_IS_A_CLUSTER = "Redis Cluster is not supported; use a Redis without cluster mode"
_CLUSTER_ERRORS = (
    redis.exceptions.AskError,  # and MovedError
    redis.exceptions.ClusterCrossSlotError,
    redis.exceptions.ClusterDownError,
)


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
    if isinstance(error, _CLUSTER_ERRORS) or "in cluster mode" in str(error):
        return ServerError(f"cannot use {server}: {_IS_A_CLUSTER}")
    reason = cause(error.__context__ if isinstance(error.__context__, OSError) else error)
    return ServerError(f"cannot use {server}: {reason}")


def refuse_cluster(server: Redis, client: redis.Redis) -> None:
    """Raises unless this server has every key. A script would otherwise stop halfway."""
    try:
        info: Any = client.cluster("INFO")
    except redis.ResponseError:  # it is no cluster, or this user may not ask
        return
    if int(info.get("cluster_size", 1)) != 1:
        raise ServerError(f"cannot use {server}: {_IS_A_CLUSTER}")


class RedisConnection:
    """One connection, for a hot path, where redis-py's pool and its encoder take too much CPU."""

    def __init__(self, client: redis.Redis) -> None:
        pool = client.connection_pool
        self._connection: Any = pool.connection_class(**pool.connection_kwargs)

    def ask(self, *words: str | float) -> Any:
        encoded = [str(word).encode() for word in words]
        request = b"".join([b"$%d\r\n%b\r\n" % (len(word), word) for word in encoded])
        self._connection.send_packed_command([b"*%d\r\n%b" % (len(words), request)])
        return self._connection.read_response()

    def check(self, idle_seconds: float) -> None:
        try:
            if idle_seconds > _TRUSTED_FOR:
                self._connection.can_read()
        except (redis.RedisError, OSError) as error:
            raise ServerError(cause(error)) from None

    def close(self) -> None:
        self._connection.disconnect()
