"""Matching of the paths in an image list or a result file with the files of a dataset."""

import os
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from kerbsight.utils.image_io import IMAGE_SUFFIXES

IMAGE_DIRECTORIES = ("images", "jpegimages", "image_2", "img", "imgs")
LABEL_DIRECTORIES = ("labels", "annotations", "label_2")
IGNORED_COMPONENTS = frozenset({*IMAGE_DIRECTORIES, *LABEL_DIRECTORIES, "", ".", ".."})

type PathComponents = tuple[str, ...]


def split_path(name: str) -> list[str]:
    """Return the directories and then the file name without its image suffix, case-folded and in NFC."""
    *directories, file_name = unicodedata.normalize("NFC", name).casefold().replace("\\", "/").split("/")
    stem, dot, suffix = file_name.rpartition(".")
    return [*directories, stem if stem and dot + suffix in IMAGE_SUFFIXES else file_name]


def compute_identity(name: str) -> PathComponents:
    """Return the components of `name` that are common to an image, its label file and its result file."""
    *directories, stem = split_path(name)
    return *(directory for directory in directories if directory not in IGNORED_COMPONENTS), stem


def make_absolute(path: Path) -> Path:
    """Return the absolute path without resolving symbolic links, whose names identify the image."""
    return Path(os.path.abspath(path))  # noqa: PTH100


class PathMatch[Item](NamedTuple):
    items: list[Item]
    """The matching items: several if the name is ambiguous, none if it is unknown."""
    length: int
    """The number of trailing path components that agree."""


class PathIndex[Item]:
    """Looks up items by the longest common path suffix, in time that is independent of their number."""

    def __init__(self, root: Path) -> None:
        self._root = make_absolute(root)
        self._by_suffix: dict[PathComponents, dict[Item, None]] = defaultdict(dict)
        self._by_complete_path: dict[PathComponents, dict[Item, None]] = defaultdict(dict)

    def add_file(self, path: Path, item: Item) -> None:
        absolute = make_absolute(path)
        relative = absolute.relative_to(self._root) if absolute.is_relative_to(self._root) else absolute.name
        self._add(compute_identity(str(absolute)), len(compute_identity(str(relative))), item)

    def add_name(self, name: str, item: Item) -> None:
        """Add an image that is known only by its `name` in a label file."""
        identity = compute_identity(name)
        self._add(identity, len(identity), item)

    def find(self, name: str) -> PathMatch[Item]:
        """Return the items that match `name`. One of the two paths must be a suffix of the other."""
        identity = compute_identity(name)
        if items := self._by_complete_path.get(identity) or self._by_suffix.get(identity):
            return PathMatch(list(items), len(identity))
        for length in range(len(identity) - 1, 0, -1):
            if items := self._by_complete_path.get(identity[-length:]):
                return PathMatch(list(items), length)
        return PathMatch([], 0)

    def _add(self, identity: PathComponents, relative_length: int, item: Item) -> None:
        for length in range(1, len(identity) + 1):
            index = self._by_suffix if length < relative_length else self._by_complete_path
            index[identity[-length:]][item] = None
