"""Dataset errors and warnings. Most commands raise the first error; `check` collects them all."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from kerbsight.utils.errors import FileError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Issue:
    severity: Literal["error", "warning"]
    kind: str
    file: str
    line: int | None
    message: str

    def __str__(self) -> str:
        return str(FileError(self.file, self.line, self.message))


class IssueCollector:
    def __init__(self, collect_errors: bool = False) -> None:
        self.issues: list[Issue] = []
        self.collect_errors = collect_errors

    @contextmanager
    def capture_errors(self, issue_type: str) -> Iterator[None]:
        """Pass a FileError to `add_error`. With `collect_errors`, execution continues after the block."""
        try:
            yield
        except FileError as error:
            self.add_error(issue_type, error)

    def add_error(self, issue_type: str, error: FileError) -> None:
        """Record `error` if `collect_errors` is set, and raise it otherwise."""
        if not self.collect_errors:
            raise error
        self.issues.append(Issue("error", issue_type, error.path, error.line, error.reason))

    def add_warning(self, issue_type: str, path: object, line: int | None, message: str) -> None:
        self.issues.append(Issue("warning", issue_type, str(path), line, message))

    def log_summary(self) -> None:
        """Log the first issue of each type, with the number of others."""
        issues_by_type = defaultdict(list)
        for issue in self.issues:
            issues_by_type[issue.kind].append(issue)
        for first, *others in issues_by_type.values():
            suffix = f" ({len(others)} more like it; `kerbsight check` lists them)" if others else ""
            logger.warning(f"{first}{suffix}")
