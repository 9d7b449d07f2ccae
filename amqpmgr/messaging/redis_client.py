"""Redis, with a deadline on every call and errors in our words."""

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from amqpmgr.config.servers import Redis
from amqpmgr.errors import ServerError, cause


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
