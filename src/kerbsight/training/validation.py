"""The validation curve of a training run, and the best weights on it."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from kerbsight.callbacks import Callback
from kerbsight.data.dataset import subsample_evenly
from kerbsight.evaluation.bootstrap import compute_gain_interval
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.predictor_evaluation import evaluate_predictor
from kerbsight.evaluation.protocols.registry import SELECTION_PROTOCOL
from kerbsight.inference.backends.pytorch import TorchBackend
from kerbsight.inference.predictor import Predictor
from kerbsight.models.base import Detector
from kerbsight.models.checkpoint import add_prefix, select_prefix
from kerbsight.models.registry import TRAINING_STATE_PREFIX, StateDict
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures.sample import Sample
from kerbsight.training.hooks import Hook
from kerbsight.training.trainer import Trainer

CHECK_COUNT = 5
TRAINING_SAMPLES_PER_IMAGE = 80
"""A check scores one image for this many training samples between checks: about 3% of the time."""
MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 8, 200
STATE_PREFIX = TRAINING_STATE_PREFIX + "validation/"


class ValidationHook(Hook):
    """Scores `ema_model` on a fixed subset of `samples`, initially and after each fifth of the schedule.

    `curve` has the lists `epoch` and `map`. The subset's size follows from the run's length.
    """

    def __init__(
        self,
        ema_model: Detector,
        samples: list[Sample],
        metadata: ModelMetadata,
        batch_size: int,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.curve: dict[str, list[float]] = {"epoch": [], "map": []}
        self._ema_model, self._best_model = ema_model, copy.deepcopy(ema_model)
        self._samples, self._metadata = samples, metadata
        self._batch_size, self._callbacks = batch_size, callbacks
        self._image_count = self._completed_checks = 0

    def after_step(self, trainer: Trainer) -> None:
        due_checks = int(CHECK_COUNT * trainer.progress)
        if due_checks <= self._completed_checks:
            return
        self._completed_checks = due_checks
        if not self._image_count:
            samples_per_check = trainer.completed_steps * self._batch_size // due_checks
            image_count = min(samples_per_check // TRAINING_SAMPLES_PER_IMAGE, MAX_IMAGE_COUNT)
            if image_count < MIN_IMAGE_COUNT and due_checks < CHECK_COUNT:
                return
            self._image_count = max(image_count, MIN_IMAGE_COUNT)
            self._record_score(0, 0.0, self.compute_map(self._best_model, self._samples))
        score = self.compute_map(self._ema_model, self._samples)
        if score >= max(self.curve["map"]):
            self._best_model.load_state_dict(self._ema_model.state_dict())
        self._record_score(trainer.completed_steps, trainer.completed_epochs, score)

    def compute_map(self, model: Detector, samples: list[Sample]) -> float:
        """Score as many of `samples` as each point of the curve does."""
        subset = subsample_evenly(samples, self._image_count or MIN_IMAGE_COUNT)
        return self._evaluate_model(model, subset).metrics["map"]

    def select_model(self) -> tuple[Detector, float | None]:
        """Return the final model, or the best earlier one and its epoch if that is significantly better.

        The paired bootstrap must show that on the curve's subset, and then on all of `samples`.
        """
        scores = self.curve["map"]
        if not scores or scores[-1] >= max(scores):
            return self._ema_model, None
        for samples in (subsample_evenly(self._samples, self._image_count), self._samples):
            best, final = (
                self._evaluate_model(model, samples) for model in (self._best_model, self._ema_model)
            )
            lower_bound, _ = compute_gain_interval(best, final)
            if lower_bound <= 0:
                return self._ema_model, None
        return self._best_model, max(zip(scores, self.curve["epoch"], strict=True))[1]

    def state_dict(self) -> dict[str, Tensor]:
        state = {
            "counts": torch.tensor([self._image_count, self._completed_checks]),
            **{f"curve/{name}": torch.tensor(row, dtype=torch.float64) for name, row in self.curve.items()},
            **add_prefix(self._best_model.state_dict(), "best/"),
        }
        return add_prefix(state, STATE_PREFIX)

    def load_state_dict(self, state: StateDict) -> None:
        if state := select_prefix(state, STATE_PREFIX):  # absent before run format 4
            self._image_count, self._completed_checks = state["counts"].tolist()
            self.curve = {name: values.tolist() for name, values in select_prefix(state, "curve/").items()}
            self._best_model.load_state_dict(select_prefix(state, "best/"))

    def _record_score(self, step: int, epoch: float, score: float) -> None:
        self.curve["epoch"].append(epoch)
        self.curve["map"].append(score)
        for callback in self._callbacks:
            callback.on_validation_end(step, score)

    def _evaluate_model(self, model: Detector, samples: list[Sample]) -> Evaluation:
        predictor = Predictor(TorchBackend(model, next(model.parameters()).device), self._metadata)
        return evaluate_predictor(predictor, samples, SELECTION_PROTOCOL)
