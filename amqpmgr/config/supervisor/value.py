"""A value in Supervisor's syntax: `%(name)s` is expanded first, and the result is split."""

import re
from collections.abc import Collection, Mapping

from amqpmgr.config.ini import unquote
from amqpmgr.config.value import Value, literal, split_pairs, split_words
from amqpmgr.util.errors import suggest

_SPECIAL = re.compile(
    r"""%% | %\( (?P<name> [^)]* ) \) (?P<form> [-+\#0]* \d{0,3} (?:\.\d{1,3})? [sdixXofr] ) | %
      | (?<!\$) \{ (?P<placeholder> \w+ ) \}
      | [{}]""",
    re.X,
)
# Supervisor's quotes have no escapes, and a semicolon can stand for a comma.
_PAIR = re.compile(
    r"""\s* ([^\s=,;]+) \s*=\s* ("[^"]*" | '[^']*' | (?!["'])[^,\n]*?) \s* (?:,|;(?=\s*\w+=)|\Z)""",
    re.X,
)


class SupervisorValue(Value):
    def __init__(
        self, raw: str, folder: str, names: Mapping[str, str | int], has_placeholders: bool = False
    ) -> None:
        """Each string in `names` is a template. For `process_num`, only its presence matters."""
        super().__init__(raw, folder)
        self._names = names
        self._has_placeholders = has_placeholders

    @property
    def text(self) -> str:
        try:
            return self.template().format()
        except KeyError:
            raise ValueError(
                "it cannot differ between processes, as %(process_num)s does"
            ) from None

    @property
    def is_empty(self) -> bool:
        return not self.raw

    def template(self, placeholders: Collection[str] = ()) -> str:
        return self._expand(unquote(self.raw), placeholders).replace("\n", " ")

    def words(self, placeholders: Collection[str] = ()) -> list[str]:
        return split_words(self._expand(self.raw, placeholders))

    def pairs(self) -> list[tuple[str, str]]:
        pairs = split_pairs(self._expand(self.raw, ()), _PAIR)
        return [(name, text.strip("\"'")) for name, text in pairs]

    def _expand(self, text: str, placeholders: Collection[str]) -> str:
        def replace(match: re.Match[str]) -> str:
            if match[0] == "%%":
                return "%"
            if match[0] == "%":
                raise ValueError("a % must start %(name)s; write %% for the sign itself")
            if match["name"] is not None:
                return self._look_up(match["name"], match["form"])
            if self._has_placeholders and match["placeholder"] in placeholders:
                return match[0]
            return literal(match[0])

        return _SPECIAL.sub(replace, text)

    def _look_up(self, name: str, form: str) -> str:
        if name not in self._names:
            if name.startswith("ENV_"):
                raise ValueError(f"the environment variable {name[4:]} is not set")
            known = (known for known in self._names if not known.startswith("ENV_"))
            raise ValueError(f"%({name})s is not known here{suggest(name, known)}")
        if name == "process_num":
            return f"{{index:~{form}}}"
        value = self._names[name]
        if isinstance(value, str) and form != "s" and (not form.endswith("s") or "{" in value):
            raise ValueError(f"%({name}){form} cannot format that text; write %({name})s")
        return f"%{form}" % value
