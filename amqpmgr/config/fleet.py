"""The [fleet] section."""

from dataclasses import dataclass

from amqpmgr.config import kinds
from amqpmgr.config.findings import Findings, Place
from amqpmgr.config.keys import Settings, key

_SAFE_LENGTH = 16


@dataclass(frozen=True, kw_only=True)
class Fleet(Settings):
    name: str = key(kinds.name, "", "Nodes with one name, on one vhost, are a [fleet](fleet.md).")
    secret: str = key(kinds.text, "", "Signs all that they say to each other.", secret=True)


def check_fleet(fleet: Fleet, section: Place, findings: Findings) -> None:
    if not fleet.name or not fleet.secret:
        findings.mistake(section, "[fleet] needs a name and a secret")
    elif len(fleet.secret) < _SAFE_LENGTH:
        findings.warn(
            fleet.places["secret"],
            "a user of the broker could guess so short a secret; try: openssl rand -hex 32",
        )
