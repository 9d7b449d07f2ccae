"""What is wrong with a config, gathered so that one run names every mistake."""

from typing import NamedTuple

from amqpmgr.util.errors import UsageError

MOST_SHOWN = 100


class Place(NamedTuple):
    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class ConfigError(UsageError):
    def __init__(self, mistakes: list[str]) -> None:
        super().__init__("\n".join(mistakes))
        self.mistakes = mistakes


class Findings:
    def __init__(self) -> None:
        self._mistakes: list[tuple[Place, str]] = []
        self._warnings: list[tuple[Place, str]] = []

    def __len__(self) -> int:
        return len(self._mistakes)

    def mistake(self, place: Place, message: str) -> None:
        self._mistakes.append((place, message))

    def warn(self, place: Place, message: str) -> None:
        self._warnings.append((place, message))

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(_listed(self._warnings))

    def raise_mistakes(self) -> None:
        if mistakes := _listed(self._mistakes):
            if len(mistakes) > MOST_SHOWN:
                mistakes[MOST_SHOWN:] = [f"and {len(mistakes) - MOST_SHOWN} more mistakes"]
            raise ConfigError(mistakes)


def _listed(found: list[tuple[Place, str]]) -> list[str]:
    # A line in [defaults] is read once for each program, but is wrong only once.
    return [f"{place}: {message}" for place, message in sorted(set(found))]
