"""YOLO: a text file for each image, in the Ultralytics, Roboflow, Darknet, CVAT or LabelImg layout."""

import logging
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from kerbsight.data.formats import text_files, yolo_names
from kerbsight.data.formats.file_index import FileIndex, read_file_prefix
from kerbsight.data.formats.kitti import LABEL_DIRECTORY, find_label_directories
from kerbsight.data.formats.label_studio import strip_upload_prefix
from kerbsight.data.formats.path_index import make_absolute
from kerbsight.data.formats.records import (
    BoxAnnotation,
    DatasetFormat,
    ImageRecord,
    ParsedAnnotations,
    compute_bounding_box,
    translate_parse_errors,
)
from kerbsight.data.formats.split_names import SPLIT_WORDS, infer_splits
from kerbsight.data.issues import IssueCollector
from kerbsight.utils import limits
from kerbsight.utils.errors import FileError
from kerbsight.utils.file_io import read_text
from kerbsight.utils.image_io import IMAGE_SUFFIXES
from kerbsight.utils.parsing import parse_yaml

logger = logging.getLogger(__name__)

MAX_NORMALIZED_VALUE = 1.5
"""A larger coordinate is in pixels; a smaller one may belong to a box that exceeds the image bounds."""


def read_annotations(
    path: Path, keypoint_value_count: int = 0, has_scores: bool = False
) -> list[BoxAnnotation]:
    """Return the objects of a label file or, with `has_scores`, of a result file.

    Names are class ids and boxes are normalized. `keypoint_value_count` values follow each box.
    """
    annotations = []
    lines = text_files.read_object_rows(path, 6 if has_scores else 5)
    # Six values are a triangle, or a box with a score and a track id.
    has_track_ids = not keypoint_value_count and all(_is_box_score_and_id(fields[1:]) for _, fields in lines)
    for line, fields in lines:
        if not re.fullmatch(r"\d{1,9}([.,]0*(e\+?0+)?)?", fields[0]):
            raise FileError(path, line, f"'{fields[0]}' is not a class id")
        with translate_parse_errors(path, line):
            label, *values = map(text_files.parse_decimal, fields)
        if has_track_ids:
            values.pop()
        has_extra_value = _has_score_or_track_id(values, keypoint_value_count)
        score = values.pop() if values and (has_scores or has_extra_value) else math.nan
        if len(values) == 4 + keypoint_value_count:
            x, y, width, height = values = values[:4]
            box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        elif not keypoint_value_count and _is_polygon(values):
            box = compute_bounding_box(values)
        else:
            expected = "a box or a polygon; keypoints need kpt_shape in the YAML"
            if has_scores:
                expected = "a box and its score"
            raise FileError(path, line, f"{len(fields)} fields, but a YOLO row is a class, then {expected}")
        if max(values) > MAX_NORMALIZED_VALUE:
            raise FileError(path, line, f"{max(values):g} is in pixels, but YOLO coordinates are from 0 to 1")
        annotations.append(BoxAnnotation(f"{label:.0f}", box, line, score=score))
    return annotations


def apply_names(path: Path, annotations: list[BoxAnnotation], names: dict[int, str]) -> list[BoxAnnotation]:
    """Return the `annotations` of the file at `path` with class ids replaced by `names`, if not empty."""
    if not names:
        return annotations
    for annotation in annotations:
        if int(annotation.name) not in names:
            reason = f"class {annotation.name} has no name; the class names end at {max(names)}"
            raise FileError(path, annotation.line, reason)
    return [annotation._replace(name=names[int(annotation.name)]) for annotation in annotations]


def format_annotation(label: int, box: Iterable[float], size: tuple[int, int], *score: float) -> str:
    """Return a row, with its newline, for `box` in pixels of an image whose `size` is (width, height)."""
    left, top, right, bottom = (value / length for value, length in zip(box, size * 2, strict=True))
    values = ((left + right) / 2, (top + bottom) / 2, right - left, bottom - top, *score)
    return f"{label} {' '.join(f'{value:.6f}' for value in values)}\n"


def _is_box_score_and_id(fields: list[str]) -> bool:
    return len(fields) == 6 and fields[5].isdecimal() and fields[5] != "0" and not fields[4].isdecimal()


def _has_score_or_track_id(values: list[float], keypoint_value_count: int) -> bool:
    """Whether a box or a polygon is followed by one value that is in [0, 1] or an integer."""
    if keypoint_value_count:
        has_extra_value = len(values) == 5 + keypoint_value_count
    else:
        has_extra_value = len(values) >= 5 and len(values) % 2 == 1 and not _has_keypoints(values)
    return has_extra_value and (0 <= values[-1] <= 1 or values[-1].is_integer())


def _is_polygon(values: list[float]) -> bool:
    return len(values) >= 6 and len(values) % 2 == 0 and not _has_keypoints(values)


def _has_keypoints(values: list[float]) -> bool:
    """Whether the box is followed by triples that end in a visibility of 0, 1 or 2."""
    return len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}


def _find_files(file_index: FileIndex) -> list[Path]:
    """Return the dataset YAML files, or else the first class name file, or else the first label file."""
    label_file = next(_iter_label_files(file_index), None)
    if not label_file and file_index.list_files(".xml", ".json"):
        return []
    yaml_files = file_index.list_files(".yaml", ".yml")
    configs = [path for path in yaml_files if re.search(rb"(^|\W)names\W*:", read_file_prefix(path, 100_000))]
    return configs or ([*yolo_names.find_name_files(file_index), label_file][:1] if label_file else [])


def _iter_label_files(file_index: FileIndex) -> Iterator[Path]:
    """Yield the text files that have an image's stem, are in a label directory, or contain YOLO rows."""
    image_stems = {path.stem for path in file_index.list_files(*IMAGE_SUFFIXES)}
    kitti_directories = set(find_label_directories(file_index))
    for path in file_index.list_files(".txt"):
        parts = (file_index.root.name, *path.parts[len(file_index.root.parts) : -1])
        directories = [part.lower() for part in parts]
        if path.parent in kitti_directories or LABEL_DIRECTORY in directories or "imagesets" in directories:
            continue
        if path.stem in image_stems:
            yield path
        elif not text_files.is_metadata_file(path):
            has_yolo_row = re.match(rb"\W*\d+(\s+[01]?\.\d+){4}", read_file_prefix(path, 200))
            if has_yolo_row or any(re.fullmatch(r"labels|obj(_\w+_data)?", name) for name in directories):
                yield path


def _read_labels(file_index: FileIndex, files: list[Path], issues: IssueCollector) -> ParsedAnnotations:
    if len(files) > 1:
        reason = f"contains {files[0]} and {files[1]}; pass one of them as the dataset path"
        raise FileError(file_index.root, None, reason)
    config = _read_dataset_yaml(files[0]) if files[0].suffix.lower() in (".yaml", ".yml") else {}
    with translate_parse_errors(files[0], None):
        keypoint_count, values_per_keypoint = map(int, config.get("kpt_shape", (0, 0)))
        sources = _find_declared_splits(file_index, files[0], config)
    external_indexes = list(map(FileIndex, _find_external_directories(file_index, sources)))
    list_paths = {source for _, source in sources}
    indexes = (file_index, *external_indexes)
    paths = {make_absolute(path): path for index in indexes for path in _iter_label_files(index)}.values()
    records = [
        ImageRecord(path.stem, path, [], is_normalized=True, fallback_name=strip_upload_prefix(path.stem))
        for path in paths
        if path not in list_paths
    ]
    for record in records:
        with issues.capture_errors("label"):
            record.annotations = read_annotations(record.source, keypoint_count * values_per_keypoint)
    used_ids = {int(annotation.name) for record in records for annotation in record.annotations}
    names = yolo_names.resolve_names(file_index, files[0], config, used_ids, issues)
    for record in records:
        annotations, record.annotations = record.annotations, []
        with issues.capture_errors("label"):
            record.annotations = apply_names(record.source, annotations, names)
    if not config:
        other_files = sorted(set(file_index.list_files(".txt")) - set(paths))
        sources = [(split, path) for path in other_files if (split := SPLIT_WORDS.get(path.stem.lower()))]
    if not sources:
        directory_splits = infer_splits(file_index, {record.source.parent for record in records})
        for record in records:
            record.splits = set(directory_splits[record.source.parent])
    numbered_names = yolo_names.list_numbered_names(names, () if names else used_ids)
    return ParsedAnnotations(
        records, numbered_names, split_sources=sources, external_indexes=external_indexes
    )


def _read_dataset_yaml(path: Path) -> dict[str, Any]:
    # Every value stays text, so that a class named `no` or `007` keeps its name.
    content = parse_yaml(read_text(path, limits.MAX_IMAGE_LABEL_BYTES), path, yaml.BaseLoader)
    if not isinstance(content, dict) or "names" not in content:
        raise FileError(path, 1, "expected `names`, `train` and `val`")
    return content


def _find_declared_splits(
    file_index: FileIndex, source: Path, config: dict[str, Any]
) -> list[tuple[str, Path]]:
    """Return (split, image directory or image list) pairs from `config`, the YAML file at `source`."""
    sources = []
    base = config.get("path", "").replace("\\", "/")
    for key, split in SPLIT_WORDS.items():
        value = config.get(key) or []
        for declared_path in [value] if isinstance(value, str) else value:
            # The path is often from another machine, or lacks a level, so its suffixes are tried too.
            parts = Path(base, declared_path.replace("\\", "/")).parts
            candidates = [source.parent.joinpath(*parts[start:]) for start in range(len(parts) or 1)]
            candidates.sort(key=lambda path: not path.resolve().is_relative_to(file_index.root.resolve()))
            if existing := next(filter(Path.exists, candidates), None):
                if existing.resolve() != source.parent.joinpath(*parts).resolve():
                    logger.info(f"{source}: '{key}: {Path(*parts)}' is resolved to {existing}")
                sources.append((split, existing))
            elif split != "test" and declared_path not in ("null", "~"):
                raise FileError(source, None, f"`{key}` is {declared_path}, which does not exist")
    return sources


def _find_external_directories(file_index: FileIndex, sources: list[tuple[str, Path]]) -> list[Path]:
    """Return the image and label directories of the `sources` that are outside `file_index.root`."""
    directories = []
    for _, source in sources:
        if make_absolute(source).is_relative_to(make_absolute(file_index.root)):
            continue
        directory = make_absolute(source if source.is_dir() else source.parent)
        directories += [directory, Path(re.sub(r"(.*)\bimages\b", r"\1labels", str(directory)))]
    return [directory for directory in dict.fromkeys(directories) if directory.is_dir()]


YOLO = DatasetFormat("yolo", _find_files, _read_labels, "coco")
