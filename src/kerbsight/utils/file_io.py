"""Size-limited reads, and atomic writes that leave the old file intact after a kill or a full disk."""

import io
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kerbsight.utils import limits
from kerbsight.utils.errors import FileError, KerbsightError

PathLike = str | os.PathLike[str]
PathOrPaths = PathLike | Sequence[PathLike]


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the content of a regular file of at most `limit` bytes, or raise FileError."""
    try:
        file_stat = path.stat()
        if not stat.S_ISREG(file_stat.st_mode):
            raise FileError(path, None, "not a file")
        if file_stat.st_size > limit:
            raise FileError(path, None, f"larger than the limit of {limit // 10**6:,} MB")
        return path.read_bytes()
    except OSError as error:
        raise FileError(path, None, str(error.strerror)) from error


def read_text(path: Path, limit: int = limits.MAX_DATASET_LABEL_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FileError(path, None, "not UTF-8 text; save it as UTF-8") from None


@contextmanager
def open_atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with open_atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError, which names no file after a failed write, to a FileError for `path`."""
    try:
        yield
    except OSError as error:
        raise FileError(path, None, f"cannot be written: {error.strerror or error}") from error


def append_line(file: io.FileIO, line: str) -> None:
    """Append to an unbuffered file. A failed write is rolled back, so that no partial line remains."""
    size, remaining = file.seek(0, os.SEEK_END), f"{line}\n".encode()
    try:
        while remaining:
            remaining = remaining[file.write(remaining) :]
    except BaseException:
        file.truncate(size)
        raise


def require_new_path(path: Path) -> None:
    if os.path.lexists(path):
        raise KerbsightError(f"{path} already exists and will not be overwritten; choose another `out`")


def require_empty_directory(path: Path) -> None:
    """Raise unless `path` is an empty directory or does not exist."""
    if not path.is_dir() or any(path.iterdir()):
        require_new_path(path)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory whose entries move to `path`, new or empty, if the block succeeds."""
    require_empty_directory(path)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as temporary_path:
        yield Path(temporary_path)
        path.mkdir(exist_ok=True)
        for entry in Path(temporary_path).iterdir():
            entry.rename(path / entry.name)


def list_paths(paths: PathOrPaths) -> list[Path]:
    """Return one path, or a sequence of paths, as a list."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
