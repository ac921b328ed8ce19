"""PASCAL VOC: an XML file for each image, in a VOCdevkit or in any directory, as LabelImg saves them."""

import re
from collections import defaultdict
from pathlib import Path

from kerbsight.data.dataset import OTHER_TASKS_SPLIT
from kerbsight.data.formats.file_index import (
    FileIndex,
    find_case_insensitive,
    get_parent_directory,
    read_file_prefix,
)
from kerbsight.data.formats.image_sets import REQUIRED_SPLITS, assign_splits
from kerbsight.data.formats.records import (
    BoxAnnotation,
    DatasetFormat,
    ImageRecord,
    ParsedAnnotations,
    normalize_class_name,
    parse_bool,
    parse_float,
    rotate_box,
    translate_parse_errors,
)
from kerbsight.data.formats.split_names import SPLIT_WORDS, infer_splits
from kerbsight.data.issues import IssueCollector
from kerbsight.structures.sample import DIFFICULT, REGULAR
from kerbsight.utils import limits
from kerbsight.utils.errors import FileError
from kerbsight.utils.parsing import XmlElement, read_xml

CORNERS = ("xmin", "ymin", "xmax", "ymax")
MULTI_TASK_RELEASE = re.compile(r"VOC20(0[89]|1[012])/20\d\d_\d{6}")
"""Directory and file name in the official releases whose Annotations also serve other challenges."""


def _find_files(file_index: FileIndex) -> list[Path]:
    """Return all XML files of each directory that has a VOC file, so that malformed files raise errors."""
    directories = defaultdict(list)
    for path in file_index.list_files(".xml"):
        directories[path.parent].append(path)
    return [
        path
        for paths in directories.values()
        if any(re.search(rb"<annotation[\s>/]", read_file_prefix(path, 2000), re.I) for path in paths)
        for path in paths
    ]


def _read_labels(file_index: FileIndex, files: list[Path], issues: IssueCollector) -> ParsedAnnotations:
    directories: dict[Path, dict[str, ImageRecord]] = defaultdict(dict)
    for path in files:
        directories[path.parent][path.stem] = record = ImageRecord(path.stem, path, [])
        with issues.capture_errors("label"):
            _parse_annotation(record, read_xml(path, limits.MAX_IMAGE_LABEL_BYTES))
    directory_splits = infer_splits(file_index, directories)
    for directory, records in directories.items():
        if image_sets := find_case_insensitive(get_parent_directory(directory), "ImageSets/Main"):
            _apply_image_sets(image_sets, records, issues)
        else:
            for record in records.values():
                record.splits = set(directory_splits[directory])
    all_records = [record for records in directories.values() for record in records.values()]
    # The VOC convention: train on every year's trainval, and evaluate on the labeled test set.
    if {"trainval", "test"} <= set().union(*(record.splits for record in all_records)):
        for record in all_records:
            if "test" in record.splits:
                record.splits = {"test", "val"}
            elif record.splits - {OTHER_TASKS_SPLIT}:
                record.splits = {"trainval", "train"}
    return ParsedAnnotations(all_records)


def _apply_image_sets(directory: Path, records: dict[str, ImageRecord], issues: IssueCollector) -> None:
    release = directory.resolve().parent.parent.name
    is_multi_task = all(MULTI_TASK_RELEASE.fullmatch(f"{release}/{name}") for name in records)
    # The other lists are for classification. The multi-task releases withhold their test labels.
    list_names = REQUIRED_SPLITS if is_multi_task else (*REQUIRED_SPLITS, *SPLIT_WORDS)
    list_paths = FileIndex(directory).list_files(".txt")
    assign_splits([path for path in list_paths if path.stem.lower() in list_names], records, issues)
    if is_multi_task:
        for record in records.values():
            record.splits = record.splits or {OTHER_TASKS_SPLIT}


def _read_box(root: XmlElement, element: XmlElement) -> list[float]:
    left, top, right, bottom = (parse_float(element.get_text(f"bndbox/{corner}")) for corner in CORNERS)
    children = element.find_all("attributes/attribute")
    attributes = {child.get_text("name"): child.get_text("value") for child in children}
    # CVAT's export has continuous 0-based coordinates, and a rotated box without its rotation applied.
    if "rotation" in attributes or root.get_text("source/annotation") == "Unknown":
        return rotate_box([left, top, right, bottom], parse_float(attributes.get("rotation") or 0))
    # VOC numbers pixels from 1 and includes both corners. Some tools still write 0 at the image's edge.
    return [left - 1 if left else 0, top - 1 if top else 0, right, bottom]


def _parse_annotation(record: ImageRecord, root: XmlElement) -> None:
    if root.tag != "annotation":
        raise FileError(record.source, root.line, f"expected the root <annotation>, got <{root.tag}>")
    record.fallback_name = root.get_text("filename")
    with translate_parse_errors(record.source, root.line, "<size>: "):
        width, height = root.get_text("size/width") or 0, root.get_text("size/height") or 0
        record.size = parse_float(width), parse_float(height)
    for element in root.find_all("object"):
        for field in ("name", *(f"bndbox/{corner}" for corner in CORNERS)):
            if not element.get_text(field):
                raise FileError(record.source, element.line, f"the object has no {field}")
        with translate_parse_errors(record.source, element.line):
            box = _read_box(root, element)
            name = normalize_class_name(element.get_text("name"))
        object_type = DIFFICULT if parse_bool(element.get_text("difficult")) else REGULAR
        record.annotations.append(BoxAnnotation(name, box, element.line, object_type))


VOC = DatasetFormat("voc", _find_files, _read_labels, "voc")
