"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with coordinates in percent of the image."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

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
    rotate_box,
    translate_parse_errors,
)
from kerbsight.data.formats.split_names import infer_splits
from kerbsight.data.issues import IssueCollector
from kerbsight.utils.image_io import is_image
from kerbsight.utils.parsing import read_json

UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}(?:-|__)(.+)")


def strip_upload_prefix(name: str) -> str | None:
    """Return the original name of a file that Label Studio renamed on upload, or else None."""
    match = UPLOAD_PREFIX.fullmatch(name.rpartition("/")[2])
    return match[1] if match else None


def _find_files(file_index: FileIndex) -> list[Path]:
    return file_index.find_json_files("label_studio")


def _read_labels(file_index: FileIndex, files: list[Path], issues: IssueCollector) -> ParsedAnnotations:
    labels, file_splits = ParsedAnnotations([]), infer_splits(file_index, files)
    for path in files:
        with issues.capture_errors("label"):
            for index, task in enumerate(read_json(path)):
                with issues.capture_errors("label"), translate_parse_errors(path, None, f"task {index}: "):
                    if record := _read_task(path, task, issues):
                        record.splits = set(file_splits[path])
                        labels.records.append(record)
    return labels


def _read_task(path: Path, task: Any, issues: IssueCollector) -> ImageRecord | None:
    image = _get_image_name(task.get("data", task))
    regions = _select_regions(path, image, task, issues)
    if regions is None:
        message = f"{image} has no submitted annotation, and is skipped"
        issues.add_warning("unannotated task", path, None, message)
        return None
    record = ImageRecord(image, path, [], is_normalized=True, fallback_name=strip_upload_prefix(image))
    # The class, or a per-region attribute, may be a separate result with the region's id.
    labeled_ids = {region.get("id") for region in regions if _get_class_names(region)} - {None}
    for region in regions:
        names, box = _get_class_names(region), _compute_box(region)
        if names and box:
            record.annotations += [BoxAnnotation(name, box) for name in names]
        elif names or (box and region.get("id") not in labeled_ids):
            message = f"a region of {image} has no box or no class, and is skipped"
            issues.add_warning("shape", path, None, message)
    return record


def _get_image_name(data: Any) -> str:
    urls = [urlsplit(value) for value in data.values() if isinstance(value, str) and "." in value]
    # Local storage is served as /data/local-files/?d=PATH.
    paths = [parse_qs(url.query).get("d", [url.path])[0] for url in urls]
    images = [path for path in paths if is_image(Path(path))]
    if len(images) != 1:
        raise ValueError(f"expected one image in the task's data, got {len(images)}")
    return images[0]


def _select_regions(path: Path, image: str, task: Any, issues: IssueCollector) -> list[Any] | None:
    """Return the regions of the ground-truth annotation, or else of the latest; None without any."""
    if "data" not in task:  # JSON-MIN has one list of regions per labeling control
        values = [item for value in task.values() if isinstance(value, list) for item in value]
        regions = [value for value in values if isinstance(value, dict)]
        return regions if regions or task.get("annotation_id") else None
    annotations = task.get("annotations", task.get("completions")) or []
    submitted = [item for item in annotations if not item.get("was_cancelled") and not item.get("skipped")]
    if not submitted:
        return None
    submitted.sort(key=lambda item: (bool(item.get("ground_truth")), str(item.get("updated_at") or "")))
    if len(submitted) > 1:
        message = f"{image} has {len(submitted)} annotations; the ground truth, or else the latest, is used"
        issues.add_warning("annotations", path, None, message)
    return [result | result.get("value", {}) for result in submitted[-1]["result"] if "value" in result]


def _get_class_names(region: Any) -> list[str]:
    names = (name for key, value in region.items() if key.endswith("labels") for name in value)
    return list(map(normalize_class_name, names))


def _compute_box(region: Any) -> list[float] | None:
    """Return the region's axis-aligned box in normalized coordinates, or None if it has no area."""
    if "points" in region:
        coordinates = [parse_float(value) / 100 for x, y in region["points"] for value in (x, y)]
        return compute_bounding_box(coordinates)
    if "height" not in region and "radiusX" not in region:
        return None
    # Rotation happens in pixels, where both axes have the same unit.
    degrees = parse_float(region.get("rotation") or 0)
    size = [parse_float(region[f"original_{key}"]) if degrees else 100 for key in ("width", "height")]

    def get_pixels(*keys: str) -> list[float]:
        return [parse_float(region[key]) * length / 100 for key, length in zip(keys, size, strict=True)]

    x, y = get_pixels("x", "y")
    if "radiusX" in region:
        box = compute_ellipse_box((x, y), get_pixels("radiusX", "radiusY"), degrees)
    else:
        width, height = get_pixels("width", "height")
        box = rotate_box([x, y, x + width, y + height], degrees, pivot=(x, y))
    return [value / length for value, length in zip(box, size * 2, strict=True)]


LABEL_STUDIO = DatasetFormat("label-studio", _find_files, _read_labels, "coco")
