"""A set of tasks, and the broker and store that they go through."""

import inspect
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, Self, TypeVar, Unpack, overload
from uuid import UUID

from amqpmgr.client.client import Client
from amqpmgr.client.handle import JobHandle
from amqpmgr.client.task import Task, TaskOptions, TaskRequest
from amqpmgr.jobs.task_message import read_call
from amqpmgr.message.message import Message
from amqpmgr.util.errors import suggest

P = ParamSpec("P")
R = TypeVar("R")


class UnknownTask(Exception):
    """It is retried, since the code that has it may be on its way."""


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class _BindingDecorator(Protocol):
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> Task[P, R]: ...


class App:
    """A set of tasks. A consumer names it as its `function`."""

    def __init__(self, url: str = "amqp://127.0.0.1", **options: Any) -> None:
        """Takes the arguments of `Client`. To publish, it needs `store`."""
        client = Client(url, **options)
        self._client: Callable[[], Client] = lambda: client
        self._tasks: dict[str, Task[..., Any]] = {}

    @classmethod
    def from_config(cls, path: str | os.PathLike[str] | None = None, **options: Any) -> Self:
        """The file is read on first use: a worker that only runs tasks need not be able to."""
        app = cls(**options)
        app._client = cache(partial(Client.from_config, path and os.path.abspath(path), **options))
        return app

    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, R]: ...
    @overload
    def task(self, *, bind: Literal[True], **options: Unpack[TaskOptions]) -> _BindingDecorator: ...
    @overload
    def task(
        self, *, bind: Literal[False] = False, **options: Unpack[TaskOptions]
    ) -> _Decorator: ...
    def task(self, function: Any = None, /, **options: Any) -> Any:  # type: ignore[misc]
        """The decorator that makes a function a `Task`."""
        if function is None:
            return partial(self.task, **options)
        bind = options.pop("bind", False)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{function.__name__} is a generator, so calling it would not run it")
        task: Task[..., Any] = Task(function, options, bind, self._client)  # type: ignore[arg-type]
        earlier = self._tasks.get(task.name)
        if earlier and _origin(earlier._function) != _origin(function):
            raise ValueError(f"there is already a task named {task.name}")
        self._tasks[task.name] = task
        return task

    def send_task(
        self, name: str, args: Any = None, kwargs: Any = None, **options: Any
    ) -> JobHandle[Any]:
        """`apply_async` for a task whose code is not here."""
        stand_in: Task[..., Any] = Task(lambda *_, **__: None, {"name": name}, False, self._client)
        return self._tasks.get(name, stand_in).apply_async(args, kwargs, **options)

    def job(self, job_id: str | UUID) -> JobHandle[Any]:
        """The handle of a job that was published elsewhere."""
        return JobHandle(str(job_id), self._client())

    def _handle(self, retries: int, message: Message) -> object:
        """`retries` are its program's."""
        name, args, kwargs = read_call(message)
        if not (task := self._tasks.get(name)):
            raise UnknownTask(f"this worker has no task {name!r}{suggest(name, self._tasks)}")
        request = TaskRequest(str(message.headers.get("id")), message.attempt - 1)
        return task._run(request, retries, args, kwargs)


def _origin(function: Callable[..., object]) -> tuple[str, str]:
    return function.__module__, function.__qualname__
