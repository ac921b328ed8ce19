"""The training loop and the optimizer step, for every model."""

import math
import time
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from kerbsight.config.schema import TrainSettings
from kerbsight.data.loading.batch_loader import Batch, BatchLoader
from kerbsight.models.base import Detector, Targets
from kerbsight.models.checkpoint import add_prefix, select_prefix
from kerbsight.models.mixed_precision import exclude_convs_from_autocast, select_autocast_dtype
from kerbsight.models.registry import TRAINING_STATE_PREFIX, StateDict
from kerbsight.models.runtime import move_to_device
from kerbsight.training import distributed
from kerbsight.training.batch_sharding import ShardedBackward, can_shard_batch
from kerbsight.training.cuda_graph import CudaGraphStep
from kerbsight.training.ema import EmaHook
from kerbsight.training.hard_negative_mining import HardNegativeMiningHook
from kerbsight.training.hooks import Hook
from kerbsight.training.metric_history import MetricHistory
from kerbsight.training.optimizer import OptimizerGroup
from kerbsight.training.refit import RefitHook
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.progress import ProgressCallback, ignore_progress

MAX_GRADIENT_NORM = 10.0
SCALER_STATE_KEYS = ("scale", "_growth_tracker")
"""The entries of `GradScaler.state_dict` that change during training."""


class DivergenceError(KerbsightError):
    """The loss or a weight is not finite."""


@dataclass(frozen=True)
class TrainingBudget:
    """The schedule is fitted to whichever of `max_steps` and `timeout_seconds` ends first."""

    max_steps: float = math.inf
    """Counted from step 0."""
    timeout_seconds: float = math.inf
    """Counted from the start of `Trainer.fit`."""
    stop_step: float = math.inf
    """Training pauses after this step, wherever the schedule is."""


def convert_to_tensors(batch: Batch, device: torch.device) -> tuple[Tensor, Targets]:
    images, *targets = (
        torch.as_tensor(column).to(device, non_blocking=True) for column in batch if column is not None
    )
    return images, Targets(*targets)


class Trainer:
    """Trains `detector` on `batch_loader`. The result is `ema_model`; `hooks` may be extended."""

    def __init__(
        self, detector: Detector, batch_loader: BatchLoader, settings: TrainSettings, device: torch.device
    ) -> None:
        self.detector, self.device = move_to_device(detector, device).train(), device
        ema = EmaHook(self.detector, settings.average)
        self.ema_model, self.metric_history = ema.model, MetricHistory()
        self.hooks: list[Hook] = [ema, RefitHook(), self.metric_history]
        if batch_loader.hard_negatives:
            self.hooks.append(HardNegativeMiningHook(batch_loader.hard_negatives))
        self.steps_per_epoch = batch_loader.steps_per_epoch
        self.completed_steps = 0
        self.progress = 0.0
        """The completed fraction of the schedule."""
        self.losses: dict[str, float] = {}
        """The last step's loss terms."""
        self._batch_loader, self._budget = batch_loader, TrainingBudget()
        self._autocast_dtype = select_autocast_dtype(device, settings.mixed_on_cpu)
        if self._autocast_dtype and device.type == "cpu":
            exclude_convs_from_autocast(self.detector)
        self._loss_module = distributed.wrap_ddp(self.detector)
        self._loss_scale = (settings.nominal_batch or settings.batch) / settings.batch
        is_bfloat16 = self._autocast_dtype == torch.bfloat16
        # GradScaler, DDP and torch's SGD each synchronize with the host, which a CUDA graph cannot capture.
        self._use_cuda_graph = (
            device.type == "cuda"
            and detector.supports_cuda_graph
            and is_bfloat16
            and distributed.get_world_size() == 1
            and settings.optimizer != "sgd"
        )
        self._cuda_graph_step = CudaGraphStep()
        self._allow_sharding = (
            device.type == "cpu" and detector.supports_batch_sharding and distributed.get_world_size() == 1
        )
        self._optimizers = OptimizerGroup(self.detector, settings, is_bfloat16, self._use_cuda_graph)
        self._trainable_parameters = [weight for weight in self.detector.parameters() if weight.requires_grad]
        self._scaler = torch.GradScaler(device.type, enabled=self._autocast_dtype == torch.float16)

    @property
    def completed_epochs(self) -> float:
        return self.completed_steps / self.steps_per_epoch

    @property
    def lr(self) -> float:
        return self._optimizers.lr

    @property
    def should_stop(self) -> bool:
        return self.progress == 1 or self.completed_steps >= self._budget.stop_step

    def fit(self, budget: TrainingBudget, on_progress: ProgressCallback = ignore_progress) -> None:
        """Run the rest of the schedule within `budget`."""
        self._budget, start_time, start_progress = budget, time.monotonic(), self.progress
        for hook in self.hooks:
            hook.before_fit(self)
        batch = self._batch_loader.get_batch(self.completed_steps)
        while not self.should_stop:
            batch = self._run_step(batch)
            time_fraction = (time.monotonic() - start_time) / max(budget.timeout_seconds, 1e-9)
            time_progress = start_progress + (1 - start_progress) * time_fraction
            step_progress = self.completed_steps / budget.max_steps
            self.progress = distributed.broadcast_object(min(1.0, max(step_progress, time_progress)))
            for hook in self.hooks:
                hook.after_step(self)
            on_progress(
                self.progress, f"epoch {self.completed_epochs:.1f}, loss {self.metric_history.loss:.3f}"
            )

    def load_batch(self, step: int) -> tuple[Tensor, Targets]:
        """Return the batch of `step` on the training device."""
        return convert_to_tensors(self._batch_loader.get_batch(step), self.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(
            self.device.type, self._autocast_dtype, enabled=self._autocast_dtype is not None
        )

    def require_finite(self, value: float, description: str) -> None:
        if not math.isfinite(value):
            raise DivergenceError(
                f"training stopped at step {self.completed_steps}: "
                f"{description} is not finite; lower train.lr"
            )

    def state_dict(self) -> dict[str, Tensor]:
        """Return a checkpoint: the EMA weights, and under TRAINING_STATE_PREFIX all that resuming needs."""
        scaler_state = self._scaler.state_dict()
        own_state = {
            "position": torch.tensor([self.completed_steps, self.progress], dtype=torch.float64),
            **add_prefix(self.detector.state_dict(), "live/"),
            **add_prefix(self._optimizers.state_dict(), "optimizer/"),
            **{f"scaler/{key}": torch.tensor(scaler_state[key]) for key in SCALER_STATE_KEYS if scaler_state},
        }
        hook_state = {key: value for hook in self.hooks for key, value in hook.state_dict().items()}
        return add_prefix(own_state, TRAINING_STATE_PREFIX) | hook_state

    def load_state_dict(self, state: StateDict) -> None:
        for hook in self.hooks:
            hook.load_state_dict(state)
        state = select_prefix(state, TRAINING_STATE_PREFIX)
        self.detector.load_state_dict(select_prefix(state, "live/"))
        self._optimizers.load_state_dict(select_prefix(state, "optimizer/"))
        # Only float16 training has this state, and a run may resume on a device with another precision.
        scaler_state = {key: value.item() for key, value in select_prefix(state, "scaler/").items()}
        self._scaler.load_state_dict(self._scaler.state_dict() | scaler_state)
        completed_steps, self.progress = state["position"].tolist()
        self.completed_steps = int(completed_steps)

    @cached_property
    def _sharded_backward(self) -> ShardedBackward:
        return ShardedBackward(self._loss_module)

    def _run_step(self, batch: Batch) -> Batch:
        """Train on `batch`, and return the next one."""
        inputs = convert_to_tensors(batch, self.device)
        self.completed_steps += 1
        self._optimizers.update_schedule(self.progress, self.completed_epochs)
        if self._use_cuda_graph and self._optimizers.is_momentum_constant:
            losses = self._cuda_graph_step(self._run_optimizer_step, *inputs)
        else:
            losses = self._run_optimizer_step(*inputs)
        for hook in self.hooks:
            hook.after_optimizer_step(self)
        # Sampling overlaps with the GPU's work. A loader thread would only contend for the GIL.
        next_batch = self._batch_loader.get_batch(self.completed_steps)
        self.losses = dict(zip(losses, torch.stack(list(losses.values())).tolist(), strict=True))
        self.require_finite(sum(self.losses.values()), "the loss")
        return next_batch

    def _run_optimizer_step(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        if self._allow_sharding and can_shard_batch(len(images)):
            losses = self._sharded_backward(self._run_backward, images, targets)
        else:
            losses = self._run_backward(self._loss_module, images, targets)
        for optimizer in self._optimizers.optimizers:
            self._scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(self._trainable_parameters, MAX_GRADIENT_NORM, foreach=True)
        for optimizer in self._optimizers.optimizers:
            self._scaler.step(optimizer)
            optimizer.zero_grad()
        self._scaler.update()
        return losses

    def _run_backward(
        self, loss_module: nn.Module, images: Tensor, targets: Targets, weight: float = 1
    ) -> dict[str, Tensor]:
        with self.autocast():
            losses = loss_module(images, *targets)
        self._scaler.scale(weight * self._loss_scale * torch.stack(list(losses.values())).sum()).backward()
        return {name: value.detach() for name, value in losses.items()}
