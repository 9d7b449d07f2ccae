"""Rewrites the tables of keys in docs/config.md from the declarations in amqpmgr.config."""

import signal
from pathlib import Path

from amqpmgr.config import kinds
from amqpmgr.config.keys import Key, declared
from amqpmgr.config.loader import SECTIONS
from amqpmgr.config.program import Program

PAGE = Path(__file__).parent.parent / "docs" / "config.md"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"


def default_of(key: Key) -> str:
    value = key.default
    if value in (None, "", ()) or (key.attribute.startswith("max_") and not value):
        return ""
    if isinstance(value, bool):
        value = "yes" if value else "no"
    elif isinstance(value, signal.Signals):
        value = value.name.removeprefix("SIG")
    elif isinstance(value, frozenset):
        return "all but DEBUG"
    elif isinstance(value, tuple):
        value = ",".join(map(str, value))
    elif key.kind is kinds.duration:
        value = f"{value:g}s"
    elif key.kind is kinds.size:
        value = f"{value >> 20}MB"
    return f"`{value}`"


def table(heading: str, settings: type) -> str:
    rows = "".join(
        f"| `{'` or `'.join(key.spellings)}` | {default_of(key)} | {key.help} |\n"
        for key in declared(settings)
    )
    return f"\n### {heading}\n\n| Key | Default | Meaning |\n|---|---|---|\n{rows}"


def page() -> str:
    tables = [table("`[consumer]`, `[consumer:NAME]` and `[defaults]`", Program)]
    tables += [table(f"`[{name}]`", settings) for name, settings in SECTIONS.items()]
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page())
