"""COCO's list of results, whose image ids and category ids refer to a label file."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from kerbsight.data.dataset import Dataset, IdTable
from kerbsight.data.formats import coco
from kerbsight.data.formats.path_index import split_path
from kerbsight.data.formats.records import BoxAnnotation, normalize_class_name, translate_parse_errors
from kerbsight.data.formats.result_matching import match_by_path
from kerbsight.structures.sample import Sample
from kerbsight.utils.errors import FileError


def match_coco_results(
    path: Path, results: list[Any], dataset: Dataset, samples: list[Sample]
) -> dict[Sample, list[BoxAnnotation]]:
    """Return the detections in `results`, read from `path`, for each of the `samples` that has any."""
    if not dataset.id_tables:
        return _match_by_name(path, results, dataset, samples)
    evaluated, tables = set(samples), _select_tables(dataset, samples)
    known_ids = {image_id for table in dataset.id_tables for image_id in table.images}
    annotations = defaultdict(list)
    for index, result in enumerate(results):
        context = f"result {index}: "
        with translate_parse_errors(path, None, context):
            image_id, category_id = str(result["image_id"]), str(result["category_id"])
            if image_id not in known_ids:
                raise FileError(path, None, f"{context}no image of {dataset.path} has the id {image_id}")
            matches = [table for table in tables if image_id in table.images]
            if len({(table.images[image_id], table.categories.get(category_id)) for table in matches}) > 1:
                reason = f"its ids differ in meaning between {matches[0].source} and {matches[-1].source}"
                raise FileError(path, None, f"{context}{reason}; pass one of them as the dataset path")
            if matches and (sample := matches[0].images[image_id]) in evaluated:
                annotation = coco.parse_annotation(path, context, result, matches[0].categories)
                _require_consistent_names(path, context, result, sample, annotation)
                annotations[sample].append(annotation)
    if results and not annotations:
        raise FileError(path, None, f"has no results for any image of this split, such as {samples[0].path}")
    return annotations


def _select_tables(dataset: Dataset, samples: list[Sample]) -> list[IdTable]:
    """Return the id tables that consist of exactly `samples` or, without any, all that contain one."""
    evaluated = set(samples)
    exact = [table for table in dataset.id_tables if set(table.images.values()) == evaluated]
    return exact or [table for table in dataset.id_tables if not evaluated.isdisjoint(table.images.values())]


def _require_consistent_names(
    path: Path, context: str, result: Any, sample: Sample, annotation: BoxAnnotation
) -> None:
    if "file_name" in result and split_path(result["file_name"])[-1] != split_path(sample.path.name)[-1]:
        reason = (
            f"image_id {result['image_id']} is {sample.path.name}, but file_name is {result['file_name']}"
        )
        raise FileError(path, None, context + reason)
    category_name = normalize_class_name(result.get("category_name", annotation.name))
    if category_name.casefold() != annotation.name.casefold():
        reason = f"category_id {result['category_id']} is {annotation.name}, not {result['category_name']}"
        raise FileError(path, None, context + reason)


def _match_by_name(
    path: Path, results: list[Any], dataset: Dataset, samples: list[Sample]
) -> dict[Sample, list[BoxAnnotation]]:
    """Match results with labels that have no ids: `file_name` or `image_id` is the image's name."""
    stems = (split_path(sample.path.name)[-1] for sample in dataset.samples)
    # A numeric name is written as an integer, without its leading zeros.
    padded_names = defaultdict(set)
    for stem in filter(str.isdecimal, stems):
        padded_names[stem.lstrip("0") or "0"].add(stem)
    with translate_parse_errors(path, None):
        unnamed_ids = {str(result["category_id"]) for result in results if "category_name" not in result}
    categories = _number_categories(path, unnamed_ids, dataset) if unnamed_ids else {}
    annotations = defaultdict(list)
    for index, result in enumerate(results):
        context = f"result {index}: "
        with translate_parse_errors(path, None, context):
            name = str(result.get("file_name") or result["image_id"])
            if isinstance(result.get("image_id"), int) and name in padded_names:
                if len(padded_names[name]) > 1:
                    reason = f"image_id {name} may be {sorted(padded_names[name])}"
                    raise FileError(path, None, context + reason)
                (name,) = padded_names[name]
            names = categories
            if "category_name" in result:
                names = {str(result["category_id"]): normalize_class_name(result["category_name"])}
            annotations[name].append(coco.parse_annotation(path, context, result, names))
    return match_by_path(path, list(annotations.items()), dataset, samples)


def _number_categories(path: Path, used_ids: set[str], dataset: Dataset) -> dict[str, str]:
    """Return the class name of each category id. YOLO tools write the class id, or the class id plus 1."""
    advice = "add category_name to each result"
    if dataset.format != "yolo":
        raise FileError(path, None, f"{dataset.format} labels have no category ids; {advice}")
    numberings = [
        {str(class_id): name for class_id, name in enumerate(dataset.declared_names, start)}
        for start in (0, 1)
    ]
    valid = [numbering for numbering in numberings if numbering.keys() >= used_ids]
    if len(valid) != 1:
        count = len(dataset.declared_names)
        cause = "may count from 0 or from 1" if valid else f"do not fit the dataset's {count} classes"
        raise FileError(path, None, f"the category ids {', '.join(sorted(used_ids)[:10])} {cause}; {advice}")
    return valid[0]
