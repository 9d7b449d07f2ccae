"""The text of one setting, with its quotes and `${NAME}` resolved.

A setting that differs between processes becomes a *template* for `str.format`. Everything but
its placeholders is escaped, so text from the environment is never taken for one.
"""

import os
import re
import shlex
from collections.abc import Collection

from amqpmgr.config.ini import QUOTED, unquote

_SPECIAL = re.compile(
    r"""(?P<escape> \$\$\{ )
      | \$\{ (?P<variable> [A-Za-z_]\w* ) (?: :- (?P<fallback> [^}]* ) )? \}
      | (?P<broken> \$\{ )
      | \{ (?P<placeholder> \w+ ) \}
      | [{}]""",
    re.X,
)
_PAIR = re.compile(
    rf"""\s* ({QUOTED} | [^\s=,"']+) \s*=\s* ({QUOTED} | (?!["'])[^,\n]*?) \s* (?:,|\Z)""",
    re.X | re.S,
)


def literal(text: str) -> str:
    """Returns a template that gives exactly `text`."""
    return text.replace("{", "{{").replace("}", "}}")


class Value:
    def __init__(self, raw: str, folder: str) -> None:
        self.raw = raw
        self.folder = folder  # where relative paths start

    @property
    def text(self) -> str:
        return self.template().format()

    @property
    def is_empty(self) -> bool:
        return not self.raw.strip("\"'") or ("${" in self.raw and not self.template())

    def template(self, placeholders: Collection[str] = ()) -> str:
        return _expand(unquote(self.raw).replace("\n", " "), placeholders)

    def words(self, placeholders: Collection[str] = ()) -> list[str]:
        """Splits first and expands afterwards, so that no value becomes two arguments."""
        return [_expand(word, placeholders) for word in split_words(unquote(self.raw))]

    def pairs(self) -> list[tuple[str, str]]:
        """Returns the names and value templates of `A=1,B="x, y"`."""
        return [(name, _expand(unquote(text), ())) for name, text in split_pairs(unquote(self.raw))]


def split_words(text: str) -> list[str]:
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.whitespace += "\u00a0\u3000"  # pasted from a page, or typed on a Chinese keyboard
    try:
        return list(words)
    except ValueError:
        raise ValueError("a quote is not closed, or the line ends in a backslash") from None


def split_pairs(text: str, syntax: re.Pattern[str] = _PAIR) -> list[tuple[str, str]]:
    """Splits `A=1,B="x, y"` at its commas. The values keep their quotes."""
    pairs, position = [], 0
    while position < len(text.rstrip()):
        pair = syntax.match(text, position)
        if not pair:
            raise ValueError('expected NAME=value,NAME="value"; quote a value that has a comma')
        name, value = pair[1].strip("\"'"), pair[2]
        if not value.startswith(('"', "'")) and re.search(r"\s\w+=", value):
            raise ValueError(f"put a comma after the value of {name}, or quote that value")
        pairs.append((name, value))
        position = pair.end()
    return pairs


def _expand(text: str, placeholders: Collection[str]) -> str:
    def replace(match: re.Match[str]) -> str:
        if match["escape"]:
            return "${{"
        if match["broken"]:
            raise ValueError("expected ${NAME} or ${NAME:-default}; write $${ for the text itself")
        if name := match["variable"]:
            if match["fallback"] is not None:
                return literal(os.environ.get(name) or match["fallback"])
            if name not in os.environ:
                raise ValueError(
                    f"the environment variable {name} is not set; "
                    f"set it, or write ${{{name}:-default}}, or $${{{name}}} for the text itself"
                )
            return literal(os.environ[name])
        return match[0] if match["placeholder"] in placeholders else literal(match[0])

    return _SPECIAL.sub(replace, text)
