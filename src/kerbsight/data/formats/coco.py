"""COCO: one JSON file for each split."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kerbsight.data.formats.file_index import FileIndex
from kerbsight.data.formats.records import (
    BoxAnnotation,
    DatasetFormat,
    ImageRecord,
    ParsedAnnotations,
    normalize_class_name,
    parse_bool,
    parse_float,
    rename_duplicates,
    rotate_box,
    translate_parse_errors,
)
from kerbsight.data.formats.split_names import infer_splits
from kerbsight.data.issues import IssueCollector
from kerbsight.structures.sample import CROWD, DIFFICULT, REGULAR
from kerbsight.utils.errors import FileError
from kerbsight.utils.parsing import read_json

OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def parse_document(path: Path, content: Any, issues: IssueCollector) -> ParsedAnnotations:
    """Return the images, classes and category ids in `content`, the parsed JSON of the file at `path`."""
    with translate_parse_errors(path, None):
        names = _read_categories(path, content["categories"], issues)
        images, objects = list(content["images"]), list(content["annotations"])
    records: dict[str, ImageRecord] = {}
    for index, image in enumerate(images):
        with issues.capture_errors("label"), translate_parse_errors(path, None, f"images[{index}]: "):
            image_id = str(image["id"])
            size = parse_float(image.get("width") or 0), parse_float(image.get("height") or 0)
            if image_id in records:
                raise FileError(path, None, f"images[{index}]: another image has the id {image_id}")
            sequence_id = None if image.get("video_id") is None else f"{path.stem}/{image['video_id']}"
            records[image_id] = ImageRecord(
                str(image["file_name"]), path, [], size=size, image_id=image_id, sequence_id=sequence_id
            )
    for index, fields in enumerate(objects):
        context = f"annotations[{index}]: "
        with issues.capture_errors("label"), translate_parse_errors(path, None, context):
            if (image_id := str(fields["image_id"])) not in records:
                raise FileError(path, None, f"{context}no image has the id {image_id}")
            records[image_id].annotations.append(parse_annotation(path, context, fields, names))
    # COCO's evaluator ranks equal scores by image id.
    sorted_records = [records[key] for key in sorted(records, key=lambda key: key.zfill(20))]
    return ParsedAnnotations(sorted_records, list(names.values()), {path: names})


def _read_categories(path: Path, categories: Any, issues: IssueCollector) -> dict[str, str]:
    names: dict[str, str] = {}
    parent_ids = set()
    for index, category in enumerate(categories):
        with translate_parse_errors(path, None, f"categories[{index}]: "):
            category_id, name = str(category["id"]), normalize_class_name(category["name"])
        if names.setdefault(category_id, name) != name:
            raise FileError(path, None, f"'{names[category_id]}' and '{name}' both have the id {category_id}")
        # Roboflow adds a parent category, which has no objects and often the name of a real one.
        if category_id == "0" and category.get("supercategory") == "none":
            parent_ids.add(category_id)
    classes = {category_id: name for category_id, name in names.items() if category_id not in parent_ids}
    return names | rename_duplicates(classes, path, issues)


def parse_annotation(path: Path, context: str, annotation: Any, names: Mapping[str, str]) -> BoxAnnotation:
    """Parse a COCO annotation or result. `names` is keyed by category id; `context` prefixes errors."""
    if str(annotation["category_id"]) not in names:
        raise FileError(path, None, f"{context}no category has the id {annotation['category_id']}")
    left, top, width, height = map(parse_float, annotation["bbox"])
    box, area = [left, top, left + width, top + height], parse_float(annotation.get("area") or 0)
    is_crowd, attributes = parse_bool(annotation.get("iscrowd")), annotation.get("attributes")
    if isinstance(attributes, dict):
        # CVAT's export sets iscrowd on every mask, and stores a rotated box without its rotation applied.
        if "occluded" in attributes and isinstance(annotation.get("segmentation"), dict):
            is_crowd = any(parse_bool(attributes.get(name)) for name in ("crowd", "iscrowd", "is_crowd"))
        if not annotation.get("segmentation"):
            box = rotate_box(box, parse_float(attributes.get("rotation") or 0))
    object_type = DIFFICULT if parse_bool(annotation.get("ignore")) else REGULAR
    return BoxAnnotation(
        names[str(annotation["category_id"])],
        box,
        object_type=CROWD if is_crowd else object_type,
        area=area or math.nan,
        score=parse_float(annotation["score"]) if "score" in annotation else math.nan,
    )


class CocoDocument:
    """Builds the content of a COCO annotation file, one image at a time."""

    def __init__(self, names: Sequence[str], category_ids: Mapping[str, int] | None = None) -> None:
        """Without `category_ids`, the classes are numbered from 1."""
        self._ids = category_ids or {name: category_id for category_id, name in enumerate(names, 1)}
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def add_image(self, file_name: str, size: tuple[int, int], annotations: Sequence[BoxAnnotation]) -> None:
        """Add an image whose `size` is (width, height), with its annotations."""
        image_id = len(self._images) + 1
        self._images.append({"id": image_id, "file_name": file_name, "width": size[0], "height": size[1]})
        for annotation in annotations:
            left, top, right, bottom = annotation.box
            box = [round(value, 3) for value in (left, top, right - left, bottom - top)]
            self._annotations.append(
                {
                    "id": len(self._annotations) + 1,
                    "image_id": image_id,
                    "category_id": self._ids[annotation.name],
                    "bbox": box,
                    "area": round(box[2] * box[3] if math.isnan(annotation.area) else annotation.area, 3),
                    "iscrowd": int(annotation.object_type == CROWD),
                    **({"ignore": 1} if annotation.object_type == DIFFICULT else {}),
                    **({} if math.isnan(annotation.score) else {"score": annotation.score}),
                }
            )

    def to_json(self) -> str:
        categories = [{"id": category_id, "name": name} for name, category_id in self._ids.items()]
        document = {
            "info": {},
            "categories": categories,
            "images": self._images,
            "annotations": self._annotations,
        }
        return json.dumps(document)


def _find_files(file_index: FileIndex) -> list[Path]:
    files = file_index.find_json_files("coco")
    return [path for path in files if not path.name.startswith(OTHER_TASK_PREFIXES)]


def _read_labels(file_index: FileIndex, files: list[Path], issues: IssueCollector) -> ParsedAnnotations:
    labels, file_splits = ParsedAnnotations([]), infer_splits(file_index, files)
    for path in files:
        with issues.capture_errors("label"):
            document = parse_document(path, read_json(path), issues)
            scores = [annotation.score for record in document.records for annotation in record.annotations]
            if len(files) > 1 and scores and not any(map(math.isnan, scores)):
                issues.add_warning("results", path, None, "contains a detector's results, and is skipped")
                continue
            for record in document.records:
                record.splits = set(file_splits[path])
                _skip_empty_boxes(record, issues)
            labels.records += document.records
            labels.declare_classes(document.class_names)
            labels.category_ids |= document.category_ids
    return labels


def _skip_empty_boxes(record: ImageRecord, issues: IssueCollector) -> None:
    """The official annotations have a few boxes of zero width or height. A negative one remains an error."""
    annotations, record.annotations = record.annotations, []
    for annotation in annotations:
        left, top, right, bottom = annotation.box
        if min(right - left, bottom - top) == 0:
            message = f"skipped a {annotation.name} box of {record.image_name} with zero width or height"
            issues.add_warning("empty box", record.source, None, message)
        else:
            record.annotations.append(annotation)


COCO = DatasetFormat("coco", _find_files, _read_labels, "coco")
