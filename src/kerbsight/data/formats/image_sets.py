"""KITTI's and VOC's lists of the images in each split."""

from pathlib import Path

from kerbsight.data.formats.records import ImageRecord
from kerbsight.data.formats.split_names import SPLIT_WORDS
from kerbsight.data.formats.text_files import read_image_list
from kerbsight.data.issues import IssueCollector
from kerbsight.utils.errors import FileError

REQUIRED_SPLITS = ("train", "val", "trainval")
"""These lists must not be empty. Any other may name only images without labels, as test lists do."""


def assign_splits(list_paths: list[Path], records: dict[str, ImageRecord], issues: IssueCollector) -> None:
    """Add the split of each list in `list_paths` to the `records` that it names, keyed by image name."""
    for path in list_paths:
        split = SPLIT_WORDS.get(path.stem.lower(), path.stem.lower())
        listed, errors = match_image_list(path, records)
        if split in REQUIRED_SPLITS or (listed and split == "test"):
            for error in errors or ([] if listed else [FileError(path, None, "lists no images")]):
                issues.add_error("split", error)
        elif listed and errors:
            message = f"{len(errors)} listed images have no label file"
            issues.add_warning("split", path, errors[0].line, message)
        for record in listed:
            record.splits.add(split)


def match_image_list(
    path: Path, records: dict[str, ImageRecord]
) -> tuple[list[ImageRecord], list[FileError]]:
    """Return the records that the list at `path` names, and an error for each name without a record."""
    # A spreadsheet drops the leading zeros of 000123.
    by_number = {name.lstrip("0"): record for name, record in records.items() if name.isdecimal()}
    listed: list[ImageRecord] = []
    errors = []
    for listed_name, line in read_image_list(path).items():
        name = listed_name.rpartition("/")[2]
        if record := records.get(name) or by_number.get(name.lstrip("0")):
            listed.append(record)
        elif listed or len(by_number) < len(records) or not name[:1].isalpha():  # otherwise a title
            errors.append(FileError(path, line, f"'{listed_name}' is not an image with a label file"))
    return listed, errors
