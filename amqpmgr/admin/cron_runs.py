"""Publishes one run of a cron, unless the last one is still there."""

import weakref

from amqpmgr.brokers.pool import ConnectionPool
from amqpmgr.brokers.rabbitmq.connection import TIMEOUT
from amqpmgr.brokers.rabbitmq.session import PublishSession
from amqpmgr.client.client import Client, client_for
from amqpmgr.config.cron import Cron
from amqpmgr.message import headers
from amqpmgr.message.serializers import content_type_of_text
from amqpmgr.util.errors import ServerError

# A run that is given up on is published again, though it may still arrive. So it is waited for.
_CONFIRM_TIMEOUT = 300.0


class CronRuns:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._destinations = client._destinations
        self._amqp_client = client_for(self._destinations, timeout=_CONFIRM_TIMEOUT)
        amqp = self._destinations.amqp
        self._probes = ConnectionPool(
            lambda: PublishSession(amqp, "amqpmgr alarm check", TIMEOUT), patience=0
        )
        # Not when a reload replaces this object, but once the last run on it has its confirm.
        for connections in (self._amqp_client, self._probes):
            weakref.finalize(self, connections.close).atexit = False

    def fire(self, cron: Cron, node: str, job_id: str) -> tuple[str | None, bool]:
        """The job, if it is one, and whether that is this run. One id never runs twice."""
        client, queue = self._client, cron.queue_on(node)
        destinations, body = self._destinations, (cron.body or "").encode()
        if not destinations.is_tube(queue):
            with self._probes.borrow() as session:
                obstacle = session.obstacle()
            if obstacle:
                raise ServerError(f"{obstacle}, so nothing was published")
            client = self._amqp_client
        options: dict[str, object] = {"priority": cron.priority}
        will_end = destinations.service(queue) and destinations.can_end_jobs(queue)
        if not will_end and not cron.overlap and self._has_messages(queue):
            return None, False
        unique = f"cron {cron.series_on(node)}" if will_end and not cron.overlap else job_id
        if cron.task:
            call = cron.args or (), cron.kwargs or {}
            found = client._submit_task(cron.task, call, queue, options, unique, job_id).id
            return found, found == job_id
        if not destinations.is_tube(queue):
            options["content_type"] = content_type_of_text(body)
        if will_end:
            found = client._submit(queue, body, options, unique, job_id).id
            return found, found == job_id
        if not destinations.is_tube(queue):  # so that a consumer can tell a repeated tick
            options |= {"message_id": job_id, "headers": {headers.JOB: job_id}}
        client._send(client._batch(queue, [body], options))
        return None, True

    def _has_messages(self, queue: str) -> bool:
        """All that can be known of a command, which ends no job."""
        client = self._client
        names = client._destinations.copies(queue)
        if client._destinations.is_tube(queue):
            with client._tubes.borrow() as tubes:
                return any(depth.ready + depth.reserved for depth in map(tubes.depth, names))
        with client._sessions.borrow() as session:
            return any(depth and depth.ready for depth in map(session.queues.depth, names))
