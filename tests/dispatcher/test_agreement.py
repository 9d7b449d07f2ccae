"""Random commands, deaths and hand edits, against a model of what should then be running."""

import os
import random
import signal
import subprocess

import pytest

from tests.support.scripts import READY_AT_ONCE
from tests.support.waiting import wait_for

CONFIG = """
    [defaults]
    command = ./child
    [consumer:a]
    queueName = q
    duplicate = 2
    numprocs = 2
    [consumer:b]
    numprocs = 2
    overlap = no
"""
POOLS = {"a": ["q_0", "q_1"], "b": ["-"]}


class Model:
    """For each process, its queue and whether it should run."""

    def __init__(self, mgr, chance):
        self.mgr, self.chance = mgr, chance
        self.queues = {
            "a:0": "q_0",
            "a:1": "q_0",
            "a:2": "q_1",
            "a:3": "q_1",
            "b:0": "-",
            "b:1": "-",
        }
        self.running = set(self.queues)

    def pick(self, names):
        return self.chance.choice(sorted(names)) if names else None

    def target(self):
        target = self.pick(["all", *POOLS, *self.queues])
        return target, {name for name in self.queues if target in ("all", name, name[0])}

    def add(self, program, queue):
        name = next(name for n in range(99) if (name := f"{program}:{n}") not in self.queues)
        self.queues[name] = queue
        self.running.add(name)

    def stop(self):
        target, names = self.target()
        self.mgr.call("stop", targets=[target])
        self.running -= names

    def start(self):
        target, names = self.target()
        self.mgr.call(self.pick(["start", "restart"]), targets=[target])
        self.running |= names

    def copy(self):
        if name := self.pick(self.queues):
            self.mgr.call("copy", targets=[name])
            self.add(name[0], self.queues[name])

    def scale(self):
        program, count = self.pick(POOLS), self.chance.randint(0, 3)
        self.mgr.call("scale", program=program, count=count)
        for queue in POOLS[program]:
            pool = [name for name in self.queues if self.queues[name] == queue]
            pool.sort(key=lambda name: (name not in self.running, int(name[2:])))
            for name in pool[count:]:
                del self.queues[name]
            self.running = (self.running | set(pool)) & set(self.queues)
            for _ in range(count - len(pool)):
                self.add(program, queue)

    def kill(self):
        if name := self.pick(self.running):
            pid = self.mgr.pids()[name]
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda: self.mgr.pids().get(name, pid) != pid)

    def delete_line(self):
        if name := self.pick(self.running):
            pid = self.mgr.pids()[name]
            subprocess.run(["sed", "-i", f"/^{pid}_/d", self.mgr.process_file], check=True)
            if self.chance.random() < 0.5:  # it dies before the edit is read
                os.kill(pid, signal.SIGKILL)
            self.running.remove(name)

    def add_line(self):
        program = self.pick(POOLS)
        queue = self.pick(POOLS[program])
        with open(self.mgr.process_file, "a") as file:
            file.write(f"new = {queue},{program}\n")
        self.add(program, queue)

    def spoil_file(self):
        self.mgr.process_file.write_text(self.pick(["", "nonsense\n"]))
        wait_for(lambda: self.mgr.process_file.read_text().startswith("; revision"))

    def replace_daemon(self):
        before = self.mgr.pids()
        self.mgr.kill_daemon()
        self.mgr.start()
        assert self.mgr.pids() == before

    def check(self):
        states = {name: "running" if name in self.running else "stopped" for name in self.queues}
        wait_for(lambda: self.mgr.states() == states)
        pids = self.mgr.settle(len(self.running))
        assert self.mgr.file_lines() == {
            pids[name]: f"{self.queues[name]},{name[0]}" for name in self.running
        }


@pytest.mark.parametrize(
    ("seed", "back_end"), list(enumerate(["local", "amqp", "redis", "beanstalk"]))
)
def test_the_file_status_and_the_real_processes_agree(mgr, server_for, seed, back_end):
    chance = random.Random(seed)
    server = "" if back_end == "local" else f"[{back_end}]\nport = {server_for(back_end).port}"
    mgr.script("child", READY_AT_ONCE)
    mgr.start(f"{CONFIG}\n[handler]\nclass = {back_end}\n{server}")
    model = Model(mgr, chance)
    steps = [model.stop, model.start, model.start, model.copy, model.scale, model.kill]
    steps += [model.delete_line, model.add_line, model.spoil_file, model.replace_daemon]
    for step in [*chance.sample(steps, len(steps)), *chance.choices(steps, k=30)]:
        model.check()
        print(step.__name__)  # shown if it fails
        step()
    model.check()
    mgr.cli("shutdown")
    assert not mgr.marked()
