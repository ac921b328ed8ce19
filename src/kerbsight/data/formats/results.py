"""Reading of the results of `detect`, or of another detector, for a dataset's samples."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kerbsight.data.dataset import Dataset
from kerbsight.data.formats import bdd, coco, kitti, text_files, yolo, yolo_names
from kerbsight.data.formats.coco_results import match_coco_results
from kerbsight.data.formats.file_index import FileIndex, find_case_insensitive
from kerbsight.data.formats.records import (
    BoxAnnotation,
    normalize_class_name,
    parse_float,
    translate_parse_errors,
)
from kerbsight.data.formats.result_matching import match_by_path
from kerbsight.data.issues import IssueCollector
from kerbsight.structures.boxes import compute_box_sizes
from kerbsight.structures.detections import Detections
from kerbsight.structures.sample import Sample
from kerbsight.utils.errors import FileError
from kerbsight.utils.file_io import read_text
from kerbsight.utils.image_io import is_image, read_image_header
from kerbsight.utils.parsing import parse_json, read_json
from kerbsight.utils.video_io import get_frame_filename

logger = logging.getLogger(__name__)

NAMES_FILE = "classes.txt"
CUTOFF_SCORE = 0.1
"""Results whose lowest score reaches this value were filtered by a confidence threshold."""


def needs_images(path: Path) -> bool:
    """Return whether `path` contains YOLO results, whose normalized boxes need the image sizes."""
    return find_case_insensitive(path, NAMES_FILE) is not None


def read_results(path: Path, dataset: Dataset, samples: list[Sample]) -> list[Detections]:
    """Return the detections at `path` for each of the `samples`; empty for an image without results."""
    if not path.exists():
        raise FileError(path, None, "no such file or directory")
    if path.is_dir():
        file_index = FileIndex(find_case_insensitive(path, "data") or path)
        json_files = [] if file_index.list_files(".txt") else file_index.list_files(".json", ".jsonl")
        path = json_files[0] if len(json_files) == 1 else path
    if path.is_dir():
        annotations = _read_text_files(file_index, dataset, samples)
    elif path.suffix.lower() == ".jsonl":
        annotations = match_by_path(path, _read_json_lines(path), dataset, samples)
    else:
        annotations = _read_json(path, dataset, samples)
    if missing := [sample for sample in samples if sample not in annotations]:
        logger.info(
            f"{len(missing)} images have no results and count as empty, such as {missing[0].path.name}"
        )
    return [_create_detections(path, sample.path.name, annotations.get(sample, [])) for sample in samples]


def describe_score_cutoff(results: Sequence[Detections]) -> list[str]:
    """Return one note if `results` lack the low-confidence detections that AP needs, or else none."""
    min_score = min((float(result.scores.min()) for result in results if len(result)), default=0)
    if min_score < CUTOFF_SCORE:
        return []
    return [
        f"The results have no confidence below {min_score:.2f}, so their AP is understated. "
        "Detect with the setting detect.confidence=0.01 for a comparable score."
    ]


def _read_text_files(
    file_index: FileIndex, dataset: Dataset, samples: list[Sample]
) -> dict[Sample, list[BoxAnnotation]]:
    """Read one result file per image: KITTI rows, or YOLO rows with a score."""
    names_path = find_case_insensitive(file_index.root, NAMES_FILE)
    paths = [path for path in file_index.list_files(".txt") if path != names_path]
    files = [(path.relative_to(file_index.root).with_suffix("").as_posix(), path) for path in paths]
    if not files:
        raise FileError(file_index.root, None, "contains neither result text files nor exactly one JSON file")
    results, yolo_results = {}, {}
    for sample, path in match_by_path(file_index.root, files, dataset, samples).items():
        is_yolo = names_path or dataset.format == "yolo"
        if is_yolo and len(next(iter(text_files.read_object_rows(path, 6)), (0, []))[1]) < kitti.FIELD_COUNT:
            yolo_results[sample] = path, yolo.read_annotations(path, has_scores=True)
        else:
            results[sample] = kitti.read_annotations(path, has_scores=True)
    names = dict(enumerate(dataset.declared_names))
    if names_path:
        used_ids = {int(name) for _, annotations in yolo_results.values() for name, *_ in annotations}
        names = yolo_names.read_name_file(names_path, used_ids, is_complete=False)
    for sample, (path, annotations) in yolo_results.items():
        size = read_image_header(sample.path).size * 2
        scaled = [
            annotation._replace(box=np.multiply(annotation.box, size).tolist()) for annotation in annotations
        ]
        results[sample] = yolo.apply_names(path, scaled, names)
    return results


def _read_json(path: Path, dataset: Dataset, samples: list[Sample]) -> dict[Sample, list[BoxAnnotation]]:
    """Read a COCO result list, a COCO annotation file with scores, or BDD100K frames."""
    content = read_json(path)
    if isinstance(content, dict) and "frames" not in content:
        records = coco.parse_document(path, content, IssueCollector()).records
    elif isinstance(content, list) and all(isinstance(item, dict) and "bbox" in item for item in content[:1]):
        return match_coco_results(path, content, dataset, samples)
    else:
        records = bdd.parse_document(path, content, IssueCollector())
    results = [(record.image_name, record.annotations) for record in records]
    return match_by_path(path, results, dataset, samples)


def _read_json_lines(path: Path) -> list[tuple[str, list[BoxAnnotation]]]:
    """Return the image name and detections of each line."""
    results = []
    for line, content in enumerate(read_text(path).splitlines(), 1):
        if content.strip():
            with translate_parse_errors(path, line):
                frame = parse_json(content, path, line)
                source = Path(frame["source"].replace("\\", "/"))
                if not is_image(source):
                    source = source.parent / get_frame_filename(source, frame["frame"]).name
                results.append((source.as_posix(), list(map(_read_detection, frame["detections"]))))
    return results


def _read_detection(detection: Any) -> BoxAnnotation:
    box = list(map(parse_float, detection["box"]))
    return BoxAnnotation(normalize_class_name(detection["class"]), box, score=parse_float(detection["score"]))


def _create_detections(path: Path, image_name: str, annotations: list[BoxAnnotation]) -> Detections:
    with translate_parse_errors(path, None, f"{image_name}: "):
        boxes = np.array([annotation.box for annotation in annotations], dtype=np.float64)
        boxes = boxes.reshape(len(annotations), 4)
    scores = np.array([annotation.score for annotation in annotations])
    # A detector may clip a box to zero size, but never to a negative size.
    if (compute_box_sizes(boxes) < 0).any() or np.isnan(scores).any():
        raise FileError(path, None, f"a detection in {image_name} is inverted, or has no score")
    names = [annotation.name for annotation in annotations]
    classes = {name: label for label, name in enumerate(dict.fromkeys(names))}
    return Detections(
        boxes, scores, np.array([classes[name] for name in names], dtype=np.int64), tuple(classes)
    )
