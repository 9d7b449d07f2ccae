"""Publishes, from any number of threads and forks."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack

import greenstalk

from amqpmgr.brokers.beanstalk.connection import BeanstalkConnection
from amqpmgr.brokers.pool import ConnectionPool
from amqpmgr.brokers.rabbitmq.rpc import Calls
from amqpmgr.brokers.rabbitmq.session import PublishSession
from amqpmgr.brokers.rabbitmq.topology import Topology
from amqpmgr.brokers.sending import send_to_queue, send_to_tube
from amqpmgr.config import kinds
from amqpmgr.config.destinations import Destinations, clashes
from amqpmgr.config.queue import Queue, copies, queue_mistakes, routing_keys
from amqpmgr.config.servers import Amqp, Beanstalk, amqp_url_keys, beanstalk_url_keys
from amqpmgr.message.batch import PublishBatch, PublishError, Spread
from amqpmgr.message.hooks import Hooks
from amqpmgr.message.options import PublishOptions, checked_options
from amqpmgr.message.serializers import Decoding, checked_serializer
from amqpmgr.util.errors import Error, ServerError

if TYPE_CHECKING:
    from amqpmgr.brokers.rabbitmq.delay_policies import DelayPolicies

log = logging.getLogger("amqpmgr")


class Producer:
    """`Client`, without what needs the job store."""

    def __init__(
        self,
        url: str,
        timeout: float,
        confirm: bool,
        persistent: bool,
        serializer: str | None,
        hooks: Iterable[Hooks],
    ) -> None:
        if url.startswith("beanstalk:"):
            server = Beanstalk(**beanstalk_url_keys(url))
            self._destinations = Destinations(beanstalk=server, has_only_tubes=True)
        else:
            self._destinations = Destinations(amqp=Amqp(**amqp_url_keys(url, os.getcwd())))
        self._persistent = persistent
        self._serializer = checked_serializer(serializer)
        self._hooks = tuple(hook() if isinstance(hook, type) else hook for hook in hooks)
        self._spreads: dict[tuple[str, str], Spread] = {}
        self._sessions = ConnectionPool(
            lambda: PublishSession(self._destinations.amqp, "amqpmgr client", timeout, confirm),
            _checked_timeout(timeout),
        )
        self._tubes = ConnectionPool(
            lambda: BeanstalkConnection(self._destinations.beanstalk, timeout), timeout
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._sessions.close()
        self._tubes.close()

    def declare(self, *queues: Queue) -> None:
        """Declares those, or all that it knows. Raises if any exists with other settings."""
        if not all(isinstance(queue, Queue) for queue in queues):
            raise TypeError('declare takes Queue objects, such as Queue("orders")')
        defined = {**self._destinations.defined, **{queue.name: queue for queue in queues}}
        destinations = replace(self._destinations, defined=defined)
        for queue in queues:
            for _, mistake in (*queue_mistakes(queue), *clashes(queue, destinations)):
                raise ValueError(f"queue {queue.name}: {mistake}")
        self._use(destinations)
        if wanted := [queue for queue in queues or defined.values() if queue.broker == "amqp"]:
            with self._sessions.borrow() as session:
                mismatches, failures = Topology(session.queues, destinations).declare(wanted)
                session.declared.update(queue.name for queue in wanted if not failures)
            if mismatches or failures:
                raise Error("\n".join((*failures, *mismatches)))

    def publish(self, queue: str, body: Any, **options: Unpack[PublishOptions]) -> str:
        """Returns the message's id once the broker has it, or raises `PublishError`."""
        return self._send(self._batch(queue, [body], options)).last_id

    def publish_many(
        self, queue: str, bodies: Iterable[Any], **options: Unpack[PublishOptions]
    ) -> int:
        """Keeps many in flight. Returns how many; a `PublishError` says which failed."""
        batch = self._send(self._batch(queue, bodies, options))
        return batch.confirmed + batch.unconfirmed

    def call(
        self, queue: str, body: Any, timeout: float = 30.0, **options: Unpack[PublishOptions]
    ) -> Any:
        """Returns the consumer's reply, or raises `RemoteError` or `TimeoutError`."""
        return self.call_many(queue, [body], timeout, **options)[0]

    def call_many(
        self,
        queue: str,
        bodies: Iterable[Any],
        timeout: float = 30.0,
        *,
        return_exceptions: bool = False,
        **options: Unpack[PublishOptions],
    ) -> list[Any]:
        """Sends them all, then returns the replies in the same order. `timeout` is for all."""
        batch = self._batch(queue, bodies, options)
        if self._is_for_tube(queue, options):
            raise ValueError(f"{queue} is a tube, and a job there cannot ask for a reply")
        _checked_timeout(timeout)
        with _accounting(batch), self._session_for(batch) as session:
            calls = Calls(session, queue, timeout)
            send_to_queue(batch, session, persistent=False, finish=calls.ask_for_reply)
            batch.raise_if_failed()
            results = calls.results(Decoding(batch.options.serializer))
        for result in () if return_exceptions else results:
            if isinstance(result, Error):
                raise result
        return results

    def cancel(self, queue: str, job_id: str | int) -> bool:
        """Deletes a job that is ready or delayed in a tube. False if it has started or is gone."""
        if not self._destinations.is_tube(queue):
            raise ValueError(f"{queue} is on RabbitMQ, which cannot take a message back")
        number = kinds.checked_integer(str(job_id), 1, 10**18)
        with self._tubes.borrow() as tubes, tubes.talking() as client:
            try:
                job = client.stats_job(number)
                is_waiting = job["state"] in ("ready", "delayed")
                if not is_waiting or str(job["tube"]) not in self._destinations.copies(queue):
                    return False
                client.delete(number)
            except greenstalk.NotFoundError:
                return False
        return True

    def _use(self, destinations: Destinations) -> None:
        spreads = {}
        for queue in destinations.known.values():
            routes = [(queue.exchange, key) for key in routing_keys(queue) if queue.exchange]
            for exchange, key in [("", queue.name), *routes] if queue.duplicate > 1 else ():
                spreads[exchange, key] = Spread(
                    copies(key, queue.duplicate), at_random=queue.spread == "random"
                )
        self._destinations, self._spreads = destinations, spreads

    @cached_property
    def _delay_policies(self) -> "DelayPolicies":
        from amqpmgr.brokers.rabbitmq.delay_policies import DelayPolicies

        return DelayPolicies()

    def _is_for_tube(self, queue: str, options: Mapping[str, Any]) -> bool:
        is_routing_key = options.get("exchange") and not self._destinations.has_only_tubes
        return self._destinations.is_tube(queue) and not is_routing_key

    def _batch(self, queue: str, bodies: Iterable[Any], given: Mapping[str, Any]) -> PublishBatch:
        if isinstance(bodies, str | bytes | Mapping):
            raise TypeError("expected several bodies; for one, use publish or call")
        is_tube = self._is_for_tube(queue, given)
        options = checked_options(kinds.checked_tube(queue) if is_tube else queue, given, is_tube)
        options.serializer = options.serializer or self._serializer
        spread = self._spreads.get((options.exchange, queue))
        return PublishBatch(queue, bodies, options, spread, self._hooks)

    def _send(self, batch: PublishBatch) -> PublishBatch:
        with _accounting(batch):
            if self._is_for_tube(batch.queue, vars(batch.options)):
                with self._tubes.borrow() as tubes:
                    send_to_tube(batch, tubes)
            else:
                if batch.options.delay and self._destinations.amqp.management_url:
                    self._delay_policies.refuse_unsafe(self._destinations, batch)
                with self._session_for(batch) as session:
                    send_to_queue(batch, session, self._persistent)
        return batch

    @contextmanager
    def _session_for(self, batch: PublishBatch) -> Iterator[PublishSession]:
        """One on which the queues that the batch can reach have been declared."""
        destinations = self._destinations
        if exchange := batch.options.exchange:
            reached = [q for q in destinations.defined.values() if q.exchange == exchange]
        else:
            reached = list(filter(None, [destinations.definition(batch.queue)]))
        with self._sessions.borrow() as session:
            if new := [queue for queue in reached if queue.name not in session.declared]:
                is_task = "task" in (batch.options.headers or ())
                mismatches, failures = Topology(session.queues, destinations, is_task).declare(new)
                for text in (*failures, *mismatches):
                    log.warning("%s", text)
                session.declared.update(queue.name for queue in new if not failures)
            yield session


def _checked_timeout(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout <= kinds.MAX_DELAY // 2:
        raise ValueError(f"timeout must be seconds above 0, 30 days at most, not {timeout!r}")
    return timeout


@contextmanager
def _accounting(batch: PublishBatch) -> Iterator[None]:
    """However the batch ends, the caller learns what became of its messages."""
    try:
        yield
    except PublishError:
        raise
    except ServerError as error:
        batch.raise_if_failed(error)
    except Exception as error:
        batch.raise_if_failed()
        if batch.confirmed:
            error.add_note(f"the {batch.confirmed} messages before this were published")
        raise
    batch.raise_if_failed()
