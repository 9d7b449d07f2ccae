"""The keys of an [alert:NAME] section."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from urllib.parse import urlsplit

from amqpmgr.config import kinds
from amqpmgr.config.findings import Findings
from amqpmgr.config.ini import Section
from amqpmgr.config.keys import Settings, key, read_named
from amqpmgr.config.value import Value
from amqpmgr.util.errors import suggest

KINDS = (
    "crash_loop",
    "stall",
    "no_consumer",
    "not_moving",
    "long_wait",
    "dead_letters",
    "broker_away",
    "broker_alarm",
    "node_lost",
    "delay_stuck",
)


def _webhook(value: Value) -> str:
    """Reads a webhook's URL. Errors never quote it, since it acts as a password."""
    url = value.text
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable or not url.isascii() or not url.isprintable() or " " in url:
        raise ValueError("expected an address such as https://hooks.example.com/abc, in ASCII")
    if "@" in parts.netloc:
        raise ValueError("a user in the address is not supported; use a command such as curl")
    kinds.split_host(parts.netloc, 1)
    return url


def _command(value: Value) -> tuple[str, ...]:
    return tuple(word.format() for word in kinds.command(value, ()))


@dataclass(frozen=True, kw_only=True)
class Alert(Settings):
    name: str = ""
    webhook: str | None = key(
        _webhook, None, "An address that gets a POST of JSON.", "webhook", "url", secret=True
    )
    command: tuple[str, ...] = key(_command, (), "Or a command that gets the JSON on stdin.")
    when: tuple[str, ...] = key(
        kinds.several_of(*KINDS), KINDS, "The [kinds of problem](alerts.md#kinds) to report."
    )
    programs: tuple[str, ...] = key(kinds.words, (), "Only these programs, and their queues.")
    max_wait: float = key(kinds.duration, 300.0, "The wait above which `long_wait` begins.")
    after: float = key(
        kinds.duration, 10.0, "How long a problem must last to be reported, and be gone to end."
    )


def read_alerts(
    sections: Iterable[Section], programs: Collection[str], folder: str, findings: Findings
) -> dict[str, Alert]:
    alerts = read_named(Alert, sections, folder, findings)
    for alert in alerts.values():
        places = alert.places
        if bool(alert.webhook) == bool(alert.command):
            text = f"[alert:{alert.name}] needs a webhook or a command, and not both"
            findings.mistake(places["name"], text)
        for name in alert.programs:
            if name not in programs:
                hint = suggest(name, programs)
                findings.mistake(places["programs"], f"there is no program {name}{hint}")
    return alerts
