"""BDD100K (Scalabel): JSON lists of frames, for detection or tracking."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kerbsight.data.formats.file_index import FileIndex, read_file_prefix
from kerbsight.data.formats.records import (
    BoxAnnotation,
    DatasetFormat,
    ImageRecord,
    ParsedAnnotations,
    normalize_class_name,
    parse_bool,
    parse_float,
    translate_parse_errors,
)
from kerbsight.data.formats.split_names import infer_splits
from kerbsight.data.issues import IssueCollector
from kerbsight.structures.sample import CROWD, REGULAR
from kerbsight.utils.parsing import read_json

NEIGHBOR_CLASSES = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}
"""BDD100K's official evaluation treats each key as a crowd of the class that it maps to."""


def parse_document(path: Path, content: Any, issues: IssueCollector) -> list[ImageRecord]:
    """Return a record for each frame in `content`, the parsed JSON of the file at `path`."""
    with translate_parse_errors(path, None):
        frames = list(content["frames"] if isinstance(content, dict) else content)
    records = []
    boxless_counts: Counter[str] = Counter()
    for index, frame in enumerate(frames):
        with issues.capture_errors("label"), translate_parse_errors(path, None, f"frame {index}: "):
            # The first release has a file for each image, which names it once and calls labels objects.
            name = str(frame["name"] if "name" in frame or isinstance(content, list) else content["name"])
            # Scalabel's evaluation treats a frame without `labels` as background.
            labels = frame.get("labels", frame.get("objects")) or []
            video = str(frame.get("videoName") or frame.get("video_name") or "")
            annotations = [_parse_annotation(label) for label in labels if label.get("box2d")]
            boxless_counts.update(str(label.get("category")) for label in labels if not label.get("box2d"))
            # Frame names are unique only within their video.
            image = f"{video}/{name}" if video and "/" not in name else name
            records.append(ImageRecord(image, path, annotations, sequence_id=video or None))
    if boxless_counts:
        counts = ", ".join(f"{category} ({count})" for category, count in boxless_counts.items())
        issues.add_warning("no box2d", path, None, f"labels without box2d are skipped: {counts}")
    return records


def _parse_annotation(label: Any) -> BoxAnnotation:
    flags = {name.lower() for name, value in (label.get("attributes") or {}).items() if parse_bool(value)}
    name = normalize_class_name(label["category"])
    left, top, right, bottom = (parse_float(label["box2d"][corner]) for corner in ("x1", "y1", "x2", "y2"))
    return BoxAnnotation(
        NEIGHBOR_CLASSES.get(name, name),
        [left, top, right + 1, bottom + 1],  # box2d includes the pixel at (x2, y2)
        object_type=CROWD if flags & {"crowd", "ignored"} or name in NEIGHBOR_CLASSES else REGULAR,
        occlusion="occluded" in flags,
        score=math.nan if label.get("score") is None else parse_float(label["score"]),
    )


def _iterate_leaf_categories(categories: Any) -> Iterator[str]:
    for category in categories:
        if subcategories := category.get("subcategories"):
            yield from _iterate_leaf_categories(subcategories)
        else:
            yield normalize_class_name(category["name"])


def _find_files(file_index: FileIndex) -> list[Path]:
    """Return the BDD100K files, preferring labels to files with detection scores."""
    files = file_index.find_json_files("bdd100k")
    score_pattern = re.compile(rb'"score"\s*:\s*0\.')
    return [path for path in files if not score_pattern.search(read_file_prefix(path, 100_000))] or files


def _read_labels(file_index: FileIndex, files: list[Path], issues: IssueCollector) -> ParsedAnnotations:
    labels, file_splits = ParsedAnnotations([]), infer_splits(file_index, files)
    for path in files:
        with issues.capture_errors("label"):
            content = read_json(path)
            if isinstance(content, dict) and content.get("config"):
                with translate_parse_errors(path, None, "config: "):
                    categories = content["config"].get("categories") or []
                    labels.declare_classes(_iterate_leaf_categories(categories))
            for record in parse_document(path, content, issues):
                record.splits = set(file_splits[path])
                labels.records.append(record)
    return labels


BDD = DatasetFormat("bdd100k", _find_files, _read_labels, "coco")
