"""Line-based text files, with the delimiters, decimal marks and headings that spreadsheets write."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from kerbsight.data.formats.records import parse_float
from kerbsight.data.formats.split_names import SPLIT_WORDS
from kerbsight.utils import limits
from kerbsight.utils.errors import FileError
from kerbsight.utils.file_io import read_text
from kerbsight.utils.image_io import is_image

NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?|\d*[.,]\d+)([eE][-+]?\d+)?")
CLASS_NAME_FILES = ("classes.txt", "classes.names", "_darknet.labels")


def is_metadata_file(path: Path) -> bool:
    """Whether the name is that of a class list, a split list or a README."""
    name = path.name.lower()
    return name in CLASS_NAME_FILES or path.stem.lower() in SPLIT_WORDS or name.startswith("readme")


def parse_decimal(text: str) -> float:
    """Return the finite number in `text`, whose decimal mark is a point or a comma."""
    return parse_float(text.replace(",", "."))


def read_lines(path: Path, max_bytes: int = limits.MAX_DATASET_LABEL_BYTES) -> Iterator[tuple[int, str]]:
    """Yield the line number and stripped text of each line that is neither blank nor a comment."""
    for line, text in enumerate(map(str.strip, read_text(path, max_bytes).splitlines()), 1):
        if text and text[0] != "#":
            yield line, text


def read_rows(path: Path, max_bytes: int = limits.MAX_DATASET_LABEL_BYTES) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and fields of each non-empty row."""
    for line, text in read_lines(path, max_bytes):
        fields = text.replace(";", " ").replace('"', " ").split()
        # Commas separate fields, unless something else does: then they are decimal marks.
        if len(fields) == 1 or ", " in text:
            fields = " ".join(fields).replace(",", " ").split()
        if fields:
            yield line, fields


def read_object_rows(path: Path, column_count: int) -> list[tuple[int, list[str]]]:
    """Return the line number and fields of each row of one image's label file, without headings."""
    rows = read_rows(path, limits.MAX_IMAGE_LABEL_BYTES)
    all_rows = list(itertools.islice(rows, 2 * limits.MAX_BOXES_PER_IMAGE))
    body = list(itertools.dropwhile(lambda row: _is_heading(row[1]), all_rows))
    if len(body) > limits.MAX_BOXES_PER_IMAGE:
        raise FileError(path, None, f"more than the limit of {limits.MAX_BOXES_PER_IMAGE:,} boxes")
    # A file of headings denotes a background image only if the last heading names the columns.
    if all_rows and not body and len(all_rows[-1][1]) != column_count:
        raise FileError(path, all_rows[0][0], "text but no label; a background image needs an empty file")
    return body


def read_image_list(path: Path) -> dict[str, int]:
    """Return the line number of each listed name. Names include directories, but no image suffix."""
    line_numbers: dict[str, int] = {}
    for line, text in read_lines(path):
        if name := text.strip(",;\"' \t").replace("\\", "/"):
            has_image_suffix = "." in name and is_image(Path(name))
            line_numbers.setdefault(name.rpartition(".")[0] if has_image_suffix else name, line)
    return line_numbers


def _is_heading(fields: list[str]) -> bool:
    """Whether `fields` are a title or column names: mainly words, with too few numbers for a box."""
    return len(list(itertools.islice(filter(NUMBER_PATTERN.fullmatch, fields), 4))) < min(4, len(fields) / 2)
