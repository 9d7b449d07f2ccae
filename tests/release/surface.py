"""Describes the commands, config keys and Python names of the code that is installed.

Each entry says what it `offers`, which may only grow, and what it `requires` of its caller, which
may only shrink.
"""

import inspect
import json
import signal

import click

import amqpmgr
from tests.release import internals

# Only amqpmgr creates these, so their constructors are not public.
_CREATED_BY_AMQPMGR = ("JobHandle", "RunningTask", "Task")
# Queue inherits these from the config reader, and they were never documented.
_NOT_PUBLIC = {"places", "cite", "using", "differences"}


def describe():
    return {**dict(_commands(internals.command_line, "amqpmgr")), **_sections(), **dict(_python())}


def breaks(released, today):
    """Lists each difference that could break a user of the release."""
    found = [f"{name} is gone" for name in released if name not in today]
    for name in (name for name in released if name in today):
        old, new = released[name], today[name]
        found += [f"{name} no longer offers {x}" for x in old["offers"] if x not in new["offers"]]
        found += [f"{name} now requires {x}" for x in new["requires"] if x not in old["requires"]]
    return found


def _entry(offers=(), requires=()):
    return {"offers": list(offers), "requires": list(requires)}


def _commands(command, name):
    offers, requires = [], []
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    for parameter in command.params:
        if parameter in arguments:
            spellings = [f"argument {arguments.index(parameter) + 1}"]
        else:
            value = "" if parameter.is_flag else " VALUE"
            spellings = [flag + value for flag in (*parameter.opts, *parameter.secondary_opts)]
        offers += spellings
        if parameter.multiple or parameter.nargs == -1:
            offers.append(f"{spellings[-1]}, repeated")
        offers += (f"{spellings[-1]} = {c}" for c in getattr(parameter.type, "choices", ()))
        if parameter.required:
            requires.append(spellings[-1])
    yield name, _entry(offers, requires)

    if isinstance(command, click.Group):
        context = click.Context(command)
        unlisted = ["update"] if command is internals.command_line else []
        for word in (*command.list_commands(context), *unlisted):
            if found := command.get_command(context, word):
                yield from _commands(found, f"{name} {word}")


def _sections():
    sections = {}
    for section, spelling, default in internals.config_keys():
        entry = sections.setdefault(f"[{section}]", _entry())
        # An alert tells of every kind of trouble by default, so that list grows with the kinds.
        values = sorted(default) if (section, spelling) == ("alert", "when") else [default]
        entry["offers"] += (f"{spelling} = {_default_text(value)}" for value in values)
    return sections


def _default_text(value):
    """The same for values that mean the same, such as 1 and 1.0, or None and an empty list."""
    if isinstance(value, signal.Signals):
        return value.name
    if isinstance(value, frozenset | tuple | list):
        return ",".join(map(str, sorted(value)))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value)


def _python():
    for name in amqpmgr.__all__:
        found = getattr(amqpmgr, name)
        if inspect.isclass(found):
            yield from _class(found, name)


def _class(found, name):
    ours = [base for base in found.__mro__ if base.__module__.startswith("amqpmgr")]
    members = {key for base in ours for key in (*vars(base), *inspect.get_annotations(base))}
    members = sorted(key for key in members - _NOT_PUBLIC if not key.startswith("_"))
    protocols = ["with"] if hasattr(found, "__enter__") else []
    public = [getattr(amqpmgr, other) for other in amqpmgr.__all__]
    bases = [b for b in found.__mro__[1:-1] if b in public or b.__module__ == "builtins"]
    yield name, _entry([*members, *protocols, *(f"is a {base.__name__}" for base in bases)])

    if inspect.isfunction(found.__init__) and name not in _CREATED_BY_AMQPMGR:
        yield f"{name}()", _signature(found.__init__)
    for key in members:
        member = getattr(found, key, None)
        if inspect.isfunction(method := getattr(member, "__func__", member)):
            options = internals.KEYWORD_OPTIONS.get(f"{name}.{key}", ())
            yield f"{name}.{key}()", _signature(method, options)


def _signature(method, options=()):
    offers, requires = [], []
    _self, *parameters = inspect.signature(method).parameters.values()
    for position, parameter in enumerate(parameters, 1):
        name, kind = parameter.name, parameter.kind
        if name in _NOT_PUBLIC:
            continue
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            offers.append("*" if kind == parameter.VAR_POSITIONAL else "**")
            continue
        if kind != parameter.KEYWORD_ONLY:
            offers.append(f"{name} at {position}")
        if kind != parameter.POSITIONAL_ONLY:
            offers.append(f"{name} by name")
        if parameter.default is parameter.empty:
            requires.append(name)
        else:
            offers.append(f"{name}={parameter.default!r}")
    offers += (f"{name} by name" for name in options)
    if inspect.iscoroutinefunction(method):
        requires.append("await")
    return _entry(offers, requires)
