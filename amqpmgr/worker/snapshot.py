"""Keeps a worker on the release that it started with, while amqpmgr is upgraded on disk.

A worker outlives an upgrade, and imports some modules only when a message first needs them. So it
reads their source into memory as it starts, and later imports are served from that snapshot.
"""

import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType

_ROOT = os.path.dirname(os.path.dirname(__file__))
# Neither the worker nor the public interface imports these, as import-linter's layers ensure.
_LEFT_OUT = {"admin", "cli", "demo", "dispatcher", "fleet", "web"}

_files: dict[str, bytes] = {}  # by path


def take_snapshot() -> None:
    """Reads every file that is not imported yet, and serves imports from those."""
    imported = {sys.modules[name].__file__ for name in sys.modules if name.startswith("amqpmgr.")}
    for folder, subfolders, names in os.walk(_ROOT):
        skipped = _LEFT_OUT if folder == _ROOT else set()
        subfolders[:] = set(subfolders) - skipped - {"__pycache__"}
        for path in {f"{folder}/{name}" for name in names} - imported:
            with suppress(OSError), open(path, "rb") as file:
                _files[path] = file.read()
    sys.meta_path.insert(0, _SnapshotFinder())


class _SnapshotFinder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.startswith("amqpmgr."):
            stem = os.path.join(_ROOT, *name.split(".")[1:])
            for path in (f"{stem}/__init__.py", f"{stem}.py"):
                if path in _files:
                    return spec_from_file_location(name, path, loader=_SnapshotLoader(name, path))
        return None


class _SnapshotLoader(SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        """Also serves `pkgutil.get_data`, which is how a module must read a file beside it."""
        return _files[path] if path in _files else super().get_data(path)

    def get_code(self, name: str) -> CodeType | None:
        """Uses the cached bytecode while the file is unchanged, since compiling is slow."""
        source, on_disk = _files[self.path], SourceFileLoader(name, self.path)
        with suppress(Exception):  # the file may be gone, or half written
            code = on_disk.get_code(name)
            if on_disk.get_data(self.path) == source:  # last, as an upgrade may be under way
                return code
        return self.source_to_code(source, self.path)
