"""Dataset statistics and checks that need no model."""

from typing import Any

import numpy as np

from kerbsight.data.dataset import Dataset
from kerbsight.data.issues import IssueCollector
from kerbsight.data.similarity import ImageDescriptor, SimilarityGraph, compute_descriptor
from kerbsight.data.validation import leakage
from kerbsight.structures.boxes import compute_box_sizes
from kerbsight.structures.class_map import ClassMap
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array
from kerbsight.utils.concurrency import map_with_prefetch
from kerbsight.utils.errors import FileError
from kerbsight.utils.image_io import read_image, read_image_header
from kerbsight.utils.progress import track_progress


def compute_readable_descriptors(
    samples: list[Sample], collector: IssueCollector, threads: int
) -> dict[Sample, ImageDescriptor]:
    """Return the descriptors of the readable images, and add an error to `collector` for each other image."""

    def try_compute_descriptor(sample: Sample) -> ImageDescriptor | FileError:
        try:
            return compute_descriptor(read_image(sample.path))
        except FileError as error:
            return error

    reported_paths = {issue.file for issue in collector.issues if issue.kind == "image"}
    samples = [sample for sample in samples if sample.has_image and str(sample.path) not in reported_paths]
    descriptors = {}
    with track_progress("reading images") as on_progress:
        outcomes = map_with_prefetch(try_compute_descriptor, samples, threads)
        for index, (sample, outcome) in enumerate(zip(samples, outcomes, strict=True)):
            if isinstance(outcome, FileError):
                collector.add_error("image", outcome)
            else:
                descriptors[sample] = outcome
            on_progress(index / len(samples), "")
    return descriptors


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the format, and the counts of images, boxes, sequences, splits and class names."""
    names = dataset.name_counts
    return {
        "format": dataset.format,
        "images": len(dataset.samples),
        "boxes": names.total(),
        "empty_images": sum(not len(sample.boxes) for sample in dataset.samples),
        "drives": len({sample.sequence_id for sample in dataset.samples} - {None}),
        "splits": {name: len(samples) for name, samples in dataset.predefined_splits.items()},
        "names": {name: names[name] for name in dataset.names},
    }


def summarize_object_sizes(
    samples: list[Sample], classes: ClassMap, input_size: int, stride: int
) -> dict[str, Any]:
    """Return each class's percentiles of the shorter box side, in pixels at `input_size`."""
    labels = np.concatenate([sample.encode_labels(classes) for sample in samples])
    scales = [input_size / max(read_image_header(sample.path).size) for sample in samples]
    short_sides = np.concatenate([compute_box_sizes(sample.boxes).min(axis=1) for sample in samples])
    short_sides = short_sides * np.repeat(scales, [len(sample.boxes) for sample in samples])
    rows = {}
    for label, name in enumerate(classes.classes):
        if len(class_sizes := short_sides[labels == label]):
            p10, median, p90 = np.percentile(class_sizes, [10, 50, 90]).round(1).tolist()
            rows[name] = {"objects": len(class_sizes), "p10": p10, "median": median, "p90": p90}
            rows[name]["below_stride"] = int((class_sizes < stride).sum())
    return {"input_size": input_size, "stride": stride, "classes": rows}


def check_splits(
    dataset: Dataset, descriptors: dict[Sample, ImageDescriptor], collector: IssueCollector
) -> list[str]:
    """Add duplicates and leaks to `collector`, and return notes."""
    notes = [] if dataset.predefined_val else ["There is no val split: one will be held out by sequence."]
    val, test = dataset.predefined_val, dataset.predefined_splits.get("test", [])
    holdout_splits = {"val": val} if val else {}
    if test and test != val:
        holdout_splits["test"] = test
    selection = dataset.select_training(descriptors)
    notes += dataset.describe_unused_data(selection.excluded_counts)
    train = selection.samples if holdout_splits else []
    for name, holdout in holdout_splits.items():
        leakage.check_sequence_leakage(train, holdout, name, collector)
    if not descriptors:
        return notes
    samples, graph = list(descriptors), SimilarityGraph(list(descriptors.values()))
    is_train = _compute_membership_mask(samples, train)
    train_samples, holdout_samples = set(train), set().union(*holdout_splits.values())
    for copy, original in leakage.find_duplicates(samples, graph).items():
        if {copy, original} & train_samples and {copy, original} & holdout_samples:
            reason = f"is a duplicate of {original.path}, across the split"
            collector.add_error("leak", FileError(copy.path, None, reason))
        else:
            collector.add_warning("duplicate", copy.path, None, f"is a duplicate of {original.path}")
    for name, holdout in holdout_splits.items():
        is_holdout = _compute_membership_mask(samples, holdout)
        matches = leakage.find_cross_split_matches(samples, graph, is_train & ~is_holdout, is_holdout)
        if len(matches) > leakage.MAX_SIMILAR_FRACTION * is_holdout.sum():
            for holdout_sample, train_sample in matches.items():
                reason = f"is in {name}, and looks like the training image {train_sample.path}"
                collector.add_error("leak", FileError(holdout_sample.path, None, reason))
        if matches:
            first, train_sample = next(iter(matches.items()))
            notes.append(
                f"{len(matches)} of {is_holdout.sum()} {name} images look like a training image, "
                f"such as {first.path.name} and {train_sample.path.name}."
            )
    return notes


def _compute_membership_mask(samples: list[Sample], subset: list[Sample]) -> Array:
    members = set(subset)
    return np.array([sample in members for sample in samples], bool)
