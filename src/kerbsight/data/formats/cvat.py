"""CVAT's XML 1.1, for images and for video."""

import re
from pathlib import Path

from kerbsight.data.formats.file_index import FileIndex, read_file_prefix
from kerbsight.data.formats.records import (
    BoxAnnotation,
    DatasetFormat,
    ImageRecord,
    ParsedAnnotations,
    compute_bounding_box,
    compute_ellipse_box,
    normalize_class_name,
    parse_bool,
    parse_float,
    rotate_box,
    translate_parse_errors,
)
from kerbsight.data.formats.split_names import infer_splits, parse_split
from kerbsight.data.issues import IssueCollector
from kerbsight.structures.sample import CROWD, DIFFICULT, REGULAR
from kerbsight.utils import limits
from kerbsight.utils.errors import FileError
from kerbsight.utils.parsing import XmlElement, read_xml

OBJECT_TYPES_BY_ATTRIBUTE = {"difficult": DIFFICULT, "crowd": CROWD, "iscrowd": CROWD, "is_crowd": CROWD}


def _find_files(file_index: FileIndex) -> list[Path]:
    return [
        path
        for path in file_index.list_files(".xml")
        if re.search(rb"<annotations[\s>]", read_file_prefix(path, 2000), re.I)
    ]


def _read_labels(file_index: FileIndex, files: list[Path], issues: IssueCollector) -> ParsedAnnotations:
    labels, file_splits = ParsedAnnotations([]), infer_splits(file_index, files)
    for path in files:
        with issues.capture_errors("label"):
            root = read_xml(path, limits.MAX_DATASET_LABEL_BYTES)
            with translate_parse_errors(path, root.line):
                elements = root.find_all("meta/*/labels/label")
                labels.declare_classes(normalize_class_name(label.get_text("name")) for label in elements)
            for record in [*_read_images(path, root, issues), *_read_tracks(path, root, issues)]:
                record.splits = record.splits or set(file_splits[path])
                labels.records.append(record)
    return labels


def _read_images(path: Path, root: XmlElement, issues: IssueCollector) -> list[ImageRecord]:
    tasks = root.find_all("meta/project/tasks/task")
    videos = {task.get_text("id"): task.get_text("source") for task in tasks}
    only_video = root.get_text("meta//source") if len(videos) <= 1 else None
    records = []
    for image in root.find_all("image"):
        subset = image.get("subset", "")
        with translate_parse_errors(path, image.line):
            size = parse_float(image.get("width", 0)), parse_float(image.get("height", 0))
            # A project export has one image directory per subset, and names are unique only within it.
            name = f"{subset}/{image.attrib['name']}" if subset else image.attrib["name"]
        record = ImageRecord(name, path, [], image.line, size, splits=parse_split(subset))
        record.video = videos.get(image.get("task_id", ""), only_video)
        for shape in image.find_all("*"):
            _add_shape(record, shape, shape.get("label"), issues)
        records.append(record)
    return records


def _read_tracks(path: Path, root: XmlElement, issues: IssueCollector) -> list[ImageRecord]:
    tracks = root.find_all("track")
    if tracks and len(root.find_all("meta/project/tasks/task")) > 1:
        raise FileError(path, tracks[0].line, "tracks of several videos; export each task separately")
    with translate_parse_errors(path, root.line):
        width = parse_float(root.get_text("meta//original_size/width") or 0)
        height = parse_float(root.get_text("meta//original_size/height") or 0)
    frames: dict[int, ImageRecord] = {}
    for track in tracks:
        for shape in track.find_all("*[@frame]"):
            if not parse_bool(shape.get("outside")):
                with translate_parse_errors(path, shape.line):
                    index = int(shape.attrib["frame"])
                if index not in frames:
                    frames[index] = ImageRecord(f"frame_{index:06d}", path, [], shape.line, (width, height))
                _add_shape(frames[index], shape, track.get("label"), issues)
    video = root.get_text("meta//source")
    for record in frames.values():
        record.video = video
    return [frames[index] for index in sorted(frames)]


def _add_shape(record: ImageRecord, shape: XmlElement, name: str | None, issues: IssueCollector) -> None:
    with issues.capture_errors("label"), translate_parse_errors(record.source, shape.line):
        if box := _compute_box(shape):
            attributes = shape.find_all("attribute")
            flags = [flag.get("name", "").lower() for flag in attributes if parse_bool(flag.text)]
            object_type = max([REGULAR, *(OBJECT_TYPES_BY_ATTRIBUTE.get(flag, REGULAR) for flag in flags)])
            class_name, is_occluded = normalize_class_name(name), parse_bool(shape.get("occluded"))
            annotation = BoxAnnotation(class_name, box, shape.line, object_type, occlusion=is_occluded)
            record.annotations.append(annotation)
        elif shape.tag != "tag":
            issues.add_warning("shape", record.source, shape.line, f"skipped <{shape.tag}>, which has no box")


def _compute_box(shape: XmlElement) -> list[float] | None:
    """Return the axis-aligned box around `shape`, or None if it has no area."""

    def get_floats(names: str) -> list[float]:
        return [parse_float(shape.attrib[name]) for name in names.split()]

    degrees = parse_float(shape.get("rotation", 0))
    if shape.tag == "box":
        return rotate_box(get_floats("xtl ytl xbr ybr"), degrees)
    if shape.tag == "ellipse":
        return compute_ellipse_box(get_floats("cx cy"), get_floats("rx ry"), degrees)
    if shape.tag == "mask":
        left, top, width, height = get_floats("left top width height")
        return [left, top, left + width, top + height]
    if shape.tag == "polygon":
        return compute_bounding_box(list(map(parse_float, re.split("[,;]", shape.attrib["points"]))))
    return None


CVAT = DatasetFormat("cvat", _find_files, _read_labels, "coco")
