"""CSV with one box per row, as in Roboflow's TensorFlow and RetinaNet exports."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from kerbsight.data.formats.file_index import FileIndex, read_file_prefix
from kerbsight.data.formats.records import (
    BoxAnnotation,
    DatasetFormat,
    ImageRecord,
    ParsedAnnotations,
    normalize_class_name,
    translate_parse_errors,
)
from kerbsight.data.formats.split_names import infer_splits
from kerbsight.data.formats.text_files import parse_decimal
from kerbsight.data.issues import IssueCollector
from kerbsight.utils.errors import FileError
from kerbsight.utils.file_io import read_text
from kerbsight.utils.image_io import IMAGE_SUFFIXES

CORNERS = ("xmin", "ymin", "xmax", "ymax")
REQUIRED_COLUMNS = ("filename", *CORNERS, "class")
"""The columns are in the order of the RetinaNet export, which has no header."""
ROBOFLOW_FILE = "_annotations.csv"
DELIMITERS = ",;\t"


def _find_files(file_index: FileIndex) -> list[Path]:
    return [
        path
        for path in file_index.list_files(".csv")
        if path.name == ROBOFLOW_FILE
        or any(map(_is_header, read_file_prefix(path, 2000).decode("latin-1").splitlines()))
    ]


def _is_header(line: str) -> bool:
    return set(REQUIRED_COLUMNS) <= set(re.findall("[a-z_]+", line.lower()))


def _read_labels(file_index: FileIndex, files: list[Path], issues: IssueCollector) -> ParsedAnnotations:
    labels, file_splits = ParsedAnnotations([]), infer_splits(file_index, files)
    images_by_directory = defaultdict(list)
    for image in file_index.list_files(*IMAGE_SUFFIXES):
        images_by_directory[image.parent].append(image)
    for path in files:
        records: dict[str, ImageRecord] = {}
        with issues.capture_errors("label"):
            for line, columns, cells in _iterate_rows(path):
                with issues.capture_errors("label"), translate_parse_errors(path, line):
                    if len(cells) != len(columns):
                        raise FileError(path, line, f"{len(cells)} fields, but expected {len(columns)}")
                    _add_row(records, path, line, dict(zip(columns, cells, strict=True)))
            if path.name == ROBOFLOW_FILE:
                # Roboflow exports only annotated images, and writes no row for one without objects.
                for image in images_by_directory[path.parent]:
                    records.setdefault(image.name, ImageRecord(image.name, path, []))
        for record in records.values():
            record.splits = set(file_splits[path])
        labels.records += records.values()
    return labels


def _iterate_rows(path: Path) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield the line number, column names and cells of each non-empty row below the header."""
    lines = read_text(path).splitlines(keepends=True)
    header_line = next((line for line, content in enumerate(lines, 1) if _is_header(content)), 0)
    first_row = lines[header_line - 1] if header_line else next(filter(str.strip, lines), "")
    reader = csv.reader(lines, delimiter=max(DELIMITERS, key=first_row.count), skipinitialspace=True)
    columns = list(REQUIRED_COLUMNS)
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            if reader.line_num == header_line:
                columns = [cell.lower() for cell in cells]
            elif reader.line_num > header_line and any(cells):
                yield reader.line_num, columns, cells
    except csv.Error as error:
        raise FileError(path, reader.line_num, f"not valid CSV: {error}") from None


def _add_row(records: dict[str, ImageRecord], path: Path, line: int, cells: dict[str, str]) -> None:
    size = parse_decimal(cells.get("width") or "0"), parse_decimal(cells.get("height") or "0")
    record = records.setdefault(cells["filename"], ImageRecord(cells["filename"], path, [], line, size))
    if any(cells[column] for column in (*CORNERS, "class")):
        name, box = normalize_class_name(cells["class"]), [parse_decimal(cells[key]) for key in CORNERS]
        record.annotations.append(BoxAnnotation(name, box, line))


CSV = DatasetFormat("csv", _find_files, _read_labels, "coco")
