import os
import signal

from tests.support.scripts import php
from tests.support.waiting import wait_for

QUICK = "startsecs = 0\ntarget_wait = 1\nscale_down_after = 1\n"
FUNCTION = "function = app:handle\n"


def texts(mgr, kind):
    return [event["text"] for event in mgr.events(kind)]


def program(mgr, name="w"):
    return next(found for found in mgr.status()["programs"] if found["name"] == name)


def outlast_a_stall(mgr, broker, queue):
    """A witness that starts now loses its subscription, and is replaced.

    So whatever `stall_timeout = 1` or `scale_down_after = 1` would have done by then, is done.
    """

    keys = f"queueName = {queue}.witness\nstall_timeout = 3\n{php(broker.port)}"
    mgr.write("consumer/witness.ini", f"[consumer]\n{keys}")
    mgr.cli("reload")
    await_seen(mgr, "witness:0")
    os.kill(pid := mgr.pids()["witness:0"], signal.SIGUSR1)
    wait_for(lambda: mgr.pids()["witness:0"] != pid)


def await_seen(mgr, *names):

    wait_for(lambda: all(mgr.processes()[name]["subscribed"] for name in names))
