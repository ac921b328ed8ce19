"""Running a detector in PyTorch."""

import torch

from kerbsight.models.base import Detector
from kerbsight.models.runtime import move_to_device
from kerbsight.utils.arrays import Array


class TorchBackend:
    """Runs `detector` in eval mode on `device`."""

    def __init__(self, detector: Detector, device: torch.device) -> None:
        self._detector = move_to_device(detector, device).eval()
        self._device = device

    @torch.inference_mode()
    def __call__(self, images: Array) -> tuple[Array, Array]:
        boxes, scores = self._detector(torch.from_numpy(images).to(self._device))
        return boxes.cpu().numpy(), scores.cpu().numpy()

    def create_parallel_backend(self, image_count: int) -> tuple[TorchBackend, int]:
        return self, 0
