"""What the dispatcher runs for `function = module:callable`."""

import argparse
import json
import os
import signal
import sys

from amqpmgr.config.servers import Amqp, server_from_json
from amqpmgr.errors import Error
from amqpmgr.worker import BROKER_VARIABLE, EXIT_CANNOT_LOAD
from amqpmgr.worker.function import load_function
from amqpmgr.worker.worker import Worker


def main() -> None:
    parser = argparse.ArgumentParser(prog="amqpmgr.worker")
    parser.add_argument("function")
    parser.add_argument("--stop-signal", default="SIGTERM")
    parser.add_argument("--check", action="store_true", help="only try to load the function")
    options = parser.parse_args()
    try:
        handler = load_function(options.function)
    except Error as error:
        print(error, file=sys.stderr)
        sys.exit(EXIT_CANNOT_LOAD)
    if options.check:
        return
    with open(os.environ[BROKER_VARIABLE]) as file:
        broker = server_from_json(json.load(file))
    assert isinstance(broker, Amqp)
    worker = Worker(
        handler,
        broker,
        name=os.environ["AMQPMGR_PROCESS"],
        queues=os.environ["AMQPMGR_QUEUE"].split(","),
        prefetch=int(os.environ["AMQPMGR_QOS"]),
    )
    # After the import, so that the application's own handlers cannot displace these.
    numbers = {signal.SIGTERM, signal.SIGINT, signal.Signals[options.stop_signal]}
    _stop_on(numbers - {signal.SIGKILL, signal.SIGSTOP}, worker)
    worker.run()


def _stop_on(numbers: set[signal.Signals], worker: Worker) -> None:
    """A fork gets the usual handlers back, or multiprocessing could never terminate it."""
    usual = {number: signal.signal(number, lambda *_: worker.stop()) for number in numbers}

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    def restore() -> None:
        while usual:  # once: a fork of the fork keeps whatever that has set
            signal.signal(*usual.popitem())
        unblock()

    def block() -> None:  # a signal that came before `restore` would be lost
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


if __name__ == "__main__":
    main()
