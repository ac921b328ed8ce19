"""Marking the images and videos that `detect` drew boxes on, so that they are never read as labeled data."""

import os
from pathlib import Path

from kerbsight.utils.errors import FileError
from kerbsight.utils.output_directory import list_generated_files

ANNOTATION_MARKER = b"\0\0\0\x18freekerbsight: drawn"
"""Appended to the file. It is a valid empty box in MP4 and AVIF; other decoders ignore trailing bytes."""


def mark_as_annotated(path: Path) -> None:
    with path.open("ab") as file:
        file.write(ANNOTATION_MARKER)


class AnnotatedMediaGuard:
    """Detects annotated files by their marker or, for versions without one, by the output manifests."""

    def __init__(self) -> None:
        self._outputs_by_directory: dict[Path, set[Path]] = {}

    def reject_annotated(self, path: Path) -> None:
        """Raise FileError if `path` was written by `detect`."""
        if _has_marker(path) or path.absolute() in self._find_outputs(path.absolute().parent):
            raise FileError(
                path,
                None,
                "has boxes drawn on it by detect, and cannot be used as data; "
                "run detect without drawing, and with the directory of the originals as its output directory",
            )

    def _find_outputs(self, directory: Path) -> set[Path]:
        """Return the files that the manifests in `directory` and its ancestors list."""
        if directory not in self._outputs_by_directory:
            inherited = self._find_outputs(directory.parent) if directory.parent != directory else set()
            generated = list_generated_files(directory)
            self._outputs_by_directory[directory] = inherited | generated if generated else inherited
        return self._outputs_by_directory[directory]


def _has_marker(path: Path) -> bool:
    with path.open("rb", buffering=0) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - len(ANNOTATION_MARKER)))
        return file.read(len(ANNOTATION_MARKER)) == ANNOTATION_MARKER
