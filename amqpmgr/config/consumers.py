"""Reads a [consumer] section, and checks that its keys make sense together."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from string import Formatter

from amqpmgr.config import kinds
from amqpmgr.config.findings import Findings
from amqpmgr.config.ini import Section
from amqpmgr.config.keys import Reading
from amqpmgr.config.program import Program
from amqpmgr.config.value import literal
from amqpmgr.errors import suggest

_YII_COMMAND = ("{php}", "{script}", "{request}", "{queueName}", "{qos}")
_SHELL_OPERATORS = frozenset(("|", "||", "&&", "&", ">", ">>", "<", "2>", "2>&1", "&>"))


def read_consumer(
    section: Section, defaults: Reading, folder: str, node: str, findings: Findings
) -> Program | None:
    mistakes_before = len(findings)
    own = Reading(Program, findings).add_all(section.entries, str(section), folder)
    program = with_defaults(own, defaults, section, folder, node)
    if not program.name:
        stem = os.path.splitext(os.path.basename(section.place.file))[0]
        try:
            program = replace(program, name=kinds.checked_name(section.name or stem))
        except ValueError as error:
            findings.mistake(section.place, f"{error}, or set the key program")
    # A key that could not be read would only be reported again, as missing.
    if len(findings) > mistakes_before or section.is_damaged:
        return None
    check_program(program, findings)
    return program


def with_defaults(
    own: Reading, defaults: Reading, section: Section, folder: str, node: str
) -> Program:
    values = defaults.values | own.values
    if "command" in own.values or "function" in own.values:  # a program has one or the other
        values["command"] = own.values.get("command", ())
        values["function"] = own.values.get("function")
    if not values.get("function"):
        values["max_messages"] = own.values.get("max_messages", 0)
    values["environment"] = (
        *defaults.values.get("environment", ()),
        *own.values.get("environment", ()),
    )
    values["queues"] = tuple(queue.format(node=node) for queue in values.get("queues", ()))
    values["directory"] = values.get("directory") or literal(folder)
    is_yii = values.get("script") and values.get("request")
    if is_yii and not values.get("command") and not values.get("function"):
        values["command"] = _YII_COMMAND
    return Program(place=section.place, places=defaults.places | own.places, **values)


def check_program(program: Program, findings: Findings) -> None:
    for attribute, message in _conflicts(program):
        findings.mistake(program.places.get(attribute, program.place), message)
    if operators := _SHELL_OPERATORS.intersection(program.command):
        findings.warn(
            program.places["command"],
            f"no shell runs the command, so {min(operators)} is passed to it as an argument; "
            "use sh -c '...' if you need one",
        )
    for key in ("stdout_logfile", "stderr_logfile"):
        if getattr(program, key) == "syslog":
            findings.warn(program.places[key], f"syslog is not supported, so {key} is AUTO")
    left_alone = re.findall(r"(?<!\$)\{\{(\w+)\}\}", " ".join(program.command))
    for given in () if program.process_name else left_alone:
        if hint := suggest(given, kinds.COMMAND_PLACEHOLDERS, cutoff=0.7):
            findings.warn(program.places["command"], f"{{{given}}} stays as it is{hint}")


def _conflicts(program: Program) -> Iterator[tuple[str, str]]:
    if program.name == "all" or program.program_group == "all":
        yield "name", "the name all is taken: as a target it means every process"
    if program.command and program.function:
        yield "function", "a program has a command or a function, not both"
    if not program.command and not program.function:
        yield "command", f"{program.name} needs a command, a function, or a script and a request"
    if program.function and not program.queues:
        yield "function", "a function needs a queueName to take messages from"
    if program.max_messages and not program.function:
        yield "max_messages", "max_messages needs a function; a command can exit by itself"
    if program.duplicate > 1 and not program.queues:
        yield "duplicate", "duplicate needs a queueName to make copies of"
    used = {field for word in program.command for _, field, _, _ in Formatter().parse(word)}
    given = {"script": program.script, "request": program.request, "queueName": program.queues}
    for name, value in given.items():
        if name in used and not value:
            yield "command", f"the command uses {{{name}}}, but {name} is not set"
