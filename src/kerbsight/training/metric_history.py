"""The learning curves of one training run."""

from collections import Counter
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kerbsight.models.checkpoint import add_prefix, select_prefix
from kerbsight.models.registry import TRAINING_STATE_PREFIX, StateDict
from kerbsight.training.hooks import Hook

if TYPE_CHECKING:
    from kerbsight.training.trainer import Trainer

MAX_POINT_COUNT = 100
STATE_PREFIX = TRAINING_STATE_PREFIX + "curves/"


class MetricHistory(Hook):
    """`series` has lists of equal length: `epoch`, `lr`, and each loss term's mean since the last point."""

    def __init__(self) -> None:
        self.series: dict[str, list[float]] = {}
        self.loss = 0.0
        self._loss_sums: Counter[str] = Counter()
        self._step_count = 0
        self._next_progress = 0.0

    def after_step(self, trainer: Trainer) -> None:
        self._loss_sums.update(trainer.losses)
        self._step_count += 1
        if trainer.progress >= self._next_progress:
            means = {name: total / self._step_count for name, total in self._loss_sums.items()}
            for name, value in {"epoch": trainer.completed_epochs, "lr": trainer.lr, **means}.items():
                self.series.setdefault(name, []).append(value)
            self.loss, self._loss_sums, self._step_count = sum(means.values()), Counter(), 0
            self._next_progress = min(1, trainer.progress + 1 / MAX_POINT_COUNT)

    def state_dict(self) -> dict[str, Tensor]:
        return add_prefix({name: torch.tensor(values) for name, values in self.series.items()}, STATE_PREFIX)

    def load_state_dict(self, state: StateDict) -> None:
        self.series = {name: values.tolist() for name, values in select_prefix(state, STATE_PREFIX).items()}
