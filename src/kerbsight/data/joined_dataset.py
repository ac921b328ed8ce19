"""Several datasets as one, with classes joined by name."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from kerbsight.data.dataset import Dataset, TrainingSelection
from kerbsight.data.similarity import ImageDescriptor
from kerbsight.data.splits import HoldoutSplit, extend_split
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures.class_map import ClassMap, find_case_variants
from kerbsight.structures.sample import Sample
from kerbsight.utils.errors import KerbsightError

MIXED_PROTOCOL = "coco"
"""The default protocol of datasets whose own protocols differ."""
LOCAL_SEQUENCE_ID = re.compile(r"(.*/)?\d+")
"""A serial number, such as COCO's `video_id`, identifies a sequence only within its dataset."""


class JoinedDataset(Dataset):
    """Every member is split as it would be alone, except for the sequences that members have in common."""

    def __init__(self, members: Sequence[Dataset]) -> None:
        self._members = members
        self._spellings = _join_spellings(members)
        self._joined_samples: dict[Sample, Sample] = {}
        for number, member in enumerate(members, 1):
            labeled_names = self._respell(member.numbered_names)
            for sample in member.samples:
                self._joined_samples[sample] = replace(
                    sample,
                    names=np.array([self._spellings[name] for name in sample.names.tolist()], dtype=str),
                    sequence_id=_qualify_sequence_id(sample, member, number),
                    labeled_names=labeled_names,
                )
        protocols = {member.protocol for member in members}
        super().__init__(
            Path(os.path.commonpath([member.path.resolve() for member in members])),
            {self._joined_samples[s]: splits for member in members for s, splits in member._splits.items()},
            "+".join(dict.fromkeys(member.format for member in members)),
            protocols.pop() if len(protocols) == 1 else MIXED_PROTOCOL,
            self._respell(name for member in members for name in member.numbered_names),
            id_tables=(),
            skipped_counts=sum((Counter(member.skipped_counts) for member in members), Counter()),
        )
        self.source_paths = tuple(member.path for member in members)

    def get_split(self, name: str) -> list[Sample]:
        return self._train_and_val[1] if name == "val" else super().get_split(name)

    def match_split_to(self, model_metadata: Sequence[ModelMetadata]) -> Dataset:
        return JoinedDataset([member.match_split_to(model_metadata) for member in self._members])

    @cached_property
    def predefined_val(self) -> list[Sample]:
        return [sample for member in self._members for sample in self._get_joined(member.predefined_val)]

    @cached_property
    def default_classes(self) -> tuple[str, ...]:
        return self._respell(name for member in self._members for name in member.default_classes)

    def select_training(
        self, descriptors: Mapping[Sample, ImageDescriptor] | None = None
    ) -> TrainingSelection:
        if descriptors is not None:
            pairs = self._joined_samples.items()
            descriptors = {sample: descriptors[joined] for sample, joined in pairs if joined in descriptors}
        selections = [member.select_training(descriptors) for member in self._members]
        return self._exclude_holdout_sequences(
            {sample for selection in selections for sample in self._get_joined(selection.samples)},
            sum((selection.excluded_counts for selection in selections), Counter()),
        )

    def describe_common_sequences(self) -> list[str]:
        return [f"{m.path}: {note}" for m in self._members for note in m.describe_common_sequences()]

    def describe_unused_classes(self, classes: ClassMap, training: Sequence[Sample]) -> list[str]:
        notes = super().describe_unused_classes(classes, training)
        for member in self._members:
            for sample in self._get_joined(member.samples[:1]):
                if names := [classes.classes[label] for label in sample.find_unlabeled_classes(classes)]:
                    notes.append(
                        f"Not labeled in {member.path}, so neither background nor scored there: "
                        f"{', '.join(names)}."
                    )
        return notes

    @cached_property
    def _train_and_val(self) -> tuple[TrainingSelection, list[Sample]]:
        """A common sequence follows a predefined split, or else the first member that has it."""
        split, excluded_counts = HoldoutSplit([], []), Counter[str]()
        for member in sorted(self._members, key=lambda member: not member.predefined_val):
            is_splittable = member.predefined_val or (len(member.samples) > 1 and member.default_classes)
            selection, val = member._train_and_val if is_splittable else (member.select_training(), [])
            excluded_counts += selection.excluded_counts
            addition = HoldoutSplit(self._get_joined(selection.samples), self._get_joined(val))
            if member.predefined_val:
                split = HoldoutSplit(split.train + addition.train, split.holdout + addition.holdout)
            else:
                image_count = sum(map(len, (*split, *addition)))
                split = extend_split(split, addition)
                reason = "labeled images next to a held-out block of the same recording"
                excluded_counts[reason] += image_count - sum(map(len, split))
        if not split.holdout:
            raise KerbsightError("no val split: one dataset in `data` needs two or more images, with objects")
        return self._exclude_holdout_sequences(set(split.train), excluded_counts), split.holdout

    def _exclude_holdout_sequences(
        self, train: set[Sample], excluded_counts: Counter[str]
    ) -> TrainingSelection:
        """Return `train` without the sequences of another member's predefined val or test split."""
        leaking: set[Sample] = set()
        for member in self._members:
            holdout = self._get_joined([*member.predefined_val, *member.predefined_splits.get("test", [])])
            sequence_ids = {sample.sequence_id for sample in holdout} - {None}
            candidates = train.difference(self._get_joined(member.samples))
            leaking |= {sample for sample in candidates if sample.sequence_id in sequence_ids}
        reason = "labeled images from a sequence in another dataset's val or test"
        return TrainingSelection(
            [sample for sample in self.samples if sample in train and sample not in leaking],
            excluded_counts + Counter({reason: len(leaking)}),
        )

    def _get_joined(self, member_samples: Iterable[Sample]) -> list[Sample]:
        return [self._joined_samples[sample] for sample in member_samples]

    def _respell(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._spellings[name] for name in names))


def _qualify_sequence_id(sample: Sample, member: Dataset, member_number: int) -> str | None:
    """Return an id that is equal across members only for the same recording."""
    sequence_id = sample.sequence_id
    if sequence_id and sample.temporary_directory:
        # A video frame's id is its video's relative path, which unrelated datasets may both have.
        video_path = (member.path if member.path.is_dir() else member.path.parent) / sequence_id
        if video_path.is_file():
            return f"{video_path.name}:{video_path.stat().st_size}"
    elif not sequence_id or not LOCAL_SEQUENCE_ID.fullmatch(sequence_id):
        return sequence_id
    return f"{member_number}:{sequence_id}"


def _join_spellings(members: Sequence[Dataset]) -> dict[str, str]:
    """Map every class name to its first spelling. Case variants within one member stay distinct."""
    case_variants = set().union(*(find_case_variants(member.numbered_names) for member in members))
    first_spellings: dict[str, str] = {}
    return {
        name: name if name in case_variants else first_spellings.setdefault(name.casefold(), name)
        for member in members
        for name in (*member.numbered_names, *member.name_counts)
    }
