"""The CIoU loss, and differentiable geometry of (x1, y1, x2, y2) boxes."""

import math

import torch
from torch import Tensor

MIN_BOX_SIZE, EPSILON = 0.01, 1e-9


def compute_ciou_loss(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """Return 1 - CIoU (Zheng et al., 2020) for each pair of rows of two (n, 4) tensors.

    torchvision's implementation synchronizes with the host, so a CUDA graph cannot capture it.
    """
    boxes, gt_boxes = clamp_min_size(boxes, MIN_BOX_SIZE), clamp_min_size(gt_boxes, MIN_BOX_SIZE)
    iou_loss = 1 - compute_aligned_iou(boxes, gt_boxes)
    (starts, ends), (gt_starts, gt_ends) = boxes.split(2, -1), gt_boxes.split(2, -1)
    center_offset = (starts + ends - gt_starts - gt_ends) / 2
    enclosing_size = ends.maximum(gt_ends) - starts.minimum(gt_starts)
    angle, gt_angle = torch.atan2(*(ends - starts).unbind(-1)), torch.atan2(*(gt_ends - gt_starts).unbind(-1))
    v = (2 / math.pi * (angle - gt_angle)).square()
    alpha = (v / (iou_loss + v + EPSILON)).detach()
    return iou_loss + center_offset.square().sum(-1) / enclosing_size.square().sum(-1) + alpha * v


def clamp_min_size(boxes: Tensor, min_size: float) -> Tensor:
    """Return (n, 4) `boxes` with width and height >= `min_size`, with a straight-through gradient."""
    padding = (boxes[:, :2] + min_size - boxes[:, 2:]).clamp(min=0).detach()
    return torch.cat([boxes[:, :2], boxes[:, 2:] + padding], dim=1)


def compute_intersection_area(first: Tensor, second: Tensor) -> Tensor:
    """Return the elementwise intersection area of two broadcastable (..., 4) tensors."""
    overlap = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    return _compute_area(overlap)


def compute_aligned_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the elementwise IoU of two broadcastable (..., 4) tensors."""
    intersection = compute_intersection_area(first, second)
    area_sum = _compute_area(first[..., 2:] - first[..., :2]) + _compute_area(
        second[..., 2:] - second[..., :2]
    )
    return intersection / (area_sum - intersection + EPSILON)


def _compute_area(sizes: Tensor) -> Tensor:
    return torch.mul(*sizes.clamp(min=0).unbind(-1))  # the gradient of `prod` synchronizes with the host
