"""Rewrites the tables of keys in docs/config.md from the declarations in amqpmgr.config."""

from pathlib import Path

from amqpmgr.config.alert import Alert
from amqpmgr.config.cron import Cron
from amqpmgr.config.keys import Key, declared
from amqpmgr.config.loader import SECTIONS
from amqpmgr.config.program import Program
from amqpmgr.config.queue import Queue
from amqpmgr.config.shown import shown

PAGE = Path(__file__).parent.parent / "docs" / "config.md"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"


def default_of(key: Key) -> str:
    text = shown(key, key.default)
    return text and f"`{text}`"


def table(heading: str, settings: type) -> str:
    rows = "".join(
        f"| `{'` or `'.join(key.spellings)}` | {default_of(key)} | {key.help} |\n"
        for key in declared(settings)
    )
    return f"\n### {heading}\n\n| Key | Default | Meaning |\n|---|---|---|\n{rows}"


def page() -> str:
    tables = [table("`[consumer]`, `[consumer:NAME]` and `[defaults]`", Program)]
    tables += [table("`[queue:NAME]`", Queue), table("`[alert:NAME]`", Alert)]
    tables += [table("`[cron:NAME]`", Cron)]
    tables += [table(f"`[{name}]`", settings) for name, settings in SECTIONS.items()]
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page())
