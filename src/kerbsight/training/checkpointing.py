"""Starting, saving and resuming the training stages of a run."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from kerbsight.config.schema import Settings
from kerbsight.models.checkpoint import read_weights, save_weights
from kerbsight.models.registry import build_detector
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.storage.run_directory import INITIAL_STAGE, RunDirectory, RunTimer
from kerbsight.structures.sample import Sample
from kerbsight.training import distributed
from kerbsight.training.hooks import Hook
from kerbsight.training.trainer import Trainer
from kerbsight.training.training_data import TrainingData
from kerbsight.training.weight_init import build_with_compatible_weights

CHECKPOINT_INTERVAL_SECONDS = 20.0


@dataclass
class CheckpointHook(Hook):
    """Saves the trainer's state and the run's elapsed time periodically, and when training stops."""

    path: Path
    metadata: ModelMetadata
    timer: RunTimer

    def before_fit(self, trainer: Trainer) -> None:
        self._save_time = time.monotonic()

    def after_step(self, trainer: Trainer) -> None:
        now = time.monotonic()
        if now - self._save_time >= CHECKPOINT_INTERVAL_SECONDS or trainer.should_stop:
            weight_sums = [value.sum().float() for value in trainer.detector.state_dict().values()]
            trainer.require_finite(torch.stack(weight_sums).sum().item(), "a weight")
            save_weights(self.path, trainer.state_dict(), self.metadata)
            self.timer.save_progress()
            self._save_time = now


@dataclass(frozen=True)
class Checkpointer:
    run: RunDirectory
    timer: RunTimer

    def build_trainer(
        self, data: TrainingData, settings: Settings, samples: list[Sample], start_stage: str
    ) -> Trainer:
        """Return a new trainer on `samples`, from the weights of `start_stage` that fit its architecture."""
        weights, metadata = read_weights(self.run.get_checkpoint_path(start_stage))
        if metadata.model == settings.model.model_dump(mode="json"):
            detector = build_detector(settings, len(metadata.classes), weights)
        else:
            detector = build_with_compatible_weights(
                settings, metadata.classes, [*data.images.values()], weights
            )
        stream = (int(start_stage != INITIAL_STAGE), distributed.get_rank())
        return Trainer(
            detector, data.create_batch_loader(settings, samples, stream), settings.train, data.device
        )

    def attach_stage(self, trainer: Trainer, stage: str, metadata: ModelMetadata) -> None:
        """Resume from the checkpoint of `stage`, if there is one, and keep it up to date on rank 0."""
        path = self.run.get_checkpoint_path(stage)
        if path.exists():
            trainer.load_state_dict(read_weights(path)[0])
        distributed.synchronize()  # or rank 0 might write a checkpoint that another rank resumes from
        if distributed.get_rank() == 0:
            trainer.hooks.append(CheckpointHook(path, metadata, self.timer))
