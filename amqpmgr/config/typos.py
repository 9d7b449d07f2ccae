"""Finds text in a program that is valid, but is seldom what its writer meant."""

import re
from collections.abc import Iterator

from amqpmgr.config.program import Program

_CURLY_QUOTES = ("\u2018", "\u201c")
_LONG_DASHES = ("\u2013", "\u2014", "\u2212")
_REDIRECTION = re.compile(r"[12&]?>>?(?:[./~]|&[12])\S*")


def likely_typos(program: Program) -> Iterator[tuple[str, str]]:
    """Each attribute, with a warning about it."""
    attribute = "exec" if program.exec else "command"
    for word in program.exec or program.command:
        if warning := _about_argument(word):
            yield attribute, warning
    for queue in program.queues:
        if queue.startswith(('"', "'", "[")):
            yield "queues", f"the queue's name is {queue}, with the {queue[0]}; write a list as a,b"
    for name, value in program.environment:
        if re.search(r"[\uff0c\u3001]\s*\w+=", value):
            yield "environment", f"a full-width comma does not end the value of {name}; type ,"
        elif value.startswith(_CURLY_QUOTES):
            yield "environment", f'the curly quotes are part of {name}; type plain ones (")'


def _about_argument(word: str) -> str | None:
    """No warning repeats the word, which may be a password."""
    if word.startswith(_CURLY_QUOTES) or word.partition("=")[2].startswith(_CURLY_QUOTES):
        return 'curly quotes are passed to the command, and join no words; type plain ones (")'
    if word.startswith(_LONG_DASHES):
        return "an argument starts with a long dash; for an option, type - or --"
    if word == "\n" or word.startswith("\n-"):
        return "a \\ at the end of a line puts a line break into an argument; just indent the next"
    if word == "//":
        return "// starts no comment, so the rest is passed to the command; type ;"
    if word != "2>&1" and _REDIRECTION.fullmatch(word):
        return "no shell runs the command, so > is passed to it; set stdout_logfile instead"
    return None
