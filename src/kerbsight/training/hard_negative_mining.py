"""Hard-negative mining: running the EMA model over whole training images to find its false positives."""

import itertools
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kerbsight.data.loading.hard_negatives import HardNegativePool, select_hard_negatives
from kerbsight.inference.preprocessing import pad_images
from kerbsight.models.registry import TRAINING_STATE_PREFIX, StateDict
from kerbsight.training.hooks import Hook

if TYPE_CHECKING:
    from kerbsight.training.trainer import Trainer

MINING_BATCH_SIZES = {"cpu": 4, "cuda": 16}
STATE_KEY = TRAINING_STATE_PREFIX + "false_alarms"


class HardNegativeMiningHook(Hook):
    """Refreshes the `pool` that the crop sampler draws hard negatives from."""

    def __init__(self, pool: HardNegativePool) -> None:
        self._pool = pool

    @torch.no_grad()
    def after_optimizer_step(self, trainer: Trainer) -> None:
        if not (scheduled_indices := self._pool.get_scheduled_indices(trainer.completed_steps)):
            return
        scored_boxes = self._pool.scored_boxes.copy()
        batch_size = MINING_BATCH_SIZES[trainer.device.type]
        for indices in itertools.batched(scheduled_indices, batch_size, strict=False):
            images = [self._pool.images[index] for index in indices]
            batch = torch.from_numpy(pad_images([image.load_pixels() for image in images]))
            with trainer.autocast():
                outputs = trainer.ema_model(batch.to(trainer.device))
            boxes, scores = (output.float().cpu().numpy() for output in outputs)
            scored_boxes[np.array(indices)] = list(
                map(select_hard_negatives, images, boxes, scores, strict=True)
            )
        self._pool.set_scored_boxes(scored_boxes)

    def state_dict(self) -> dict[str, Tensor]:
        return {STATE_KEY: torch.from_numpy(self._pool.scored_boxes)}

    def load_state_dict(self, state: StateDict) -> None:
        # A run of an earlier format may have had another image count. Its mining then starts again.
        if len(state[STATE_KEY]) == len(self._pool.scored_boxes):
            self._pool.set_scored_boxes(state[STATE_KEY].numpy())
