"""User-facing exceptions."""

from collections.abc import Iterable
from difflib import get_close_matches


class KerbsightError(Exception):
    """An error in the user's input or environment. The message names its cause and location."""


class FileError(KerbsightError):
    """An error in the file at `path`. `line` is 1-based, or None for the whole file."""

    def __init__(self, path: object, line: int | None, reason: str) -> None:
        super().__init__(path, line, reason)
        self.path, self.line, self.reason = str(path), line, reason

    def __str__(self) -> str:
        location = f"{self.path}:{self.line}" if self.line else self.path
        return f"{location}: {self.reason[:400]}"


def create_unknown_name_error(category: str, name: str, known_names: Iterable[str]) -> KerbsightError:
    """Return the error for an unknown `name`, which suggests the closest of `known_names`."""
    names = list(known_names)
    same_leaf = [other for other in names if other.rsplit(".", 1)[-1] == name.rsplit(".", 1)[-1]]
    nearest = same_leaf or get_close_matches(name, names, n=1, cutoff=0)
    suggestion = f"; the nearest is '{nearest[0]}'" if nearest else ""
    return KerbsightError(f"unknown {category} '{name}'{suggestion}")
