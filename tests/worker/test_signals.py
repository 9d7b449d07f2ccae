"""The kernel may give a signal to any thread, and Python runs its handler only in the main one."""

import os
import signal

import psutil
import pytest

from tests.support.instance import is_alive
from tests.support.waiting import wait_for

APP = """
    def handle(message): pass
    async def handle_async(message): pass
"""
KINDS = {
    "plain": "function = app:handle",
    "async": "function = app:handle_async",
    "exec": "exec = true",
    "preload": "function = app:handle\npreload = yes",
}


def signal_another_thread(pid, number=signal.SIGTERM):
    """Linux offers a signal first to the thread whose id it was sent to."""
    os.kill(min(t.id for t in psutil.Process(pid).threads() if t.id != pid), number)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("server", ["amqp", "beanstalk"])
def test_a_worker_stops_whichever_thread_takes_the_signal(mgr, server_for, queue, server, threads):
    mgr.write("app.py", APP)
    common = f"broker = {server}\nthreads = {threads}\nautorestart = no"
    sections = (
        f"[consumer:{kind}]\nqueueName = {queue}{kind}\n{common}\n{keys}\n"
        for kind, keys in KINDS.items()
    )
    mgr.start(f"[{server}]\nport = {server_for(server).port}\n{''.join(sections)}")
    for kind in KINDS:
        mgr.cli("publish", f"{queue}{kind}", "x")
    wait_for(lambda: all(p["stats"].get("handled") for p in mgr.processes().values()))
    for pid in mgr.pids().values():
        signal_another_thread(pid)
    wait_for(lambda: list(mgr.states().values()) == ["exited"] * len(KINDS))
    assert all(event["text"].endswith("exit 0") for event in mgr.events("exited"))


def test_a_worker_stops_though_its_application_blocked_the_signal(mgr, start_worker):
    source = "import signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])"
    start_worker(f"{source}\ndef handle(message): pass", "stopwaitsecs = 20")
    mgr.cli("stop", "w")
    assert not mgr.events("killed")


def test_a_stop_is_not_lost_to_a_handler_that_the_import_installs(mgr, start_worker):
    source = """
        import os, signal, time

        taken = []
        signal.signal(signal.SIGTERM, lambda *_: taken.append(1))
        print("importing")
        while not taken:
            time.sleep(0.02)

        def handle(message): pass
    """
    start_worker(source, "autostart = no\nstopwaitsecs = 20")
    mgr.background("start", "w")
    wait_for(lambda: mgr.log("w:0"))
    mgr.cli("stop", "w")
    assert not mgr.events("killed")


def test_a_signal_to_a_fork_does_not_stop_the_worker(mgr, client, queue, start_worker):
    start_worker(
        """
        import os, signal

        def handle(message):
            if not (fork := os.fork()):
                signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
                signal.raise_signal(signal.SIGTERM)
            os.waitpid(fork, 0)
            return os.getpid()
        """
    )
    pid = mgr.pids()["w:0"]
    assert {client.call(queue, number) for number in range(10)} == {pid}


def test_the_event_loop_of_the_application_still_gets_its_signals(mgr, start_worker):
    start_worker(
        """
        import asyncio, signal, threading

        loop = asyncio.new_event_loop()
        loop.add_signal_handler(signal.SIGUSR1, print, "noticed")
        threading.Thread(target=loop.run_forever, daemon=True).start()

        def handle(message): pass
        """
    )
    mgr.cli("signal", "USR1", "w")
    wait_for(lambda: mgr.log("w:0") == "noticed\n")


def test_the_daemon_stops_whichever_thread_takes_the_signal(mgr, start_worker):
    start_worker("def handle(message): pass")
    signal_another_thread(pid := mgr.status()["pid"])
    wait_for(lambda: not is_alive(pid) and not mgr.marked())
