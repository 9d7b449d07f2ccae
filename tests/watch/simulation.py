"""A queue and a pool on a fake clock, which tell the real scaler only what its source would."""

import random
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from amqpmgr.config.program import Program
from amqpmgr.dispatcher.autoscale.sampler import Sample
from amqpmgr.dispatcher.autoscale.scaler import Scaler

STEP = 0.05
STEPS_IN_A_TICK = 20


@dataclass(eq=False)
class Consumer:
    boots_at: float
    work_left: float = 0.0


class Simulation:
    def __init__(self, reports, job=0.1, boot=0.5, database=1000, least=1, most=20, **keys):
        """`database` is how many jobs can advance at full speed together."""
        self._program = Program(minprocs=least, maxprocs=most, **keys)
        self._reports, self._job, self._boot, self._database = reports, job, boot, database
        self._chance = random.Random(1)
        self._scaler = Scaler()
        self._pool = [Consumer(0) for _ in range(least)]
        self._queue = deque()
        self.now = self._owed = self._done = 0
        self.sizes, self.waits, self.obstacles = [], [], []

    def publish(self, count):
        self._queue.extend([self.now] * count)
        return self

    def run(self, seconds, rate=lambda second: 0):
        for second in range(seconds):
            for _ in range(STEPS_IN_A_TICK):
                self._step(rate(second))
            self._tick()
        return self

    @property
    def ready(self):
        return len(self._queue)

    @property
    def wait_95(self):
        return sorted(self.waits)[int(len(self.waits) * 0.95)]

    def reversals(self, since=0):
        """How often it turned from growing to shrinking, or back."""
        moves = [
            after > before for before, after in pairwise(self.sizes[since:]) if after != before
        ]
        return sum(first != second for first, second in pairwise(moves))

    def _step(self, rate):
        self.now += STEP
        self._owed += rate * STEP * self._chance.uniform(0, 2)
        self.publish(int(self._owed))
        self._owed %= 1
        serving = [consumer for consumer in self._pool if consumer.boots_at <= self.now]
        active = min(len(serving), sum(c.work_left > 0 for c in serving) + len(self._queue))
        for consumer in serving:
            left = STEP * min(self._database / max(active, 1), 1)
            while left > 0 and (consumer.work_left or self._queue):
                if not consumer.work_left:
                    self.waits.append(self.now - self._queue.popleft())
                    consumer.work_left = self._job * self._chance.uniform(0.7, 1.3)
                spent = min(left, consumer.work_left)
                left, consumer.work_left = left - spent, consumer.work_left - spent
                self._done += not consumer.work_left

    def _tick(self):
        pool = self._pool
        serving = sum(consumer.boots_at <= self.now for consumer in pool)
        load = sum(consumer.work_left > 0 for consumer in pool)
        known = (self._done, load) if self._reports else (None, None if pool else 0)
        sample = Sample(self.now, self.ready, len(pool), serving, *known)
        decision, self._done = self._scaler.decide(self._program, sample), 0
        if self._reports:
            pool.sort(key=lambda consumer: not consumer.work_left)
        pool[decision.size :] = [
            Consumer(self.now + self._boot) for _ in range(decision.size - len(pool))
        ]
        self.sizes.append(len(pool))
        self.obstacles += filter(None, [decision.obstacle])
