"""The decoded training images of a run, their selection split and their batch loaders."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch

from kerbsight.config.loader import resolve_settings
from kerbsight.config.schema import Settings
from kerbsight.data.dataset import Dataset
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.image_hashes import decode_hashes
from kerbsight.data.loading.augmentation import render_on_cpu
from kerbsight.data.loading.batch_loader import BatchLoader, BatchRenderer
from kerbsight.data.loading.training_images import TrainingImage, load_training_images
from kerbsight.data.splits import HoldoutSplit, split_off_unseen_samples
from kerbsight.storage.model_metadata import ModelMetadata, read_metadata
from kerbsight.storage.run_directory import INITIAL_STAGE, RunDirectory
from kerbsight.structures.sample import Sample
from kerbsight.training import distributed
from kerbsight.training.gpu_renderer import GpuBatchRenderer, fits_in_gpu_memory
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import PathOrPaths


@dataclass(frozen=True)
class TrainingData:
    """`images` have the classes and the input layout of `metadata`. Batches are rendered on `device`."""

    metadata: ModelMetadata
    images: dict[Sample, TrainingImage]
    device: torch.device
    threads: int
    parent_images: str
    """The `ModelMetadata.training_images` of the initial weights. None of them is in a selection set."""
    selection_splits: dict[float, HoldoutSplit] = field(default_factory=dict)

    @classmethod
    def load(
        cls,
        dataset: Dataset,
        metadata: ModelMetadata,
        settings: Settings,
        device: torch.device,
        threads: int,
        parent_images: str,
        max_input_size: int | None,
    ) -> Self:
        """Decode the training split at `max_input_size`, or else at the model's input size."""
        samples, input_size = dataset.get_split("train"), max_input_size or metadata.input_size
        images = load_training_images(
            samples, metadata.class_map, input_size, settings.data.cache_mb, threads, metadata.band
        )
        return cls(metadata, images, device, threads, parent_images)

    @classmethod
    def load_for_worker(
        cls,
        run: RunDirectory,
        paths: PathOrPaths,
        device: torch.device,
        threads: int,
        max_input_size: int | None = None,
    ) -> Self:
        """Load the data at `paths` as the process that owns `run` did."""
        metadata = read_metadata(run.get_checkpoint_path(INITIAL_STAGE))
        dataset, settings = (
            load_dataset(paths).match_split_to([metadata]),
            resolve_settings(run.read_manifest().settings),
        )
        return cls.load(
            dataset, metadata, settings, device, threads, run.read_parent_images(), max_input_size
        )

    def with_model_settings(self, settings: Settings) -> Self:
        """Return the data for the `model` settings, which a search may have changed."""
        input_size = settings.model.input_size or self.metadata.input_size
        update = {"input_size": input_size, "model": settings.model.model_dump(mode="json")}
        metadata = self.metadata.model_copy(update=update)
        images = {sample: image.with_input_size(input_size) for sample, image in self.images.items()}
        is_unchanged = (metadata, images) == (self.metadata, self.images)
        return self if is_unchanged else replace(self, metadata=metadata, images=images)

    def get_selection_split(self, settings: Settings) -> HoldoutSplit:
        """Return the samples that trials train on, and the selection set that scores them."""
        fraction = settings.data.selection_share
        if fraction not in self.selection_splits:
            split = split_off_unseen_samples(
                list(self.images), self.metadata.class_map, fraction, decode_hashes(self.parent_images)
            )
            if not split.holdout:
                raise KerbsightError(
                    "a selection set needs sequences that the initial weights have not trained on, and the "
                    "training split has none; add data, or choose a `model` that has not trained on all of it"
                )
            if not all(any((self.images[sample].labels >= 0).any() for sample in subset) for subset in split):
                raise KerbsightError(
                    "a selection set needs objects in at least two sequences of the training split"
                )
            self.selection_splits[fraction] = split
        return self.selection_splits[fraction]

    def get_final_samples(self, settings: Settings) -> list[Sample]:
        """Return the samples that the final model trains on."""
        return (
            self.get_selection_split(settings).train
            if settings.data.hold_out_selection
            else list(self.images)
        )

    def create_batch_loader(
        self, settings: Settings, samples: list[Sample], stream: tuple[int, ...]
    ) -> BatchLoader:
        images, world_size = [self.images[sample] for sample in samples], distributed.get_world_size()
        return BatchLoader(images, settings, stream, world_size, self._renderer, self.metadata.classes)

    @cached_property
    def _renderer(self) -> BatchRenderer:
        images = list(self.images.values())
        return (
            GpuBatchRenderer(images, self.device)
            if fits_in_gpu_memory(images, self.device)
            else render_on_cpu
        )
