"""Data parallelism between the CPU threads of one process: each half of a batch has half of the threads.

The operators of a small network are too short to be split efficiently between threads.
"""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from kerbsight.models.base import Targets
from kerbsight.models.runtime import set_thread_count

MIN_SHARD_SIZE = 12
"""Batch normalization computes its statistics within a shard."""

type BackwardPass = Callable[[nn.Module, Tensor, Targets, float], dict[str, Tensor]]
"""Takes a loss module, a batch and its weight. Accumulates the gradients, and returns the loss terms."""


def can_shard_batch(batch_size: int) -> bool:
    return torch.get_num_threads() % 2 == 0 and batch_size >= 2 * MIN_SHARD_SIZE


class ShardedBackward:
    """Runs the forward and backward passes of a batch's two halves concurrently.

    The shards add their gradients in any order, so a third would make the sum nondeterministic. The replica
    of `loss_module` shares its parameters. It retains the first shard's running statistics.
    """

    def __init__(self, loss_module: nn.Module) -> None:
        shared_parameters = {id(weight): weight for weight in loss_module.parameters()}
        self._modules = (loss_module, copy.deepcopy(loss_module, shared_parameters))
        self._executor = ThreadPoolExecutor(
            2, initializer=_set_local_thread_count, initargs=(torch.get_num_threads() // 2,)
        )

    def __call__(self, run_backward: BackwardPass, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Accumulate the gradient of the shards' mean loss, and return the mean of each loss term."""
        middle = len(images) // 2
        futures = [
            self._executor.submit(
                run_backward, module, images[start:end], targets.slice_batch(start, end), 0.5
            )
            for module, (start, end) in zip(self._modules, [(0, middle), (middle, len(images))], strict=True)
        ]
        first, second = (future.result() for future in futures)
        return {name: (first[name] + second[name]) / 2 for name in first}


def _set_local_thread_count(threads: int) -> None:
    torch.get_num_threads()  # runs torch's lazy initialization of this thread, which would reset the count
    set_thread_count(threads)
