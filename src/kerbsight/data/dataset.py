"""A labeled dataset in any format, with its splits and classes."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kerbsight.config.schema import DataSettings
from kerbsight.data.class_mapping import remap_classes
from kerbsight.data.copies import find_copies, read_thumbnails
from kerbsight.data.image_hashes import decode_hashes, exclude_images
from kerbsight.data.similarity import ImageDescriptor, SimilarityGraph, compute_descriptors
from kerbsight.data.splits import split_by_sequence, split_by_stable_hash
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures import kitti_classes
from kerbsight.structures.class_map import ClassMap, create_name_key
from kerbsight.structures.sample import REGULAR, Sample
from kerbsight.utils.errors import KerbsightError, create_unknown_name_error

logger = logging.getLogger(__name__)

VAL_FRACTION = 0.2
TRAINING_SPLITS = ("train", "trainval", "all")
OTHER_TASKS_SPLIT = "other-tasks"
"""Images labeled for a task other than detection. Their boxes are incomplete, so training excludes them."""


class IdTable(NamedTuple):
    """The image ids and category ids of one COCO file. They have no meaning in another file."""

    source: Path
    images: dict[str, Sample]
    categories: Mapping[str, str]


class TrainingSelection(NamedTuple):
    samples: list[Sample]
    excluded_counts: Counter[str]
    """The number of labeled images that are in neither `samples` nor the val split, by reason."""


class ScorableSamples(NamedTuple):
    samples: list[Sample]
    excluded_count: int
    """The number of images of the split that are not in `samples`, because a model trained on them."""

    def describe_exclusions(self) -> list[str]:
        count = self.excluded_count
        return [f"Left out of the score: {count} images that the model trained on."] if count else []


class Dataset:
    def __init__(
        self,
        path: Path,
        splits: Mapping[Sample, set[str]],
        format: str,
        protocol: str,
        declared_names: Sequence[str],
        id_tables: Sequence[IdTable],
        skipped_counts: Mapping[str, int],
        is_split_stable: bool = True,
    ) -> None:
        """`splits` maps every sample to the names of its predefined splits.

        `skipped_counts` has the number of images, boxes and files that the reader skipped, by reason.
        If `is_split_stable` is False, a missing val split is computed as before run format 4.
        """
        self.path = path
        self.source_paths: tuple[Path, ...] = (path,)
        """The paths from which `load_dataset` returns this dataset."""
        self.samples = list(splits)
        self.predefined_splits = {
            name: [sample for sample, split_names in splits.items() if name in split_names]
            for name in sorted(set().union(*splits.values()))
        }
        self.format = format
        self.protocol = protocol
        self.id_tables = id_tables
        self.declared_names = declared_names
        self.skipped_counts = skipped_counts
        self._splits = splits
        self._is_split_stable = is_split_stable
        self._descriptors: dict[Sample, ImageDescriptor] = {}
        self._name_key = create_name_key(declared_names)

    def get_split(self, name: str) -> list[Sample]:
        """Return the samples of "train", "val", "all" or a predefined split."""
        if name == "all":
            return self.samples
        if name == "val" and self.predefined_val:
            return self._validated_val
        if name == "val":
            return self._train_and_val[1]
        if name == "train":
            return self._training.samples
        if name not in self.predefined_splits:
            raise create_unknown_name_error("split", name, ["train", "val", "all", *self.predefined_splits])
        return self.predefined_splits[name]

    def match_split_to(self, model_metadata: Sequence[ModelMetadata]) -> Dataset:
        """Return the dataset with the automatic split that the models were trained with.

        A model without `training_images` predates run format 4, and was split by `split_by_sequence`.
        """
        if self.predefined_val or all(metadata.training_images for metadata in model_metadata):
            return self
        return Dataset(
            self.path,
            self._splits,
            self.format,
            self.protocol,
            self.declared_names,
            self.id_tables,
            self.skipped_counts,
            is_split_stable=False,
        )

    def list_split_images(self) -> dict[str, list[str]]:
        """Return the names of the train and val images: paths relative to the data's directory."""
        root = self.path if self.path.is_dir() else self.path.parent
        return {
            split: [
                # The path of a video frame is temporary.
                sample.key
                if sample.temporary_directory and sample.key
                else Path(os.path.relpath(sample.path, root)).as_posix()
                for sample in self.get_split(split)
            ]
            for split in ("train", "val")
        }

    def select_scorable(self, split: str, model_metadata: Sequence[ModelMetadata]) -> ScorableSamples:
        """Return the samples of `split`. From a holdout split, exclude the training images of every model."""
        samples = self.get_split(split)
        if split in TRAINING_SPLITS:
            return ScorableSamples(samples, 0)
        hashes = set().union(*(decode_hashes(metadata.training_images) for metadata in model_metadata))
        unseen = exclude_images(samples, hashes)
        if not unseen:
            raise KerbsightError(
                f"the model or its initial weights trained on every image of the {split} split; "
                "add new images to that split, or use another `model` (eval's split 'all' scores any image)"
            )
        return ScorableSamples(unseen, len(samples) - len(unseen))

    @cached_property
    def predefined_val(self) -> list[Sample]:
        """The predefined val split, or else the test split. Empty if the dataset defines neither."""
        train, val, test = (self.predefined_splits.get(name, []) for name in ("train", "val", "test"))
        # A YOLO dataset must name a val split, so one without it often names train twice.
        return [] if self.format == "yolo" and val and val == train else val or test

    @cached_property
    def name_counts(self) -> Counter[str]:
        return Counter(name for sample in self.samples for name in sample.names.tolist())

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Every class name in the labels, in declaration order, then alphabetically."""
        names_by_key = {self._name_key(name): name for name in self.name_counts}
        ordered = dict.fromkeys(
            [*map(self._name_key, self.declared_names), *sorted(names_by_key, key=str.casefold)]
        )
        return tuple(names_by_key[name] for name in ordered if name in names_by_key)

    @property
    def numbered_names(self) -> tuple[str, ...]:
        """`names` plus the declared names that no label uses, so that class indices are preserved."""
        return tuple({self._name_key(name): name for name in (*self.declared_names, *self.names)}.values())

    def build_class_map(self, settings: DataSettings) -> ClassMap:
        """Return the class map for `settings`, based on `default_classes`."""
        return remap_classes(ClassMap(self.default_classes), settings)

    @cached_property
    def default_classes(self) -> tuple[str, ...]:
        """The classes with regular objects. For KITTI's labels, only its three benchmark classes."""
        regular_names = {name for s in self.samples for name in s.names[s.object_types == REGULAR].tolist()}
        is_kitti = self.format == "kitti" and regular_names <= set(kitti_classes.ALL_CLASSES)
        if is_kitti and regular_names & set(kitti_classes.CLASSES):
            return tuple(name for name in kitti_classes.CLASSES if name in regular_names)
        return tuple(name for name in self.names if name in regular_names)

    def select_training(
        self, descriptors: Mapping[Sample, ImageDescriptor] | None = None
    ) -> TrainingSelection:
        """Return the predefined train split, plus the unassigned images that do not leak into val or test.

        `descriptors` covers all readable images. If it is None, the required images are decoded.
        """
        predefined_train, val = set(self.predefined_splits.get("train", [])), set(self.predefined_val)
        holdout = val | set(self.predefined_splits.get("test", []))
        holdout_sequences = {sample.sequence_id for sample in holdout} - {None}
        excluded_counts: Counter[str] = Counter()
        unassigned = []
        for sample, splits in self._splits.items():
            if sample in predefined_train or sample in val:
                continue
            other_splits = splits - {"trainval"} if predefined_train else splits & {"test", OTHER_TASKS_SPLIT}
            if other_splits:
                excluded_counts[f"labeled images in the split '{min(other_splits)}'"] += 1
            elif sample.sequence_id in holdout_sequences:
                excluded_counts["labeled images in no split, from a sequence of val or test"] += 1
            else:
                unassigned.append(sample)
        # Without a train split, all remaining images are training data, and `check` reports any leakage.
        similar = self._find_similar(unassigned, holdout, descriptors) if predefined_train else set()
        excluded_counts["labeled images in no split that look like an image of val or test"] = len(similar)
        selected = (predefined_train | set(unassigned)) - similar
        return TrainingSelection([sample for sample in self.samples if sample in selected], +excluded_counts)

    def describe_unused_data(self, excluded_counts: Mapping[str, int] | None = None) -> list[str]:
        """Return notes that count what the reader skipped, and the `excluded_counts` of a selection."""
        notes = [f"Skipped: {count} {reason}." for reason, count in self.skipped_counts.items()]
        return notes + [f"Not trained on: {n} {reason}." for reason, n in (excluded_counts or {}).items()]

    def describe_common_sequences(self) -> list[str]:
        """Return a note if the predefined train and val splits have a sequence in common."""
        train_sequences = {sample.sequence_id for sample in self.predefined_splits.get("train", [])} - {None}
        count = len(train_sequences & {sample.sequence_id for sample in self.predefined_val})
        note = f"{count} sequences have images in both train and val, so val scores are too high."
        return [note] if count else []

    def describe_unused_classes(self, classes: ClassMap, training: Sequence[Sample]) -> list[str]:
        """Return notes on the classes that a model with `classes` cannot learn from `training`."""
        counts = self.name_counts
        training_labels = {int(label) for sample in training for label in sample.encode_labels(classes)}
        names = [name for name in self.names if name != kitti_classes.DONT_CARE]
        groups = {
            "Labeled, but not among the model's classes (the classes option selects them; "
            "crowds and difficult objects are never trained on)": [
                f"{name} ({counts[name]})"
                for name, label in zip(names, classes.encode(names), strict=True)
                if label < 0
            ],
            "Classes without a training object": [
                name for label, name in enumerate(classes.classes) if label not in training_labels
            ],
            "Declared, but without objects": [name for name in self.numbered_names if name not in counts],
        }
        return [f"{title}: {', '.join(members)}." for title, members in groups.items() if members]

    def describe_training_omissions(self, classes: ClassMap) -> list[str]:
        """Return notes on all images, boxes and classes that training with `classes` does not use."""
        training = self._training
        notes = self.describe_unused_data(training.excluded_counts)
        return notes + self.describe_unused_classes(classes, training.samples)

    @cached_property
    def _train_and_val(self) -> tuple[TrainingSelection, list[Sample]]:
        val = self._validated_val
        candidates, excluded_counts = self.select_training()
        train = candidates
        if not val:
            classes = self.build_class_map(DataSettings())
            if self._is_split_stable:
                split = split_by_stable_hash(candidates, classes, VAL_FRACTION, self._get_descriptors)
            else:
                split = split_by_sequence(candidates, classes, VAL_FRACTION)
            train, val = split.train, split.holdout
            gap_count = len(candidates) - len(train) - len(val)
            excluded_counts["labeled images next to a held-out block of the same recording"] = gap_count
            logger.info(f"No val split is defined: {len(val)} images are held out, leaving {len(train)}.")
        return TrainingSelection(train, excluded_counts), val

    @cached_property
    def _training(self) -> TrainingSelection:
        """The train split without the copies of val images. Finding them decodes both splits."""
        (train, excluded_counts), val = self._train_and_val
        images = [sample for sample in (*train, *val) if sample.has_image]
        if all(sample in self._descriptors for sample in images):
            thumbnails = {sample: self._descriptors[sample].thumbnail for sample in images}
        else:
            thumbnails = read_thumbnails(images)
        copies = find_copies(train, val, thumbnails)
        if copies and len(copies) == len(train):
            raise KerbsightError(f"every training image in {self.path} is a copy of a val image")
        excluded_counts = excluded_counts + Counter({"copies of val images, which would leak": len(copies)})
        return TrainingSelection([sample for sample in train if sample not in copies], excluded_counts)

    def _get_descriptors(self, samples: Sequence[Sample]) -> list[ImageDescriptor]:
        if missing := [sample for sample in samples if sample not in self._descriptors]:
            self._descriptors.update(zip(missing, compute_descriptors(missing), strict=True))
        return [self._descriptors[sample] for sample in samples]

    @cached_property
    def _validated_val(self) -> list[Sample]:
        train, val = self.predefined_splits.get("train", []), self.predefined_val
        if common_stems := sorted(sample.path.stem for sample in set(train) & set(val)):
            raise KerbsightError(
                f"{len(common_stems)} images are listed in both train and val, such as {common_stems[0]}"
            )
        return val

    def _find_similar(
        self,
        candidates: list[Sample],
        holdout: set[Sample],
        descriptors: Mapping[Sample, ImageDescriptor] | None,
    ) -> set[Sample]:
        """Return the `candidates` similar to a holdout image, or none if all have sequence ids."""
        if not candidates or not holdout or all(sample.sequence_id for sample in (*candidates, *holdout)):
            return set()
        samples = [*candidates, *(sample for sample in self.samples if sample in holdout)]
        samples = [s for s in samples if (s.has_image if descriptors is None else s in descriptors)]
        if not samples:
            return set()
        graph = SimilarityGraph(
            self._get_descriptors(samples) if descriptors is None else [descriptors[s] for s in samples]
        )
        is_holdout = np.array([sample in holdout for sample in samples])
        return {samples[index] for index in graph.find_similar(~is_holdout, is_holdout)}


def subsample_evenly[Item](samples: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` evenly spaced samples."""
    count = min(count, len(samples))
    return [samples[index * len(samples) // count] for index in range(count)]


def compute_fingerprint(samples: Sequence[Sample]) -> str:
    """Return the SHA-256 hex digest of the samples' file names, class names and boxes."""
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(repr((sample.path.name, sample.names.tolist(), sample.boxes.tolist())).encode())
    return digest.hexdigest()
