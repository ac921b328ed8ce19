"""The exponential moving average (EMA) of a model's weights."""

import copy
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from kerbsight.models.base import Detector
from kerbsight.models.registry import StateDict
from kerbsight.training.hooks import Hook

if TYPE_CHECKING:
    from kerbsight.training.trainer import Trainer


class EmaHook(Hook):
    """Keeps `model` at the EMA of `detector`. Its keys have no prefix, so a checkpoint is a model file."""

    def __init__(self, detector: Detector, max_decay: float) -> None:
        self.model = copy.deepcopy(detector).eval()
        self._max_decay = max_decay
        self._ema_tensors, self._live_tensors = (
            [value for value in model.state_dict().values() if torch.is_floating_point(value)]
            for model in (self.model, detector)
        )

    def after_optimizer_step(self, trainer: Trainer) -> None:
        # The decay warms up, so that the initial weights do not dominate a short run.
        decay = min(self._max_decay, (trainer.completed_steps - 1) / (trainer.completed_steps + 15))
        get_ema_multi_avg_fn(decay)(self._ema_tensors, self._live_tensors, None)

    def state_dict(self) -> dict[str, Tensor]:
        return self.model.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self.model.load_state_dict({name: state[name] for name in self.model.state_dict()})
