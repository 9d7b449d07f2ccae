"""What the dispatcher runs for `function` and `exec`."""

import argparse
import atexit
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from amqpmgr.brokers.base import AnyConsumer
from amqpmgr.brokers.rabbitmq.connection import Connection
from amqpmgr.brokers.rabbitmq.consumer import QueueConsumer, Subscription
from amqpmgr.brokers.rabbitmq.queues import Queues
from amqpmgr.brokers.rabbitmq.republisher import Republisher
from amqpmgr.brokers.rabbitmq.topology import Topology
from amqpmgr.config.servers import Amqp, Beanstalk, server_from_json
from amqpmgr.util.errors import Error, ServerError
from amqpmgr.worker import BROKER_VARIABLE, EXIT_CANNOT_LOAD
from amqpmgr.worker.crash_notes import remove_old_notes
from amqpmgr.worker.fork_server import serve_forks
from amqpmgr.worker.handlers.base import Handler
from amqpmgr.worker.handlers.exec import ExecHandler
from amqpmgr.worker.handlers.function import FunctionHandler
from amqpmgr.worker.loading import load_function, load_hooks, print_tasks
from amqpmgr.worker.processor import Attempt, Processor
from amqpmgr.worker.runtime import StopFlag, stop_on
from amqpmgr.worker.settings import WorkerSettings, read_settings
from amqpmgr.worker.worker import Worker

if TYPE_CHECKING:
    from amqpmgr.client.app import App
    from amqpmgr.worker.jobs.middleware import JobMiddleware


def main() -> None:
    parser = argparse.ArgumentParser(prog="amqpmgr.worker")
    parser.add_argument("function", help="module:callable, or exec")
    parser.add_argument("--stop-signal", default="SIGTERM")
    parser.add_argument("--check", action="store_true", help="only load it, and list its tasks")
    parser.add_argument("--preload", type=int, metavar="SOCKET", help="fork workers on request")
    options = parser.parse_args()
    program = read_settings().program
    try:
        handler: Handler
        app = None
        if not program.exec:
            function, app = load_function(options.function, program.retries)
            handler = FunctionHandler(function, program.threads)
        elif shutil.which(program.exec[0]):
            handler = ExecHandler(program.exec)
        else:
            raise Error(f"{program.exec[0]}: no such program, or it is not executable")
        hooks = tuple(map(load_hooks, program.hooks))
    except Error as error:
        print(error, file=sys.stderr)
        sys.exit(EXIT_CANNOT_LOAD)
    if options.check:
        if app:
            print_tasks(app)
        return
    if options.preload is not None:
        serve_forks(options.preload)
    settings, stop_flag = read_settings(), StopFlag()
    remove_old_notes(settings.crash_folder)
    process = f"{os.environ['AMQPMGR_NODE']}/{os.environ['AMQPMGR_PROCESS']}"
    processor = Processor(
        handler, hooks, settings.program, process, settings.crash_folder, stop_flag.pause
    )
    connect = _connector(settings, processor, stop_flag, runs_tasks=bool(app))
    run = _runner(settings, processor, app)
    worker = Worker(connect, processor, settings.program, stop_flag, run)
    # After the import, so that the application's own handlers cannot displace these.
    numbers = {signal.SIGTERM, signal.SIGINT, signal.Signals[options.stop_signal]}
    stop_on(numbers - {signal.SIGKILL, signal.SIGSTOP}, worker.stop)
    worker.run()


def _runner(
    settings: WorkerSettings, processor: Processor, app: "App | None"
) -> Callable[[Attempt], bool]:
    """Nothing of jobs is loaded until a message is one."""
    lock, program = threading.Lock(), settings.program

    @cache
    def desk() -> "JobMiddleware":
        from amqpmgr.worker.jobs.middleware import JobMiddleware

        return JobMiddleware(processor, settings, app)

    def run(attempt: Attempt) -> bool:
        if not attempt.delivery.job_id:
            return processor.handle(attempt)
        with lock:
            opened = desk()
        return opened.run(attempt)

    needs_desk = app or program.record or program.max_concurrent or program.rate_limit
    return desk().run if needs_desk else run


def _connector(
    settings: WorkerSettings, processor: Processor, stop_flag: StopFlag, runs_tasks: bool
) -> Callable[[], AnyConsumer]:
    program, destinations, *_ = settings
    queues = os.environ["AMQPMGR_QUEUE"].split(",")
    with open(os.environ[BROKER_VARIABLE]) as file:
        broker = server_from_json(json.load(file))
    if isinstance(broker, Beanstalk):
        from amqpmgr.brokers.beanstalk.consumer import TubeConsumer

        return lambda: TubeConsumer(broker, queues, program.retries, not program.serializer)
    assert isinstance(broker, Amqp)
    name = f"amqpmgr worker {os.environ['AMQPMGR_NODE']}/{os.environ['AMQPMGR_PROCESS']}"
    republisher = Republisher(broker, name, destinations, processor.hold)
    atexit.register(republisher.close)
    qos = int(os.environ["AMQPMGR_QOS"])
    definitions = map(destinations.definition, queues)
    is_alone = settings.is_alone or all(q and q.single_active_consumer for q in definitions)
    subscription = Subscription(
        queues,
        prefetch=qos and max(qos, program.threads),
        is_serial=program.threads == 1,
        keeps_order=program.threads == 1 and is_alone,
    )

    def connect() -> AnyConsumer:
        connection = Connection(broker, name, give_up=lambda: stop_flag.is_set)
        try:
            Topology(Queues(connection), destinations, runs_tasks).create_missing(queues)
            return QueueConsumer(connection, republisher, subscription)
        except ServerError:
            connection.close()
            raise

    return connect


if __name__ == "__main__":
    main()
