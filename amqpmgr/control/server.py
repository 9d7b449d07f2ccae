"""Serves the socket, so that no client can delay another or lose its own command.

It uses bare sockets because an asyncio stream discards what it has read once a write fails,
and a client may send its commands and close at once.
"""

import asyncio
import logging
import os
import pwd
import socket
import stat
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from amqpmgr import files
from amqpmgr.control import protocol
from amqpmgr.control.protocol import MAX_REQUEST_SIZE, Request
from amqpmgr.control.status_text import status_text
from amqpmgr.errors import Error, UsageError

MAX_CLIENTS = 128
MAX_PATH_SIZE = 107
_SEND_TIMEOUT = 30.0
# Plain clients do not wait long: socat leaves half a second after its input has ended.
_PLAIN_PATIENCE = 0.3

log = logging.getLogger(__name__)


class Caller(NamedTuple):
    name: str
    progress: Callable[[str], None] = lambda text: None


Execute = Callable[[Request, Caller], Awaitable[Any]]


class ControlServer:
    def __init__(self, path: str, mode: int, group: int) -> None:
        """Takes the path at once; clients wait in the backlog until `serve`."""
        self._path = path
        self._listen = partial(_listen, path, mode, group)
        self._listener = self._listen()
        self._loop = asyncio.get_running_loop()
        self._clients: dict[_Client, asyncio.Task[None]] = {}

    def serve(self, execute: Execute) -> None:
        self._loop.add_reader(self._listener, self._accept, execute)

    def mend(self, execute: Execute) -> None:
        """Puts the socket back if it was deleted."""
        if not os.path.lexists(self._path):
            deleted, self._listener = self._listener, self._listen()
            self._loop.remove_reader(deleted)
            deleted.close()
            self.serve(execute)

    async def finish_answers(self) -> None:
        """Gives commands that have just ended, such as `shutdown`, time to say so."""
        for client in self._clients:
            client.hang_up()
        if self._clients:
            await asyncio.wait(self._clients.values(), timeout=1)

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        files.remove(self._path)

    def _accept(self, execute: Execute) -> None:
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:  # out of descriptors: trying again at once would spin
            log.error("cannot accept a client: %s", error)
            self._loop.remove_reader(self._listener)
            self._loop.call_later(1, self.serve, execute)
            return
        if len(self._clients) >= MAX_CLIENTS:
            self._make_room()
        client = _Client(connection, execute)
        task = self._clients[client] = self._loop.create_task(client.serve())
        task.add_done_callback(lambda _: self._clients.pop(client))

    def _make_room(self) -> None:
        """Hangs up on the oldest client that is not waiting for a command to finish."""
        for client in self._clients:
            if client.is_idle:
                client.hang_up(socket.SHUT_RDWR)
                return


class _Client:
    def __init__(self, connection: socket.socket, execute: Execute) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._execute = execute
        self._loop = asyncio.get_running_loop()
        self._name = _peer_name(connection)
        self._unsent = b""
        self._is_executing = False
        self._is_hung_up = False
        self._unanswered: set[asyncio.Task[bytes]] = set()

    @property
    def is_idle(self) -> bool:
        return not self._is_executing and not self._is_hung_up

    def hang_up(self, how: int = socket.SHUT_RD) -> None:
        self._is_hung_up = True
        with suppress(OSError):
            self._socket.shutdown(how)

    async def serve(self) -> None:
        with self._socket:
            try:
                async for line in self._lines():
                    self._is_executing = True
                    answer = await self._answer(line)
                    self._is_executing = False
                    await self._send(answer)
            except _OversizedError as error:
                await self._send(_failure(error, protocol.is_json(error.start)))
                await self._discard_rest()
        if self._unanswered:
            await asyncio.wait(self._unanswered)

    async def _lines(self) -> AsyncIterator[bytes]:
        unfinished = bytearray()
        while chunk := await self._receive():
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                line, unfinished = bytes(unfinished + end), bytearray()
                if len(line) > MAX_REQUEST_SIZE:
                    raise _OversizedError(line)
                if line.strip():
                    yield line
                    await asyncio.sleep(0)  # other clients get a turn between requests
            unfinished += rest
            if len(unfinished) > MAX_REQUEST_SIZE:
                raise _OversizedError(bytes(unfinished))
        # If it was we who hung up, this may be half of a command.
        if unfinished.strip() and not self._is_hung_up:
            yield bytes(unfinished)

    async def _receive(self) -> bytes:
        await asyncio.sleep(0)  # sock_recv does not yield while there is data
        try:
            return await self._loop.sock_recv(self._socket, 16 * 1024)
        except OSError:
            return b""

    async def _discard_rest(self) -> None:
        """Closing on unread data would fail the client's write before it has read our error."""
        with suppress(TimeoutError, OSError):
            self._socket.shutdown(socket.SHUT_WR)
            async with asyncio.timeout(2):
                while await self._receive():
                    pass

    async def _answer(self, line: bytes) -> bytes:
        if protocol.is_json(line):
            return await self._guarded(self._answer_json(line), as_json=True)
        task = self._loop.create_task(self._guarded(self._answer_plain(line), as_json=False))
        is_question = line.lstrip().lower().startswith(b"status")
        await asyncio.wait([task], timeout=None if is_question else _PLAIN_PATIENCE)
        if task.done():
            return task.result()
        self._unanswered.add(task)
        task.add_done_callback(self._unanswered.discard)
        return b"ok\n"

    async def _guarded(self, answer: Awaitable[bytes], as_json: bool) -> bytes:
        try:
            return await answer
        except Error as error:
            return _failure(error, as_json)
        except Exception as error:
            log.exception("a command from %s failed unexpectedly", self._name)
            return _failure(Error(f"internal error: {error!r}; see the error log"), as_json)

    async def _answer_json(self, line: bytes) -> bytes:
        request = protocol.parse_json(line)
        caller = Caller(self._name)
        if request.arguments.pop("progress", False):
            caller = Caller(self._name, self._send_progress)
        return protocol.encode(ok=True, result=await self._execute(request, caller))

    async def _answer_plain(self, line: bytes) -> bytes:
        request = protocol.parse_plain(line)
        result = await self._execute(request, Caller(self._name))
        return (status_text(result) if request.command == "status" else "ok").encode() + b"\n"

    def _send_progress(self, text: str) -> None:
        if len(self._unsent) < MAX_REQUEST_SIZE:
            self._unsent += protocol.encode(progress=text)
        with suppress(OSError):
            self._unsent = self._unsent[self._socket.send(self._unsent) :]

    async def _send(self, answer: bytes) -> None:
        data, self._unsent = self._unsent + answer, b""
        try:
            async with asyncio.timeout(_SEND_TIMEOUT):
                await self._loop.sock_sendall(self._socket, data)
        except TimeoutError:
            self.hang_up(socket.SHUT_RDWR)
        except OSError:  # it has gone, but what it sent is still carried out
            pass


class _OversizedError(UsageError):
    def __init__(self, line: bytes) -> None:
        super().__init__(f"a request may have at most {MAX_REQUEST_SIZE >> 20} MiB")
        self.start = line[:100]


def _failure(error: Error, as_json: bool) -> bytes:
    if as_json:
        return protocol.encode(ok=False, error=str(error), code=error.exit_code)
    return f"error: {' '.join(str(error).splitlines())}\n".encode(errors="replace")


def _peer_name(connection: socket.socket) -> str:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _, uid, _ = struct.unpack("iII", credentials)
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def refuse_unusable_path(path: str) -> None:
    if len(os.fsencode(path)) > MAX_PATH_SIZE:
        raise OSError(f"the path of a socket may have at most {MAX_PATH_SIZE} bytes")
    if os.path.lexists(path) and not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise FileExistsError("it exists and is not a socket")


def _listen(path: str, mode: int, group: int) -> socket.socket:
    refuse_unusable_path(path)
    files.make_folder(os.path.dirname(path))
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except FileNotFoundError:
            pass
        except ConnectionRefusedError:
            os.unlink(path)
        else:
            raise FileExistsError("another program is listening on it")
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(path)
        os.chown(path, -1, group)
        os.chmod(path, mode)
        listener.listen(socket.SOMAXCONN)  # last, so that nobody connects before the mode is set
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener
