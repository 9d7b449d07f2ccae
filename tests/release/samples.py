"""Reads the samples, and compares today's data with them."""

import json

from tests.support.instance import SAMPLES

FOLDER = SAMPLES / "release-0.1.0"

# What the samples have in place of the values of the machine that recorded them.
HOME = "/srv/shop"
BOOT_ID = "00000000-0000-0000-0000-000000000000"

_DELIVERY_COUNT = "x-delivery-count"  # the broker's own header, which grows with each look


def sample_text(name, home=HOME):
    return (FOLDER / name).read_text().replace(HOME, str(home))


def sample(name, home=HOME):
    return json.loads(sample_text(name, home))


def changes(released, today, same_values=True, path=""):
    """Lists what `today` lacks or has changed. An object may gain fields; a list may not grow.

    With `same_values` false, it compares only names and types, and null matches every type.
    """
    if isinstance(released, dict) and isinstance(today, dict):
        released = {name: value for name, value in released.items() if name != _DELIVERY_COUNT}
        found = [f"{path}/{name} is gone" for name in released if name not in today]
        pairs = [(name, value, today[name]) for name, value in released.items() if name in today]
    elif isinstance(released, list) and isinstance(today, list):
        is_resized = same_values and len(released) != len(today)
        found = [f"{path} had {len(released)} items, and has {len(today)}"] if is_resized else []
        pairs = zip(range(len(released)), released, today, strict=False)
    else:
        is_alike = _type(released) is _type(today)
        is_kept = (
            is_alike and released == today if same_values else is_alike or None in (released, today)
        )
        return [] if is_kept else [f"{path} was {released!r}, and is {today!r}"]
    for name, old, new in pairs:
        found += changes(old, new, same_values, f"{path}/{name}")
    return found


def shape_changes(released, today):
    return changes(released, today, same_values=False)


def _type(value):
    """JSON has one type for all numbers."""
    return float if type(value) is int else type(value)
