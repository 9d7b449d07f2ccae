import asyncio
import os
import time

from amqpmgr import Reject


def handle(message):
    number, fate = message.body.decode().split()
    if fate == "slow" and not message.redelivered:
        with open("slow", "w") as file:
            file.write(str(os.getpid()))
        time.sleep(600)
    time.sleep(0.002)
    finish(message, number, fate)


async def handle_async(message):
    await asyncio.sleep(0.002)
    finish(message, *message.body.decode().split())


def finish(message, number, fate):
    outcome = "failed" if fate == "retry" and message.attempt == 1 else "done"
    with open("runs", "a") as runs:
        runs.write(f"{number} {outcome} {os.getpid()} {time.time()}\n")
    print("handled", number)
    if outcome == "failed":
        raise RuntimeError("as it was told to")
    if fate == "reject":
        raise Reject("as it was told to")
