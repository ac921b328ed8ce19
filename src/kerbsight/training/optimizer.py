"""The optimizers of one training run, and their learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kerbsight.config.schema import TrainSettings
from kerbsight.models.base import Detector
from kerbsight.training.muon import Muon

ADAM_BETA2 = 0.99
MUON_MIN_DIMENSION = 16
SHORT_SCHEDULE_EPOCHS = 20
"""A schedule shorter than this shortens its warm-up in proportion."""


class OptimizerGroup:
    def __init__(
        self, detector: Detector, settings: TrainSettings, bfloat16: bool = False, capturable: bool = False
    ) -> None:
        """If `capturable`, the learning rates are tensors, so that a CUDA graph follows the schedule."""
        self._settings, self._capturable = settings, capturable
        self.lr = 0.0
        self.is_momentum_constant = False
        """Whether only the learning rates change in later steps."""
        parameters_by_group = defaultdict(list)
        for name, weight in detector.named_parameters():
            if weight.requires_grad:
                parameters_by_group[_classify_parameter(name, weight), detector.get_lr_factor(name)].append(
                    weight
                )
        groups: list[dict[str, Any]] = [
            {
                "params": weights,
                "lr": weights[0].new_zeros(()) if capturable else 0.0,
                "role": role,
                "lr_factor": factor,
                "weight_decay": settings.weight_decay if role in ("matrix", "filter") else 0.0,
            }
            for (role, factor), weights in parameters_by_group.items()
        ]
        self.optimizers: list[torch.optim.Optimizer] = []
        if settings.optimizer == "sgd":
            self.optimizers.append(torch.optim.SGD(groups, momentum=0.9, nesterov=True, foreach=True))
            return
        if settings.optimizer == "muon":
            self.optimizers.append(Muon([group for group in groups if group["role"] == "matrix"], bfloat16))
            groups = [group for group in groups if group["role"] != "matrix"]
        self.optimizers.append(torch.optim.AdamW(groups, foreach=True, capturable=capturable))

    def update_schedule(self, progress: float, epoch: float) -> None:
        """Apply a warm-up, a constant phase, and a linear or step decay to the final learning rate."""
        settings = self._settings
        warmup_fraction = 1.0
        if settings.warmup_epochs:
            warmup_fraction = min(1.0, max(epoch, progress * SHORT_SCHEDULE_EPOCHS) / settings.warmup_epochs)
        lr_scale = min(1.0, (1 - progress) / settings.decay_share)
        if settings.decay == "step":
            lr_scale = math.floor(lr_scale)
        lr = settings.lr * _interpolate(settings.final_lr_fraction, 1, lr_scale)
        self.lr = warmup_fraction * lr
        momentum = _interpolate(settings.warmup_momentum, settings.momentum, warmup_fraction)
        self.is_momentum_constant = warmup_fraction == 1 or settings.warmup_momentum == settings.momentum
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                initial = settings.warmup_bias_lr if group["role"] == "bias" else 0.0
                group_lr = _interpolate(initial, lr, warmup_fraction) * group["lr_factor"]
                group["lr"] = group["lr"].fill_(group_lr) if self._capturable else group_lr
                if "betas" in group:
                    group["betas"] = (momentum, ADAM_BETA2)
                else:
                    group["momentum"] = momentum

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{optimizer_index}/{parameter_index}/{name}": value
            for optimizer_index, optimizer in enumerate(self.optimizers)
            for parameter_index, values in optimizer.state_dict()["state"].items()
            for name, value in values.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        states: list[dict[int, dict[str, Tensor]]] = [{} for _ in self.optimizers]
        for key, value in state.items():
            optimizer_index, parameter_index, name = key.split("/")
            states[int(optimizer_index)].setdefault(int(parameter_index), {})[name] = value
        for optimizer, optimizer_state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})


def _classify_parameter(name: str, weight: Tensor) -> str:
    if weight.ndim == 1:
        return "bias" if name.endswith("bias") else "gain"
    # Depthwise filters and output layers do not mix many channels, which is what Muon is for.
    is_matrix = min(weight.shape[:2]) >= MUON_MIN_DIMENSION and not name.startswith("head")
    return "matrix" if is_matrix else "filter"


def _interpolate(initial: float, final: float, fraction: float) -> float:
    return initial + (final - initial) * fraction
