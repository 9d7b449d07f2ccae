"""Refuses a delay that the broker's policies would cut short, or lose the message in."""

import logging
import math
import time

from amqpmgr.brokers.rabbitmq import ladder
from amqpmgr.brokers.rabbitmq.management import Management
from amqpmgr.brokers.rabbitmq.policies import Policies
from amqpmgr.config.destinations import Destinations, JobSupport
from amqpmgr.message.batch import PublishBatch
from amqpmgr.util.errors import Error, ServerError

_TIMEOUT = 2.0
_FRESH_FOR, _RETRY_AFTER = 5.0, 60.0
_ADVICE = "amqpmgr check prints the command that exempts the delay ladder"

log = logging.getLogger("amqpmgr")


class DelayPolicies:
    """Reads the policies from the management API. While that is away, every delay is allowed."""

    def __init__(self) -> None:
        self._policies = Policies([])
        self._stale_at = -math.inf

    def refuse_unsafe(self, destinations: Destinations, batch: PublishBatch) -> None:
        delay, policies = batch.options.delay, self._current(destinations)
        step = ladder.first_step(delay, batch.options.priority)
        if (found := policies.lowest("expires", step.name, "quorum")) and found[0] <= delay * 1000:
            raise ServerError(
                f"{found[1]} deletes an idle queue after {found[0] / 1000:g} s, so a delay of "
                f"{delay:g} s could lose the message; {_ADVICE}"
            )
        # A worker delays a message again if it comes early, but a command cannot tell.
        found = policies.lowest("message-ttl", step.name, "quorum")
        is_for_command = destinations.job_support(batch.queue) == JobSupport.COMMAND
        if found and found[0] < step.seconds * 1000 and is_for_command:
            raise ServerError(
                f"{found[1]} lets a message wait only {found[0] / 1000:g} s, so one with a delay "
                f"of {delay:g} s would come early; {_ADVICE}"
            )

    def _current(self, destinations: Destinations) -> Policies:
        if (now := time.monotonic()) > self._stale_at:
            self._stale_at = now + _RETRY_AFTER
            try:
                self._policies = Policies.fetch(Management(destinations.amqp, _TIMEOUT))
                self._stale_at = now + _FRESH_FOR
            except Error as error:
                log.warning("delays are not checked against the broker's policies: %s", error)
        return self._policies
