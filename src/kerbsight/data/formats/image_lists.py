"""YOLO's splits, which are defined by image directories or by lists of image paths."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from kerbsight.data.formats import text_files
from kerbsight.data.formats.path_index import PathIndex, compute_identity, make_absolute, split_path
from kerbsight.data.formats.records import ImageRecord
from kerbsight.data.issues import IssueCollector
from kerbsight.utils.errors import FileError

logger = logging.getLogger(__name__)

type SplitMember = ImageRecord | Path
"""A labeled image, or the path of an image without a label file."""


def apply_split_sources(
    root: Path,
    sources: Sequence[tuple[str, Path]],
    paths: Mapping[SplitMember, Path],
    issues: IssueCollector,
) -> dict[ImageRecord, Path]:
    """Add splits to the records in `paths`, and return a background record for each listed unlabeled image.

    `sources` are pairs of a split and an image directory or image list.
    """
    members: dict[str, list[SplitMember]] = defaultdict(list)
    index: PathIndex[SplitMember] = PathIndex(root)
    if not all(source.is_dir() for _, source in sources):
        for member, path in paths.items():
            index.add_file(path, member)
    has_val = any(split == "val" for split, _ in sources)
    for split, source in sources:
        if source.is_dir():
            members[split] += _list_directory(source, paths)
            continue
        listed, errors = _match_list(source, index)
        members[split] += listed
        # Test images are often distributed separately, so a test list may be absent as a whole.
        if split != "test" or (listed and not has_val):
            for error in errors or ([] if listed else [FileError(source, None, "lists no images")]):
                issues.add_error("split", error)
        elif errors:
            issues.add_warning("split", source, errors[0].line, f"{len(errors)} listed images do not exist")
    backgrounds: dict[Path, ImageRecord] = {}
    for split, split_members in members.items():
        # A split without any label file is unlabeled, not all background.
        if any(isinstance(member, ImageRecord) for member in split_members):
            for member in split_members:
                if isinstance(member, ImageRecord):
                    member.splits.add(split)
                else:
                    backgrounds.setdefault(member, ImageRecord(member.name, member, [])).splits.add(split)
    return {record: path for path, record in backgrounds.items()}


def _list_directory(directory: Path, paths: Mapping[SplitMember, Path]) -> list[SplitMember]:
    real_directory = directory.resolve()
    prefix = compute_identity(str(real_directory / "_"))[:-1]
    real_parents = {parent: parent.resolve() for parent in {path.parent for path in paths.values()}}
    subdirectories = {parent for parent, path in real_parents.items() if path.is_relative_to(real_directory)}
    # A record without an image file has its label file's path, in the parallel `labels` directory.
    parallel_directories = {
        parent
        for parent, path in real_parents.items()
        if compute_identity(str(path / "_"))[: len(prefix)] == prefix
    }
    return [
        member
        for member, path in paths.items()
        if path.parent in subdirectories
        or (isinstance(member, ImageRecord) and path == member.source and path.parent in parallel_directories)
    ]


def _match_list(source: Path, index: PathIndex[SplitMember]) -> tuple[list[SplitMember], list[FileError]]:
    lines = text_files.read_image_list(source)
    matches = {name: _find_listed(source, name, index) for name in lines}
    if not any(matches.values()):
        # The image directory was renamed after the list was written.
        logger.info(f"{source}: none of the listed paths exists; matching images by file name")
        matches = {name: index.find(split_path(name)[-1]).items for name in lines}
    listed, errors = [], []
    for name, items in matches.items():
        if len(items) == 1:
            listed += items
        else:
            reason = "matches several images; add its directory" if items else "does not exist"
            errors.append(FileError(source, lines[name], f"the listed image '{name}' {reason}"))
    return listed, errors


def _find_listed(source: Path, name: str, index: PathIndex[SplitMember]) -> list[SplitMember]:
    """Return the matches of `name`, which is relative to the list's directory or to an unknown one."""
    absolute_path = str(make_absolute(source.parent / name))
    match = index.find(absolute_path)
    return match.items if match.length == len(compute_identity(absolute_path)) else index.find(name).items
