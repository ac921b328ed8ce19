"""Distributed data-parallel (DDP) training under torchrun. In a single process, each call is a no-op."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from kerbsight.models.base import Detector, Targets
from kerbsight.utils.concurrency import is_under_torchrun


@contextmanager
def init_distributed(device: torch.device) -> Iterator[torch.device]:
    """Join the process group, and yield this rank's device."""
    if not is_under_torchrun():
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        distributed.destroy_process_group()


def get_rank() -> int:
    """Return this process's rank. Only rank 0 writes files, evaluates and reads the timer."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def broadcast_object(value: Any = None) -> Any:
    """Return rank 0's `value`. Every rank must call this."""
    values = [value]
    if get_world_size() > 1:
        distributed.broadcast_object_list(values, src=0, device=torch.device("cpu"))
    return values[0]


def synchronize() -> None:
    if get_world_size() > 1:
        distributed.all_reduce(torch.zeros(1))


def wrap_ddp(detector: Detector) -> nn.Module:
    """Return a module from images and targets to loss terms, whose gradients are averaged over the ranks."""
    return DistributedDataParallel(_LossModule(detector)) if get_world_size() > 1 else _LossModule(detector)


class _LossModule(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor, *targets: Any) -> dict[str, Tensor]:
        return self.detector.compute_losses(images, Targets(*targets))
