"""Finds the user's function, and makes sure that calling it does the work."""

import importlib
import inspect
import os
import sys
from collections.abc import Awaitable, Callable
from functools import cache
from typing import TYPE_CHECKING

from amqpmgr.errors import Error, suggest
from amqpmgr.messaging.message import Message

if TYPE_CHECKING:
    import asyncio

Handler = Callable[[Message], object]


def load_function(reference: str) -> Handler:
    """An error inside the user's module keeps its traceback; a wrong reference needs none."""
    module_name, _, path = reference.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        found: object = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise Error(f"no module {error.name} in {os.getcwd()} or on the import path") from None
    for name in path.split("."):
        if not hasattr(found, name):
            source = getattr(found, "__file__", None) or reference
            raise Error(f"{source} has no {name}{suggest(name, dir(found))}")
        found = getattr(found, name)
    if not callable(found) or not _takes_one_argument(found):
        raise Error(f"{reference} must be a function that takes one argument, the message")
    if inspect.isgeneratorfunction(found) or inspect.isasyncgenfunction(found):
        raise Error(f"{reference} is a generator, so calling it would not run it")
    return found


def call(handler: Handler, message: Message) -> None:
    result = handler(message)
    if result is not None and inspect.isawaitable(result):
        _event_loop().run(_awaited(result))


def _takes_one_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature
        pass
    return True


@cache
def _event_loop() -> "asyncio.Runner":
    """One loop for all messages, so that the application can keep its connections."""
    import asyncio

    return asyncio.Runner()


async def _awaited(result: Awaitable[object]) -> None:
    await result
