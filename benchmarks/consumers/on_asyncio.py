"""`async def` consumers: amqpmgr's handlers, and as a script, aio-pika or FastStream on uvloop."""

import asyncio
import itertools
import sys
from pathlib import Path

import uvloop

from benchmarks.consumers import PREFETCH, QUEUE, URL

_waiting = itertools.count(1)


async def nothing(message: object) -> None:
    pass


async def wait(message: object) -> None:
    if next(_waiting) == PREFETCH:
        Path("all-waiting").touch()
    await asyncio.sleep(3600)


async def on_aio_pika() -> None:
    import aio_pika

    async def acknowledge(message) -> None:
        await message.ack()

    channel = await (await aio_pika.connect(URL)).channel()
    await channel.set_qos(PREFETCH)
    await (await channel.get_queue(QUEUE)).consume(acknowledge)
    await asyncio.Future()


async def on_faststream() -> None:
    from faststream.rabbit import Channel, RabbitBroker, RabbitQueue

    broker = RabbitBroker(URL, logger=None)

    @broker.subscriber(RabbitQueue(QUEUE, declare=False), channel=Channel(prefetch_count=PREFETCH))
    async def handle() -> None:
        pass

    await broker.start()
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run({"aio-pika": on_aio_pika, "faststream": on_faststream}[sys.argv[1]]())
