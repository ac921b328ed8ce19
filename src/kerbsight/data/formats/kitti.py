"""KITTI: a text file for each image in label_2, with optional split lists and a sequence mapping."""

import math
import re
from pathlib import Path

from kerbsight.data.formats import text_files
from kerbsight.data.formats.file_index import (
    FileIndex,
    find_case_insensitive,
    get_parent_directory,
    read_file_prefix,
)
from kerbsight.data.formats.image_sets import assign_splits, match_image_list
from kerbsight.data.formats.records import (
    BoxAnnotation,
    DatasetFormat,
    ImageRecord,
    ParsedAnnotations,
    normalize_class_name,
    translate_parse_errors,
)
from kerbsight.data.formats.split_names import infer_splits
from kerbsight.data.issues import IssueCollector
from kerbsight.structures.kitti_classes import ALL_CLASSES
from kerbsight.structures.sample import REGULAR
from kerbsight.utils.errors import FileError

FIELD_COUNT = 15
LABEL_DIRECTORY = "label_2"
CANONICAL_NAMES = {name.casefold(): name for name in ALL_CLASSES}
LABELED_TEST_LIST = "testing.txt"
ROW_SIGNATURE = re.compile(
    rb"^(?:\xef\xbb\xbf)?[ \t]*[^\s\d.+-]\S*(?:[ \t]+[-+]?[\d.][\d.eE+-]*){14}"
    rb"(?P<score>[ \t]+[\d.eE+-]+)?\s*$",
    re.MULTILINE,
)
"""A class name and 14 numbers."""


def read_annotations(path: Path, has_scores: bool = False) -> list[BoxAnnotation]:
    """Return the objects of a label file or, with `has_scores`, of a result file."""
    expected_count = FIELD_COUNT + 1 if has_scores else FIELD_COUNT
    annotations = []
    for line, fields in text_files.read_object_rows(path, expected_count):
        if not expected_count <= len(fields) <= FIELD_COUNT + 1:
            row_type = "result (15 label fields, then the score)" if has_scores else "label"
            raise FileError(path, line, f"{len(fields)} fields, but a KITTI {row_type} has {expected_count}")
        with translate_parse_errors(path, line):
            truncation, occlusion, *box = map(text_files.parse_decimal, fields[1:3] + fields[4:8])
            score = text_files.parse_decimal(fields[FIELD_COUNT]) if has_scores else math.nan
            name = CANONICAL_NAMES.get(fields[0].casefold()) or normalize_class_name(fields[0])
        annotations.append(BoxAnnotation(name, box, line, REGULAR, truncation, occlusion, math.nan, score))
    return annotations


def format_annotation(annotation: BoxAnnotation) -> str:
    """Return a label row, or a result row if `annotation` has a score, with its newline."""
    box = " ".join(f"{coordinate:.2f}" for coordinate in annotation.box)
    score = "" if math.isnan(annotation.score) else f" {annotation.score:.6f}"
    name = re.sub(r'[\s,;"]+|^#', "_", annotation.name)
    visibility = f"{annotation.truncation:.2f} {annotation.occlusion:.0f}"
    return f"{name} {visibility} -10 {box} -1 -1 -1 -1000 -1000 -1000 -10{score}\n"


def find_label_directories(file_index: FileIndex) -> list[Path]:
    """Return the directories named label_2 or, without any, those whose first non-empty file is KITTI's."""
    if named := [path for path in file_index.directories if path.name.lower() == LABEL_DIRECTORY]:
        return named
    is_kitti: dict[Path, bool] = {}
    for path in file_index.list_files(".txt"):
        if path.parent not in is_kitti and not text_files.is_metadata_file(path):
            if match := ROW_SIGNATURE.search(prefix := read_file_prefix(path, 2000).replace(b"\r", b"\n")):
                # Rows with a score are a detector's results, except in a directory named `labels`.
                is_kitti[path.parent] = not match["score"] or path.parent.name.lower() == "labels"
            elif prefix.strip():
                is_kitti[path.parent] = False
    return [directory for directory, matches in is_kitti.items() if matches]


def _list_label_files(directory: Path) -> list[Path]:
    files = _list_text_files(directory)
    if directory.name.lower() == LABEL_DIRECTORY:
        return files
    return [path for path in files if path.parent == directory and not text_files.is_metadata_file(path)]


def _apply_image_sets(directory: Path, records: dict[str, ImageRecord], issues: IssueCollector) -> None:
    image_sets = _list_text_files(directory)
    test_lists = [path for path in image_sets if path.stem.lower() == "test"]
    assign_splits([path for path in image_sets if path not in test_lists], records, issues)
    # The official test images are unlabeled and reuse training image names, so that list is skipped.
    for path in test_lists:
        listed = match_image_list(path, records)[0]
        is_disjoint = not any(record.splits & {"train", "val", "trainval"} for record in listed)
        if is_disjoint and len(listed) < len(records):
            assign_splits([path], records, issues)


def _read_labels(file_index: FileIndex, directories: list[Path], issues: IssueCollector) -> ParsedAnnotations:
    all_records: list[ImageRecord] = []
    directory_splits = infer_splits(file_index, directories)
    for directory in directories:
        records = {}
        for path in _list_label_files(directory):
            record = records[path.stem] = ImageRecord(path.stem, path, [])
            with issues.capture_errors("label"):
                record.annotations = read_annotations(path)
        # If the root is `training`, ImageSets is its sibling; without those lists, val would be trained on.
        search_roots = [directory.parent]
        if directory.parent.resolve().name.lower() == "training":
            search_roots.append(get_parent_directory(directory.parent))
        if image_sets := _find_in_roots(search_roots, "ImageSets"):
            _apply_image_sets(image_sets, records, issues)
        elif len(directories) > 1:
            for record in records.values():
                record.splits = set(directory_splits[directory])
        if mapping := _find_in_roots(search_roots, "mapping", "devkit_object/mapping"):
            with issues.capture_errors("split"):
                sequence_ids = _read_sequence_ids(mapping)
                for name, record in records.items():
                    record.sequence_id = sequence_ids.get(name.lstrip("0"))
        all_records += records.values()
    return ParsedAnnotations(all_records)


def _find_in_roots(search_roots: list[Path], *relative_paths: str) -> Path | None:
    matches = (find_case_insensitive(root, path) for path in relative_paths for root in search_roots)
    return next(filter(None, matches), None)


def _list_text_files(directory: Path) -> list[Path]:
    return FileIndex(directory).list_files(".txt")


def _read_sequence_ids(directory: Path) -> dict[str, str]:
    """Return the sequence id of each image, keyed by the image's number without leading zeros."""
    mapping = find_case_insensitive(directory, "train_mapping.txt")
    permutation = find_case_insensitive(directory, "train_rand.txt")
    if not mapping or not permutation:
        raise FileError(directory, None, "needs both train_mapping.txt and train_rand.txt")
    sequence_ids: dict[str, str] = {}
    for line, fields in text_files.read_rows(mapping):
        if len(fields) != 3 or not fields[2].isdecimal():
            raise FileError(mapping, line, "expected a date, a sequence name and a frame number")
        sequence_ids[str(len(sequence_ids) + 1)] = fields[1]
    by_image_number: dict[str, str] = {}
    for line, content in text_files.read_lines(permutation):
        for number in re.findall(r"[^\s,;]+", content):
            if number not in sequence_ids:
                raise FileError(permutation, line, f"'{number}' is not a line number of {mapping.name}")
            by_image_number[str(len(by_image_number)).lstrip("0")] = sequence_ids[number]
    return by_image_number


KITTI = DatasetFormat("kitti", find_label_directories, _read_labels, "kitti")
