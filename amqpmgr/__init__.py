"""The process manager for RabbitMQ consumers.

The names exported here are the whole Python interface; every module below is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amqpmgr.messaging.message import Message

__all__ = ["Message"]

# Loaded on first use, so that the command line pays only for what it runs.
_HOMES = {"Message": "amqpmgr.messaging.message"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
