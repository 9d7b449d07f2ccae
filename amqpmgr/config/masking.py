"""Finds what looks like a secret in a command, an environment or a log, by the name before it.

A command that is shown is masked generously. A value is masked wherever it appears only if it is
surely a secret, or `--routing-key orders` would take that word out of every log.
"""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator

from amqpmgr.config.value import split_words

MASK = "***"

_SHORTEST_SECRET = 6
_SURE_NAME = re.compile(
    r"(?:(?<![a-z])pass|pass(?:word|wd|phrase)|pwd|secret|token|authorization"
    r"|(?:api|access|secret|private)[-_]?key)$",
    re.I,
)
_LIKELY_NAME = re.compile(r"(?:pass|pw|key|auth|credentials?|cookie|signature|sig|^-p)$", re.I)
_OPTION = re.compile(r"-[A-Za-z]|--[a-z][a-z-]+(?:=.*)?")
_LOGIN_OPTION = re.compile(r"-[uU]|--?(?:[\w-]*-)?(?:user|username|login)")
_VARIABLE = re.compile(r"\$\{\w+\}|\$[A-Z_][A-Z0-9_]*|%\(ENV_\w+\)s")
_FALLBACK = re.compile(r"(\$\{(\w+):-)([^}]+)")
_ASSIGNMENT = re.compile(r"(-{0,2}[\w.-]+)(=|:\s+)(.+)", re.S)
# As in a query, a connection string or JSON.
_INNER_ASSIGNMENT = re.compile(
    r"""(?<![\w.{-])([\w.-]+)(["']?\s*=\s*|["']\s*:\s*)(?=("[^"]*"|'[^']*'|[^\s&;]+))"""
)
_LOGIN_IN_ADDRESS = re.compile(r"(://|^)((?:\$\{[^}]*\}|[^/:@\s{])*):(?!//)(.+)(?=@)", re.S)
# In free text, `host:8080/@name` is more likely than a password such as `8080/`.
_URL_PASSWORD = re.compile(r"""(://[^/:@\s[]*:)(?:(?!\d+/)[^\s"']{1,256}|[^/\s]+)@""")
_ASSIGNED_PASSWORD = re.compile(r"""((?:password|passwd|secret)=)[^\s&;"']+""", re.I)

Hide = Callable[[str, bool], str]  # given a value and whether it is surely secret


def masked_command(words: Iterable[str]) -> str:
    """Joins the words, with each secret masked unless it is only the name of a variable."""
    return _joined(_hidden(words, lambda value, _: value if _VARIABLE.fullmatch(value) else MASK))


def masked_text(text: str) -> str:
    return _ASSIGNED_PASSWORD.sub(_masked_assignment, _URL_PASSWORD.sub(_masked_login, text))


def secrets_in_command(words: Iterable[str]) -> list[str]:
    found = []

    def note(value: str, is_sure: bool) -> str:
        if is_sure and _is_distinctive(value):
            found.append(value)
        return value

    words = list(words)
    _hidden(words, note)
    # As mysql takes it. A word in small letters is more likely an option, such as `-parallel`.
    found += (word for word in words if re.fullmatch(r"-p(?![a-z=-]*$)\S{6,}", word))
    return found


def secrets_in_environment(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    return (value for name, value in pairs if _SURE_NAME.search(name) and _is_distinctive(value))


def words_of(text: str) -> list[str]:
    try:
        return split_words(text)
    except ValueError:
        return text.split()


def _is_distinctive(value: str) -> bool:
    """A path, as in PWD, only says where something is; and messages need the word `password`."""
    is_ordinary = value.startswith("/") or (value.islower() and _SURE_NAME.fullmatch(value))
    return len(value) >= _SHORTEST_SECRET and not is_ordinary


def _masked_login(match: re.Match[str]) -> str:
    return match[0] if _VARIABLE.fullmatch(match[0][len(match[1]) : -1]) else f"{match[1]}{MASK}@"


def _masked_assignment(match: re.Match[str]) -> str:
    return match[0] if _VARIABLE.fullmatch(match[0][len(match[1]) :]) else match[1] + MASK


def _joined(words: Iterable[str]) -> str:
    return " ".join(shlex.quote(word) if re.search(r"\s|^$", word) else word for word in words)


def _hidden(words: Iterable[str], hide: Hide) -> list[str]:
    result, before, is_redis = [], "", False
    for word in words:
        option = "--password" if is_redis and before == "-a" else before
        is_value = option.startswith("-") and "=" not in option and not _OPTION.fullmatch(word)
        as_value = _hidden_value(option, word, hide) if is_value else None
        result.append(as_value or _hidden_word(word, hide))
        before, is_redis = word, is_redis or word.endswith("redis-cli")
    return result


def _hidden_value(name: str, value: str, hide: Hide) -> str | None:
    """None if the name is not that of a secret."""
    if _SURE_NAME.search(name) or _LIKELY_NAME.search(name):
        return hide(value, bool(_SURE_NAME.search(name)))
    user, colon, password = value.partition(":")
    if _LOGIN_OPTION.fullmatch(name) and password and not password.startswith(("//", "-")):
        return user + colon + hide(password, password != user)
    return None


def _hidden_word(word: str, hide: Hide) -> str:
    attached = re.fullmatch(r"(-[pu])(.+)", word, re.S)
    if attached and (value := _hidden_value(attached[1], attached[2], hide)):
        return attached[1] + value
    if assignment := _ASSIGNMENT.fullmatch(word):
        name, sign, given = assignment.groups()
        if value := _hidden_value(name, given, hide):
            return name + sign + value
    if len(words := words_of(word)) > 1:  # such as the script of `sh -c`
        hidden = _hidden(words, hide)
        word = word if hidden == words else _joined(hidden)
    return _hidden_within(word, hide)


def _hidden_within(word: str, hide: Hide) -> str:
    def hidden_login(match: re.Match[str]) -> str:
        start, user, password = match.groups()
        return f"{start}{user}:{hide(password, bool(start) and password != user)}"

    word = _LOGIN_IN_ADDRESS.sub(hidden_login, word)
    word = _FALLBACK.sub(lambda m: m[1] + (_hidden_value(m[2], m[3], hide) or m[3]), word)
    for match in reversed(list(_INNER_ASSIGNMENT.finditer(word))):
        given = match[3].strip("\"'")
        if given and (value := _hidden_value(match[1], given, hide)):
            word = word[: match.end()] + word[match.end() :].replace(given, value, 1)
    return word
