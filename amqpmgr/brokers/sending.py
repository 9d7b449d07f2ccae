"""Sends a batch to RabbitMQ or to beanstalkd, and enters each outcome in it."""

import itertools
from collections.abc import Callable

import greenstalk
from pika import BasicProperties

from amqpmgr.brokers.beanstalk.connection import (
    DEFAULT_TTR,
    MAX_JOB_SIZE,
    BeanstalkConnection,
    tube_priority,
    whole_seconds,
)
from amqpmgr.brokers.rabbitmq.connection import RefusedError
from amqpmgr.brokers.rabbitmq.ladder import NoDestinationError
from amqpmgr.brokers.rabbitmq.publisher import Envelope
from amqpmgr.brokers.rabbitmq.session import PublishSession
from amqpmgr.message.batch import Outgoing, PublishBatch
from amqpmgr.util.errors import ServerError

_WRONG_EXCHANGE = (403, 404)
_TUBE_REFUSALS = {
    greenstalk.JobTooBigError: "the job is larger than its -z option allows",
    greenstalk.DrainingError: "it is draining",
    greenstalk.OutOfMemoryError: "it is out of memory",
}

Finish = Callable[[BasicProperties], None]


def send_to_queue(
    batch: PublishBatch, session: PublishSession, persistent: bool, finish: Finish | None = None
) -> None:
    """`finish` may add to the properties of each message."""
    try:
        try:
            _publish_each(batch, session, persistent, finish)
        except ServerError:
            raise
        except Exception:  # a bad body or iterable; what is in flight still gets its outcome
            session.publisher.flush()
            raise
        session.publisher.flush()
    except ServerError as error:
        _enter_outcomes(batch, session)
        in_flight = session.publisher.unconfirmed.values()
        # The broker drops all that follows the message which it closed the channel for.
        is_all_refused = isinstance(error, RefusedError) and (
            len(in_flight) == 1 or (error.code in _WRONG_EXCHANGE and not batch.confirmed)
        )
        for envelope in in_flight:
            batch.settle(envelope.token, "refused" if is_all_refused else "unknown", str(error))
        raise
    finally:
        _enter_outcomes(batch, session)


def _publish_each(
    batch: PublishBatch, session: PublishSession, persistent: bool, finish: Finish | None
) -> None:
    options, publisher = batch.options, session.publisher
    if options.delay:
        session.ladder.recheck()
    for outgoing in batch.messages(session.ids):
        properties = BasicProperties(
            content_type=outgoing.content_type,
            content_encoding=options.content_encoding,
            headers=outgoing.headers,
            delivery_mode=2 if persistent else 1,
            priority=options.priority,
            message_id=outgoing.id,
        )
        if finish:
            finish(properties)
        envelope = Envelope(options.exchange, outgoing.key, outgoing.body, properties, outgoing)
        if options.delay:
            try:
                envelope = session.ladder.delayed(envelope, options.delay)
            except NoDestinationError as error:
                batch.note_failed_send(outgoing, "unroutable", str(error))
                continue
        publisher.publish(envelope)
        batch.note_sent(outgoing)
        if batch.may_stall:  # nothing is sent while we wait for the next item
            session.connection.write_now()
            publisher.push()
        if not publisher.confirms:
            batch.unconfirmed += 1
        elif publisher.outcomes:
            _enter_outcomes(batch, session)


def _enter_outcomes(batch: PublishBatch, session: PublishSession) -> None:
    outcomes, session.publisher.outcomes = session.publisher.outcomes, []
    for envelope, outcome in outcomes:
        reason = "" if outcome == "confirmed" else session.publisher.explain(envelope, outcome)
        batch.settle(envelope.token, outcome, reason)
        if outcome == "unroutable":  # something may have been deleted
            session.forget_declarations()


def send_to_tube(batch: PublishBatch, tubes: BeanstalkConnection) -> None:
    for outgoing in batch.messages(itertools.repeat(None)):
        try:
            reason = _put(batch, outgoing, tubes)
        except ServerError as error:
            batch.note_failed_send(outgoing, "unknown", str(error))
            raise
        if reason:
            batch.note_failed_send(outgoing, "refused", reason)
        else:
            batch.note_sent(outgoing)
            batch.settle(outgoing, "confirmed")


def _put(batch: PublishBatch, outgoing: Outgoing, tubes: BeanstalkConnection) -> str | None:
    """Returns why it was refused, if it was."""
    if len(outgoing.body) > MAX_JOB_SIZE:
        return f"a job may have {MAX_JOB_SIZE} bytes at most"
    options = batch.options
    priority, delay = tube_priority(options.priority), whole_seconds(options.delay)
    ttr = whole_seconds(options.ttr or DEFAULT_TTR)
    with tubes.talking(outgoing.key) as client:
        try:
            outgoing.id = str(client.put(outgoing.body, priority, delay, ttr))
        except tuple(_TUBE_REFUSALS) as refusal:
            return f"{tubes.server} refused a job: {_TUBE_REFUSALS[type(refusal)]}"
    return None
