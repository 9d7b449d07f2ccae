"""Threads without which a worker would only look alive."""

import os
import threading
import traceback
from collections.abc import Callable


def start_thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    """If it fails, the process ends."""

    def guarded() -> None:
        try:
            work(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    thread = threading.Thread(target=guarded, name=work.__name__.strip("_"), daemon=True)
    thread.start()
    return thread
