"""Task-aligned label assignment, with quality focal and CIoU losses."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from kerbsight.config.schema import KerbLossSettings
from kerbsight.models.base import Targets
from kerbsight.models.losses.iou import compute_aligned_iou, compute_ciou_loss
from kerbsight.structures.class_map import IGNORE_LABEL

CENTER_RADIUS = 3
"""Candidates lie within this many cells of an object's center, so the cost is independent of its size."""
MIN_OBJECT_CELLS, MAX_OBJECT_CELLS = 2.5, 7.0
"""The range of object sizes, in cells, that is assigned to a head. The ranges of adjacent heads overlap."""
MAX_LOG_DISTANCE = 8.0


def decode_boxes(log_distances: Tensor, centers: Tensor, axis: int = -1) -> Tensor:
    """Return (x1, y1, x2, y2) boxes in cells, along `axis`, from log distances to the four edges.

    A distance may be as low as -0.5, so that a box can lie between two cell centers.
    """
    left_top, right_bottom = (log_distances.clamp(max=MAX_LOG_DISTANCE).exp() - 0.5).split(2, axis)
    return torch.cat([centers - left_top, centers + right_bottom], axis)


def compute_quality_focal_loss(logits: Tensor, target_scores: Tensor) -> Tensor:
    """Return the unreduced quality focal loss with beta = 2 (Li et al., 2020).

    Both inputs are (cell_count, class_count). `target_scores` is the IoU of the predicted box for a
    positive, and 0 for a negative.
    """
    cross_entropy = binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
    return cross_entropy * (logits.sigmoid() - target_scores).square()


def compute_kerb_losses(
    head_outputs: list[Tensor], strides: list[int], targets: Targets, settings: KerbLossSettings
) -> dict[str, Tensor]:
    """Return the "class" and "box" losses of (batch, height, width, 4 + class_count) `head_outputs`."""
    sizes = (targets.boxes[:, 2:] - targets.boxes[:, :2]).prod(1).sqrt()
    is_object, labels = targets.labels != IGNORE_LABEL, targets.labels.clamp(min=0)
    class_loss, pred_boxes, gt_boxes, positive_masks = head_outputs[0].new_zeros(()), [], [], []
    for output, stride in zip(head_outputs, strides, strict=True):
        level_mask = is_object & ((sizes > MIN_OBJECT_CELLS * stride) | (stride == strides[0]))
        level_mask &= (sizes < MAX_OBJECT_CELLS * stride) | (stride == strides[-1])
        objects = Targets(targets.boxes / stride, labels, targets.batch_indices)
        if output.is_cpu:  # a GPU is faster with static shapes, so it retains the masked rows
            objects = Targets(*(column[level_mask] for column in objects[:3]))
            level_mask = level_mask[level_mask]
        cells, centers, positive_mask = _assign_targets(
            output.detach(), objects, level_mask, settings.positives
        )
        predictions = output.flatten(0, 2)
        pred_boxes.append(decode_boxes(predictions.index_select(0, cells)[:, :4], centers))
        gt_boxes.append(objects.boxes.repeat_interleave(settings.positives, dim=0))
        positive_masks.append(positive_mask)

        logits = predictions[:, 4:].contiguous()
        flat_indices = cells * logits.shape[1] + objects.labels.repeat_interleave(settings.positives)
        ious = compute_aligned_iou(pred_boxes[-1].detach(), gt_boxes[-1])
        target_scores = torch.zeros_like(logits)
        target_scores.view(-1).index_add_(0, flat_indices, positive_mask * ious)
        batch_size, height, width, _ = output.shape
        valid_mask = targets.compute_valid_mask(batch_size, height, width, stride).flatten()
        weights = valid_mask.index_add(0, cells, positive_mask).clamp(max=1)[:, None]
        if targets.class_masks is not None:
            is_labeled = targets.resample_class_masks(batch_size, height, width, stride)
            weights = weights * (is_labeled | (target_scores > 0))
        class_loss = class_loss + (weights * compute_quality_focal_loss(logits, target_scores)).sum()
    positive_mask = torch.cat(positive_masks)
    box_losses = positive_mask * compute_ciou_loss(torch.cat(pred_boxes), torch.cat(gt_boxes))
    positive_count = positive_mask.sum().clamp(min=settings.positives)
    return {"class": class_loss / positive_count, "box": settings.box * box_losses.sum() / positive_count}


def _assign_targets(
    output: Tensor, objects: Targets, level_mask: Tensor, top_k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Select each object's `top_k` cells by IoU, score and center distance.

    Returns:
        The flat indices of the cells, their centers, and a float mask of the positives among them.
        All have object_count * top_k rows.
    """
    _, height, width, _ = output.shape
    boxes = objects.boxes[:, None]
    gt_centers, half_sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]) / 2
    shifts = torch.arange(-CENTER_RADIUS, CENTER_RADIUS + 1, device=output.device)
    grid_points = gt_centers.long() + torch.cartesian_prod(shifts, shifts)
    xs, ys = grid_points.unbind(-1)
    is_in_bounds = (xs >= 0) & (xs < width) & (ys >= 0) & (ys < height)
    rows = objects.batch_indices[:, None] * height + ys.clamp(0, height - 1)
    cells = rows * width + xs.clamp(0, width - 1)
    centers = grid_points + 0.5
    # The nearest cell center is within half a cell, so every object has a candidate.
    offsets = (centers - gt_centers).abs() / half_sizes.clamp(min=0.5)
    is_candidate = level_mask[:, None] & is_in_bounds & (offsets <= 1).all(-1)

    predictions = output.flatten(0, 2)
    iou = compute_aligned_iou(decode_boxes(predictions[cells, :4], centers), boxes)
    score = predictions[cells, 4 + objects.labels[:, None]].sigmoid()
    alignment_metric = (iou + 0.05) ** 2 * (score + 0.01) ** 0.5 * torch.exp(-offsets.square().sum(-1))
    top = torch.where(is_candidate, alignment_metric.nan_to_num(), -1).topk(top_k, dim=1)

    # A cell that two objects select is assigned to the one that ranks it higher, so both have positives.
    top_cells = cells.gather(1, top.indices).flatten()
    ranks = torch.arange(len(top_cells), device=output.device).view(top_k, len(boxes)).T
    ranks = ranks.masked_fill(top.values < 0, len(top_cells)).flatten()
    min_ranks = torch.full_like(predictions[:, 0], len(top_cells) - 1, dtype=torch.long)
    positive_mask = ranks == min_ranks.scatter_reduce(0, top_cells, ranks, "amin")[top_cells]
    return top_cells, centers.take_along_dim(top.indices[..., None], 1).flatten(0, 1), positive_mask.float()
