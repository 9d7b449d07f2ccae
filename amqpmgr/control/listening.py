"""Listens on a Unix socket. A stale socket file is replaced, but a live one never is."""

import os
import socket
import stat

from amqpmgr.util import files

MAX_PATH_SIZE = 107


def refuse_unusable_path(path: str) -> None:
    if len(os.fsencode(path)) > MAX_PATH_SIZE:
        raise OSError(f"the path of a socket may have at most {MAX_PATH_SIZE} bytes")
    if os.path.lexists(path) and not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise FileExistsError("it exists and is not a socket")


def listen(path: str, mode: int, group: int, owner: int = -1) -> socket.socket:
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
        os.chown(path, owner, group)
        os.chmod(path, mode)
        listener.listen(socket.SOMAXCONN)  # last, so that nobody connects before the mode is set
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener
