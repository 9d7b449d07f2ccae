import signal
import time
import traceback

import psutil

from amqpmgr.util import procfs


def wait_for(condition, timeout=30):
    """Returns the first true result. The timeout is generous: it only ends a test that hangs."""
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > timeout:
            caller = traceback.extract_stack()[-2]
            raise AssertionError(f"still {result!r}: {caller.line}")
        time.sleep(min(0.02 + waited / 10, 0.2))  # asking costs the CPU that it waits for
    return result


def freeze(server):
    """Suspends a server. SIGSTOP reaches its threads one by one, and any of them might answer."""
    server.send_signal(signal.SIGSTOP)

    groups = {process.pid for process in server._processes}

    def is_running():
        members = [found for found in procfs.stats(procfs.all_pids()) if found.group in groups]
        threads = [thread for member in members for thread in procfs.threads(member.pid)]
        return any(psutil.Process(thread).status() != psutil.STATUS_STOPPED for thread in threads)

    wait_for(lambda: not is_running())
