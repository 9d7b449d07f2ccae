"""A fleet's own traffic and the console's answers, with one real node among simulated ones.

A simulated node is a real member with its own connection. It says of itself what the real one does.
"""

import asyncio
import statistics
import time
from pathlib import Path

import aiohttp

from amqpmgr.config.loader import load
from amqpmgr.control import client
from amqpmgr.fleet.bus import Bus
from amqpmgr.fleet.local_node import LocalNode
from benchmarks.broker import private_broker
from benchmarks.managers import WORKERS, Running, cpu_seconds, running

SIZES = (3, 100)
POOLS, SECONDS, REQUESTS = 10, 30, 10
MORE = f"""duplicate = {POOLS}
maxprocs = 4
[fleet]
name = bench
secret = a secret that is long enough
"""


async def measure(run: Running, size: int) -> str:
    config = load(str(Path(run.daemon.cwd(), "amqp.ini")))
    status = client.call(config.common.unix, "status")
    said, sizes, members, tasks = {}, [], [], []

    async def answer(*_):
        return status

    def join(name: str) -> LocalNode:
        members.append(LocalNode(config.fleet, config.amqp, name, answer))
        tasks.append(asyncio.create_task(members[-1].run(lambda: said or nothing)))
        return members[-1]

    def copy(beat) -> None:
        if beat["node"] == config.common.node:
            said.update(facts=beat["facts"], work=beat["work"])

    nothing = {"facts": {"size": 0, "running": 0, "failing": 0}, "work": {}}
    join("node1").beat_observers.append(copy)
    for number in range(2, size):
        await asyncio.sleep(0.2)
        join(f"node{number}")
    tap = Bus(config.amqp, config.fleet.name, "tap", lambda data: sizes.append(len(data)))
    tap.start()
    await asyncio.sleep(SECONDS)
    sizes.clear()
    before = cpu_seconds(run.daemon.pid)
    await asyncio.sleep(SECONDS)
    share = (cpu_seconds(run.daemon.pid) - before) / SECONDS
    traffic = f"{len(sizes) / SECONDS:.1f} beats and {sum(sizes) / SECONDS / 1000:.1f} kB a second"

    token = Path(config.common.state_dir, "web.token").read_text().strip()
    async with aiohttp.ClientSession(
        status["web"], headers={"Authorization": f"Bearer {token}"}, raise_for_status=True
    ) as session:
        page, _ = await timed(session, "/nodes")
        everyone, text = await timed(session, "/api/status?fleet")
    answered = text.count('"ok": true')
    await asyncio.gather(*(member.leave(said) for member in members))
    tap.stop()
    return (
        f"each hears {traffic}; dispatcher {share:.1%} of a core; nodes page {page:.0f} ms; "
        f"status of all {everyone:.0f} ms ({answered} answers)"
    )


async def timed(session: aiohttp.ClientSession, path: str) -> tuple[float, str]:
    times = []
    for _ in range(REQUESTS):
        began = time.perf_counter()
        async with session.get(path) as response:
            text = await response.text()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000, text


def main() -> None:
    manager = WORKERS._replace(config=WORKERS.config.replace("enabled = no", "port = 0") + MORE)
    with private_broker() as broker:
        for size in SIZES:
            broker.new_queue()
            with running(manager, "benchmarks.consumers:nothing", 1) as run:
                time.sleep(10)
                print(f"{size} nodes: {asyncio.run(measure(run, size))}", flush=True)


if __name__ == "__main__":
    main()
