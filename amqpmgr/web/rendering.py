"""The templates, in which everything is escaped, and how they show figures."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from amqpmgr.control.status_text import clears_in, moment, scaling_text, span

UNKNOWN = "\u2013"


def number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def size(value: int | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value / 2**30:.1f} GB" if value >= 2**30 else f"{value / 2**20:.0f} MB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    return f"{number(seconds * 1000)} ms" if seconds < 1 else f"{number(seconds)} s"


templates = Environment(
    loader=PackageLoader("amqpmgr.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters.update(number=number, size=size, span=span, moment=moment)
templates.filters.update(clears_in=clears_in, scaling_text=scaling_text, duration=duration)
