"""An output directory in which a command replaces only unmodified files that kerbsight wrote."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from filelock import FileLock, Timeout

from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import append_line, open_atomic_path, read_text, translate_write_errors

OUTPUT_MANIFEST = ".kerbsight-outputs"
"""One line for each file written: its name, then its size and modification time, or APPENDING_STATE."""
APPENDING_STATE = "appending"
"""The state of a file that is still growing, or whose writer was killed."""
LOCK_FILE = ".kerbsight-lock"


class OutputDirectory:
    """File names are relative to `path`. Write only while holding `lock()`."""

    def __init__(self, path: Path) -> None:
        if path.is_file():
            raise KerbsightError(f"{path} is a file; `out` must be a directory")
        self.path = path
        self._states: dict[str, list[str]] = {}

    @contextmanager
    def lock(self, planned_names: list[Path]) -> Iterator[None]:
        """Raise if another command holds the lock, or if a `planned_names` file may not be replaced."""
        if not (self.path / OUTPUT_MANIFEST).exists():
            self._require_replaceable(*planned_names)  # before a lock file is created among the user's files
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK_FILE).acquire(blocking=False)
        except Timeout as error:
            raise KerbsightError(
                f"another command is writing to {self.path}; choose another `out`"
            ) from error
        with lock:
            self._states = _read_manifest(self.path)
            self._require_replaceable(*planned_names)
            yield

    @contextmanager
    def open_atomic(self, name: Path) -> Iterator[Path]:
        """Yield a temporary path that atomically replaces `name` if the block succeeds."""
        self._require_replaceable(name)
        with translate_write_errors(self.path / name), open_atomic_path(self.path / name) as temporary_path:
            yield temporary_path
            self._record_state(name, _get_state(temporary_path))

    @contextmanager
    def open_for_append(self, name: Path) -> Iterator[io.FileIO]:
        """Yield the file, unbuffered and positioned at its end. It is kept even if the block fails."""
        self._require_replaceable(name)
        path = self.path / name
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._record_state(name, APPENDING_STATE)
            path.touch()
        try:
            with path.open("r+b", buffering=0) as file:
                file.seek(0, os.SEEK_END)
                yield file
        finally:
            with translate_write_errors(path):
                self._record_state(name, _get_state(path))

    def remove(self, name: Path) -> None:
        self._require_replaceable(name)
        (self.path / name).unlink(missing_ok=True)

    def _require_replaceable(self, *names: Path) -> None:
        for name in names:
            path = self.path / name
            if os.path.lexists(path) and not _is_unmodified(path, self._states.get(_encode_name(name), [])):
                raise KerbsightError(
                    f"{path} was not written by kerbsight, or was changed since, "
                    "and will not be overwritten; choose another `out`"
                )

    def _record_state(self, name: Path, state: str) -> None:
        with (self.path / OUTPUT_MANIFEST).open("ab", buffering=0) as manifest:
            append_line(manifest, f"{_encode_name(name)} {state}")
        self._states.setdefault(_encode_name(name), []).append(state)


def list_generated_files(directory: Path) -> set[Path]:
    """Return the unmodified files that the manifest in `directory` lists."""
    states = {
        directory / os.fsdecode(unquote_to_bytes(name)): history
        for name, history in _read_manifest(directory).items()
    }
    return {path for path, history in states.items() if path.exists() and _is_unmodified(path, history)}


def _read_manifest(directory: Path) -> dict[str, list[str]]:
    """Return each encoded name's states, oldest first."""
    states: dict[str, list[str]] = {}
    if (directory / OUTPUT_MANIFEST).exists():
        for line in read_text(directory / OUTPUT_MANIFEST).splitlines():
            name, _, state = line.partition(" ")
            states.setdefault(name, []).append(state)
    return states


def _is_unmodified(path: Path, states: list[str]) -> bool:
    return states[-1:] == [APPENDING_STATE] or _get_state(path) in states


def _encode_name(name: Path) -> str:
    return quote(os.fsencode(name.as_posix()))


def _get_state(path: Path) -> str:
    file_stat = path.lstat()
    return f"{file_stat.st_size} {file_stat.st_mtime_ns}"
