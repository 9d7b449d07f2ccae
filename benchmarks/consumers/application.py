"""Stands for an application: it imports some large libraries, and collects garbage on SIGUSR1."""

import gc
import signal
from importlib import import_module

from benchmarks.consumers import bare, nothing

for library in ("aiohttp.web", "celery.app.base", "hypothesis", "jinja2", "redis", "pytest"):
    import_module(library)

handle = nothing
signal.signal(signal.SIGUSR1, lambda *_: gc.collect())

if __name__ == "__main__":
    bare.main()
