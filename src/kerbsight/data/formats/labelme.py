"""LabelMe: one JSON file per image."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from kerbsight.data.formats.file_index import FileIndex
from kerbsight.data.formats.records import (
    BoxAnnotation,
    DatasetFormat,
    ImageRecord,
    ParsedAnnotations,
    compute_bounding_box,
    compute_ellipse_box,
    normalize_class_name,
    parse_float,
    translate_parse_errors,
)
from kerbsight.data.formats.split_names import infer_splits
from kerbsight.data.issues import IssueCollector
from kerbsight.structures.kitti_classes import DONT_CARE
from kerbsight.utils.parsing import read_json

IGNORE_LABEL = "__ignore__"
AREA_SHAPE_TYPES = ("rectangle", "polygon", "mask", "circle", "rotation", "oriented_rectangle")


def _find_files(file_index: FileIndex) -> list[Path]:
    return file_index.find_json_files("labelme")


def _read_labels(file_index: FileIndex, files: list[Path], issues: IssueCollector) -> ParsedAnnotations:
    directory_splits = infer_splits(file_index, {path.parent for path in files})
    records = [ImageRecord(path.stem, path, [], splits=set(directory_splits[path.parent])) for path in files]
    for record in records:
        with issues.capture_errors("label"), translate_parse_errors(record.source, None):
            content = read_json(record.source)
            record.fallback_name = str(content.get("imagePath") or "")
            width, height = content.get("imageWidth") or 0, content.get("imageHeight") or 0
            record.size = parse_float(width), parse_float(height)
            record.annotations = _parse_shapes(record.source, content["shapes"], issues)
    return ParsedAnnotations(records)


def _parse_shapes(path: Path, shapes: Any, issues: IssueCollector) -> list[BoxAnnotation]:
    points_by_object: dict[tuple[str, str], list[float]] = defaultdict(list)
    for index, shape in enumerate(shapes):
        with translate_parse_errors(path, None, f"shapes[{index}]: "):
            shape_type = (shape.get("shape_type") or "polygon").strip().lower()
            if shape_type not in AREA_SHAPE_TYPES:
                message = f"shapes[{index}] is a {shape_type}, and is skipped"
                issues.add_warning("shape", path, None, message)
                continue
            points = [parse_float(value) for x, y in shape["points"] for value in (x, y)]
            if shape_type == "circle":
                points = compute_ellipse_box(points[:2], [math.dist(points[:2], points[2:])] * 2)
            # Polygons with the same label and group_id are the parts of one object.
            is_part = shape_type == "polygon" and shape.get("group_id") is not None
            object_id = f"group {shape['group_id']}" if is_part else f"shape {index}"
            points_by_object[normalize_class_name(shape["label"]), object_id] += compute_bounding_box(points)
    return [
        BoxAnnotation(DONT_CARE if name == IGNORE_LABEL else name, compute_bounding_box(points))
        for (name, _), points in points_by_object.items()
    ]


LABELME = DatasetFormat("labelme", _find_files, _read_labels, "coco")
