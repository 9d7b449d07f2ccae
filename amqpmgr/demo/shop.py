"""The demo's consumers."""

import random
import time

from amqpmgr import Message, Reject


def charge(message: Message) -> None:
    order = message.data
    time.sleep(random.uniform(0.05, 0.15))
    if order["id"] % 200 == 0:
        raise Reject(f"order {order['id']} has an expired card")
    print("charged order", order["id"])


def send_receipt(message: Message) -> None:
    time.sleep(random.uniform(0.02, 0.06))
    print("sent the receipt for order", message.data["id"])
