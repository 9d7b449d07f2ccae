"""The commands on waiting messages and dead letters, for a queue with all of its copies."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack

from amqpmgr.admin.shown import shown
from amqpmgr.brokers.base import Inspector, MessageFilter, OnJob, QueueBrowser
from amqpmgr.brokers.beanstalk.browser import TubeInspector
from amqpmgr.brokers.rabbitmq.browser import QueueInspector
from amqpmgr.config.destinations import Destinations
from amqpmgr.config.queue import alternate, dead_queue, has_alternate
from amqpmgr.control.protocol import Json
from amqpmgr.util.errors import Error, ServerError, UsageError, suggest

_RATES = ("rate_in", "rate_out", "time_to_clear")  # a daemon measures them
_UNKNOWN: Json = dict.fromkeys(("ready", "consumers", "unacked", "dead", *_RATES))


class Messages(ExitStack):
    """Connects to a server when a command first needs that one."""

    def __init__(self, destinations: Destinations) -> None:
        super().__init__()
        self._destinations = destinations
        self._rabbitmq = self.enter_context(QueueInspector(destinations))
        self._beanstalk = self.enter_context(TubeInspector(destinations.beanstalk))

    def depths(self) -> Json:
        """Gives the figures of every known queue. One server that is away hides only its own."""
        names = list(self._all_names())
        names += (
            alternate(q.name) for q in self._destinations.defined.values() if has_alternate(q)
        )
        errors: dict[Inspector, str] = {}
        rows = [{"name": name, **_UNKNOWN} for name in names]
        for row in rows:
            if (inspector := self._inspector(row["name"])) not in errors:
                try:
                    row |= inspector.figures(row["name"])
                except ServerError as error:
                    errors[inspector] = str(error)
        if errors and errors.keys() == set(map(self._inspector, names)):
            raise ServerError("\n".join(errors.values()))
        return {"queues": rows, "notes": list(errors.values())}

    def dead_counts(self) -> Json:
        counts = ((name, self._browser(name, True).count()) for name in self._all_names())
        return {"queues": [{"name": name, "dead": count or 0} for name, count in counts]}

    def look(self, queue: str, is_dead: bool, wanted: MessageFilter) -> Json:
        browsers = self._browsers(queue, is_dead).values()
        total = sum(browser.count() or 0 for browser in browsers)
        found = [shown(one, wanted.is_by_id) for b in browsers for one in b.look(wanted)]
        return {"queue": queue, "total": total, "messages": found, "missing": wanted.missing}

    def retry(self, queue: str, wanted: MessageFilter) -> Json:
        browsers = self._browsers(queue, True).items()
        count = sum(browser.move(wanted, name) for name, browser in browsers if browser.count())
        return _outcome(f"retried {count} of the dead letters of {queue}", count, wanted)

    def move(self, queue: str, to: str, wanted: MessageFilter, on_job: OnJob | None) -> Json:
        self._check_name(to)
        browsers, targets = self._browsers(queue, False), self._destinations.copies(to)
        if self._inspector(queue) is not self._inspector(to):
            raise UsageError(f"{queue} and {to} must both be queues, or both be tubes")
        if browsers.keys() & targets:
            raise UsageError(f"{queue} and {to} are the same queue")
        if len(targets) not in (1, len(browsers)):
            raise UsageError(f"{to} has copies; name one of them, such as {targets[0]}")
        pairs = zip(browsers.values(), itertools.cycle(targets))
        count = sum(browser.move(wanted, target, on_job) for browser, target in pairs)
        return _outcome(f"moved {count} from {queue} to {to}", count, wanted)

    def purge(self, queue: str, is_dead: bool, wanted: MessageFilter, on_job: OnJob | None) -> Json:
        browsers = self._browsers(queue, is_dead).values()
        count = sum(browser.purge(wanted, on_job) for browser in browsers)
        where = f"the dead letters of {queue}" if is_dead else queue
        return _outcome(f"deleted {count} from {where}", count, wanted)

    def _all_names(self) -> Iterator[str]:
        for name in sorted(self._destinations.known):
            yield from self._destinations.copies(name)

    def _inspector(self, name: str) -> Inspector:
        return self._beanstalk if self._destinations.is_tube(name) else self._rabbitmq

    def _check_name(self, name: str) -> None:
        if not self._destinations.find(name):  # a copy's name may be longer than the limit
            self._inspector(name).check_name(name)

    def _browser(self, name: str, is_dead: bool) -> QueueBrowser:
        return self._inspector(name).browser(name, is_dead)

    def _browsers(self, queue: str, is_dead: bool) -> dict[str, QueueBrowser]:
        """Gives one for each copy of the queue. Raises if there is no such queue."""
        destinations = self._destinations
        if is_dead and not destinations.find(queue):
            queue = queue.removesuffix(dead_queue(""))
        self._check_name(queue)
        browsers = {name: self._browser(name, is_dead) for name in destinations.copies(queue)}
        # A queue that has never had a dead letter has no queue for them.
        live = [self._browser(name, False) for name in browsers if is_dead]
        if all(browser.count() is None for browser in (*browsers.values(), *live)):
            hint = suggest(queue, destinations.known.keys() - {queue})
            raise Error(f"there is no queue named {queue}{hint}")
        return browsers


def _outcome(done: str, count: int, wanted: MessageFilter) -> Json:
    if wanted.missing and not count:
        raise Error(f"no message has the id {', '.join(wanted.missing)[:200]}; list them again")
    return {"count": count, "missing": wanted.missing, "done": done}
