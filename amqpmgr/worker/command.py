"""Runs a command for each message: `exec`."""

import json
import os
import re
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from amqpmgr import procfs
from amqpmgr.messaging.message import Message
from amqpmgr.messaging.verdicts import Reject
from amqpmgr.worker import BROKER_VARIABLE, SETTINGS_VARIABLE
from amqpmgr.worker.handler import Call, Handler
from amqpmgr.worker.watchdog import Watchdog

EXIT_REJECT = 65  # EX_DATAERR
MAX_REPLY_SIZE = 16 * 1024 * 1024
_KEPT_OF_STDERR = 4000
_LOOK_EVERY_MS = 100
_CHUNK = 64 * 1024
_PROPERTIES = (
    "queue",
    "attempt",
    "content_type",
    "message_id",
    "correlation_id",
    "reply_to",
    "priority",
    "exchange",
    "routing_key",
)


class CommandFailed(Exception):
    pass


class CommandHandler(Handler):
    """The command stays in the worker's process group, so that it cannot outlive the worker."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = argv
        hidden = (BROKER_VARIABLE, SETTINGS_VARIABLE)
        self._environment = {name: text for name, text in os.environ.items() if name not in hidden}

    def start(self, watchdog: Watchdog) -> None:
        """A command cannot keep our GIL."""

    def __call__(self, message: Message, call: Call) -> bytes:
        # A file and not a pipe: the command gets the whole body, even if we are killed.
        with open(os.memfd_create("body"), "w+b") as body:
            body.write(message.body)
            body.seek(0)
            process = subprocess.Popen(
                self._argv,
                env=self._environment | variables(message),
                stdin=body,
                stdout=subprocess.PIPE if message.reply_to else None,
                stderr=subprocess.PIPE,
            )
        with process:
            reply, errors, failure = self._follow(process, call)
            if failure:
                _kill_with_descendants(process.pid)
        if not failure and not process.returncode:
            return reply
        failure = failure or _failure(process.returncode, errors)
        failure.add_note(errors)
        raise failure

    def interrupt(self, call: Call) -> None:
        """Each call looks for its ending itself."""

    def _follow(
        self, process: subprocess.Popen[bytes], call: Call
    ) -> tuple[bytes, str, BaseException | None]:
        """Reads until it exits; a child that it leaves behind may hold the pipes for longer."""
        reply, errors = bytearray(), b""
        failure: BaseException | None = None
        pipes: list[IO[bytes]] = [pipe for pipe in (process.stdout, process.stderr) if pipe]
        with open(os.pidfd_open(process.pid), "rb", buffering=0) as exit_of:
            events = select.poll()
            for file in (exit_of, *pipes):
                events.register(file, select.POLLIN)
            has_exited = False
            while not has_exited and not failure:
                ready = dict(events.poll(_LOOK_EVERY_MS))
                has_exited = exit_of.fileno() in ready
                for pipe in (pipe for pipe in pipes if pipe.fileno() in ready):
                    # After the exit, one read of a pipe's largest size takes all that is left.
                    if not (chunk := os.read(pipe.fileno(), 16 * _CHUNK if has_exited else _CHUNK)):
                        events.unregister(pipe)
                    elif pipe is process.stdout:
                        reply += chunk
                    else:
                        sys.stderr.buffer.write(chunk)
                        errors = (errors + chunk)[-_KEPT_OF_STDERR:]
                if len(reply) > MAX_REPLY_SIZE:
                    failure = Reject(f"its reply is longer than {MAX_REPLY_SIZE >> 20} MiB")
                elif not has_exited:
                    failure = call.ending
        return bytes(reply), errors.decode(errors="replace").strip(), failure


def variables(message: Message) -> dict[str, str]:
    found = {name: getattr(message, name) for name in _PROPERTIES}
    found["redelivered"] = int(message.redelivered)
    for name, value in message.headers.items():
        if isinstance(value, str | int):
            found[f"header_{re.sub(r'[^A-Za-z0-9]', '_', str(name))}"] = value
    headers = {str(name): value for name, value in message.headers.items()}
    found["headers"] = json.dumps(headers, default=str, ensure_ascii=False)
    return {
        f"AMQPMGR_{name.upper()}": "" if value is None else str(value).replace("\0", "")
        for name, value in found.items()
    }


def _failure(status: int, errors: str) -> Exception:
    ending = f"exit {status}" if status > 0 else f"killed by signal {-status}"
    text = ": ".join((ending, *errors.splitlines()[-1:]))
    return Reject(text) if status == EXIT_REJECT else CommandFailed(text)


def _kill_with_descendants(pid: int) -> None:
    """They are stopped first, so that none can fork or be reaped while the rest are found."""
    stopped: set[int] = set()
    while running := set(procfs.family(pid)) - stopped:
        for member in running:
            with suppress(OSError):
                os.kill(member, signal.SIGSTOP)
        stopped |= running
    for member in stopped:
        with suppress(OSError):
            os.kill(member, signal.SIGKILL)
