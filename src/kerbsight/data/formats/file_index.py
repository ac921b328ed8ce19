"""An index of the files below a directory, built in one traversal."""

import codecs
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from kerbsight.data.formats.json_signatures import SIGNATURE_BYTES, identify_json_format
from kerbsight.utils import limits
from kerbsight.utils.errors import FileError
from kerbsight.utils.output_directory import OUTPUT_MANIFEST, list_generated_files


class FileIndex:
    """Indexes files by suffix, except hidden files and the output of `detect` in subdirectories."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.directories: list[Path] = []
        self._by_suffix: dict[str, list[Path]] = defaultdict(list)
        file_count = 0
        generated_files: set[Path] = set()
        for directory, names in _walk_directory(root, ()):
            self.directories.append(directory)
            file_count += len(names) + 1
            if file_count > limits.MAX_FILE_COUNT:
                raise FileError(root, None, f"has more than the limit of {limits.MAX_FILE_COUNT:,} files")
            if directory != root and (directory / OUTPUT_MANIFEST).exists():
                generated_files |= list_generated_files(directory)
            for name in names:
                if not generated_files or directory / name not in generated_files:
                    self._by_suffix[name[name.rfind(".") :].lower()].append(directory / name)

    def list_files(self, *suffixes: str) -> list[Path]:
        """Return the files that have one of the lowercase `suffixes`, grouped by suffix."""
        return [path for suffix in sorted(suffixes) for path in self._by_suffix.get(suffix, [])]

    def find_json_files(self, format_name: str) -> list[Path]:
        """Return the JSON files in `format_name`, which is a group name of `JSON_SIGNATURE`."""
        return [path for path, name in self._json_formats.items() if name == format_name]

    @cached_property
    def _json_formats(self) -> dict[Path, str | None]:
        return {
            path: identify_json_format(read_file_prefix(path, SIGNATURE_BYTES))
            for path in self.list_files(".json")
        }


def find_case_insensitive(directory: Path, relative_path: str) -> Path | None:
    """Return the path that matches `relative_path` below `directory` in any letter case, or None."""
    for part in relative_path.lower().split("/"):
        names = [name for name in os.listdir(directory) if name.lower() == part] if directory.is_dir() else []  # noqa: PTH208
        if not names:
            return None
        directory /= min(names)
    return directory


def get_parent_directory(directory: Path) -> Path:
    """Return the parent of `directory`, which may be `.` or `..`."""
    return directory.resolve().parent if directory.name in ("", "..") else directory.parent


def read_file_prefix(path: Path, byte_count: int) -> bytes:
    """Return the first `byte_count` bytes for format detection, in UTF-8 if they have a UTF-16 BOM."""
    with path.open("rb") as file:
        prefix = file.read(byte_count)
    is_utf16 = prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return prefix.decode("utf-16", "ignore").encode() if is_utf16 else prefix


def _walk_directory(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[tuple[Path, list[str]]]:
    if len(ancestors) > limits.MAX_NESTING_DEPTH:
        raise FileError(directory, None, f"directories are nested more than {limits.MAX_NESTING_DEPTH} deep")
    real_path = directory.resolve()
    if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):
        return  # a symbolic link cycle
    with os.scandir(directory) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    entries = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    yield directory, [entry.name for entry in entries if entry.is_file()]
    for entry in entries:
        if entry.is_dir():
            yield from _walk_directory(directory / entry.name, (*ancestors, real_path))
