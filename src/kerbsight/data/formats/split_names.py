"""Splits that are inferred from the names of files and directories."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kerbsight.data.formats.file_index import FileIndex

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
GENERIC_WORDS = frozenset(
    {"annotation", "annotations", "coco", "data", "dataset", "det", "image", "images", "instances"}
    | {"label", "labels", "obj", "set", "split", "v", "voc", "xml", "yolo"}
)
"""Words that are allowed in a plain split name, such as `instances_val2017` or `obj_train_data`."""


class _Candidate(NamedTuple):
    """A path component that contains a split word."""

    split: str
    words_before: tuple[str, ...]
    words_after: tuple[str, ...]


def parse_split(name: str) -> set[str]:
    """Return the split in `name`, which is known to denote one (a CVAT subset), as a set of 0 or 1 items."""
    return {candidate.split} if (candidate := _parse_candidate(name)) else set()


def infer_splits(file_index: FileIndex, sources: Iterable[Path]) -> dict[Path, set[str]]:
    """Return the split of each label file or directory in `sources`, from its path below the root.

    A name with other words, such as `test_track`, denotes a split only if the layout confirms that: the
    same name exists with another split word, or every source has a name that ends in a split word.
    """
    candidates = {source: _list_candidates(file_index, source) for source in sources}
    splits_by_pattern = defaultdict(set)
    for source_candidates in candidates.values():
        for split, *pattern in source_candidates:
            splits_by_pattern[tuple(pattern)].add(split)
    all_end_in_split = all(any(not after for _, _, after in group) for group in candidates.values())

    def is_confirmed(candidate: _Candidate) -> bool:
        _, before, after = candidate
        is_plain = GENERIC_WORDS.issuperset(before + after)
        return is_plain or len(splits_by_pattern[before, after]) > 1 or (all_end_in_split and not after)

    return {
        source: {candidate.split for candidate in list(filter(is_confirmed, source_candidates))[-1:]}
        for source, source_candidates in candidates.items()
    }


def _list_candidates(file_index: FileIndex, source: Path) -> list[_Candidate]:
    parts = source.relative_to(file_index.root).parts if source.is_relative_to(file_index.root) else ()
    names = (re.sub(r"\.(json|xml|csv)$", "", part.lower()) for part in parts)
    return list(filter(None, map(_parse_candidate, names)))


def _parse_candidate(name: str) -> _Candidate | None:
    words = tuple(re.findall(r"[^\W\d_]+", name.lower()))
    for index in reversed(range(len(words))):
        if words[index] in SPLIT_WORDS:
            return _Candidate(SPLIT_WORDS[words[index]], words[:index], words[index + 1 :])
    return None
