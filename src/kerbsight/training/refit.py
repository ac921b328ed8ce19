"""Refitting the parameters that have no gradient, such as BRPN's SVM."""

import itertools
from typing import TYPE_CHECKING

import torch

from kerbsight.training.hooks import Hook

if TYPE_CHECKING:
    from kerbsight.training.trainer import Trainer

REFIT_COUNT = 4


class RefitHook(Hook):
    """Calls `Detector.fit_non_gradient_parameters` after each quarter of the schedule, and at a stop."""

    def before_fit(self, trainer: Trainer) -> None:
        self._refit_count = int(REFIT_COUNT * trainer.progress)

    @torch.no_grad()
    def after_step(self, trainer: Trainer) -> None:
        due_count = int(REFIT_COUNT * trainer.progress)
        if due_count == self._refit_count and not trainer.should_stop:
            return
        self._refit_count = due_count
        batches = map(trainer.load_batch, itertools.count(trainer.completed_steps))
        interval_steps = round(trainer.completed_steps / max(1, REFIT_COUNT * trainer.progress))
        # Both models get the same values, so the EMA update leaves them unchanged.
        if parameters := trainer.ema_model.fit_non_gradient_parameters(
            batches, trainer.progress, interval_steps
        ):
            for model in (trainer.detector, trainer.ema_model):
                model.load_state_dict(parameters, strict=False)
