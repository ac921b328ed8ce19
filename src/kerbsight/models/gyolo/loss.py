"""Anchors matched by size ratio; CIoU, objectness and class losses."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from kerbsight.config.schema import YoloLossSettings
from kerbsight.models.base import Targets
from kerbsight.models.losses.iou import compute_ciou_loss

MAX_ANCHOR_RATIO = 4.0
"""The maximum ratio of a predicted width or height to its anchor's, and therefore of a match."""
OBJECTNESS_WEIGHTS = {4: 4.0, 8: 4.0, 16: 1.0, 32: 0.4}
"""Loss weights by stride. They compensate for the lower fraction of positives in a high-resolution map."""
REFERENCE_PIXELS = 640 * 640


def decode_boxes(box_logits: Tensor, grid_points: Tensor, anchors: Tensor, stride: int) -> Tensor:
    """Return (..., 4) boxes in input pixels. `grid_points` has the column and row of each cell."""
    offsets = 2 * box_logits.sigmoid()
    centers = (grid_points + offsets[..., :2] - 0.5) * stride
    half_sizes = offsets[..., 2:].square() * (anchors / 2)
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def compute_yolo_losses(
    head_outputs: list[Tensor],
    anchors: Tensor,
    strides: tuple[int, ...],
    targets: Targets,
    settings: YoloLossSettings,
) -> dict[str, Tensor]:
    """Return the "box", "objectness" and "class" losses.

    Each of `head_outputs` is (batch, height, width, anchor_count, 5 + class_count), and `anchors` is
    (level_count, anchor_count, 2) in input pixels.
    """
    objects = targets.drop_ignore_regions()
    anchor_mask = _match_anchors_by_ratio(objects.boxes, anchors)
    class_count = head_outputs[0].shape[-1] - 5
    box_loss = objectness_loss = class_loss = head_outputs[0].new_zeros(())
    for level, (output, stride) in enumerate(zip(head_outputs, strides, strict=True)):
        batch_size, height, width, anchor_count, _ = output.shape
        gt_indices, anchor_indices, grid_points = _assign_grid_cells(
            objects.boxes / stride, anchor_mask[:, level], width, height
        )
        cells = (objects.batch_indices[gt_indices] * height + grid_points[:, 1]) * width + grid_points[:, 0]
        flat_indices = cells * anchor_count + anchor_indices
        predictions = output.flatten(0, 3)
        target_scores = predictions.new_zeros(len(predictions))
        class_mask = None
        if targets.class_masks is not None:
            class_mask = targets.resample_class_masks(batch_size, height, width, stride)
        if len(gt_indices):
            positives = predictions[flat_indices]
            boxes = decode_boxes(positives[:, :4], grid_points, anchors[level, anchor_indices], stride)
            ciou_losses = compute_ciou_loss(boxes, objects.boxes[gt_indices])
            box_loss = box_loss + ciou_losses.mean()
            target_scores.scatter_reduce_(0, flat_indices, 1 - ciou_losses.detach(), "amax")
            class_targets = one_hot(objects.labels[gt_indices], class_count).float()
            class_weights = None if class_mask is None else class_targets.maximum(class_mask[cells])
            class_loss = class_loss + binary_cross_entropy_with_logits(
                positives[:, 5:],
                class_targets,
                class_weights,
                pos_weight=output.new_tensor(settings.cls_positive),
            )
        valid_mask = targets.compute_valid_mask(batch_size, height, width, stride)
        weights = valid_mask.flatten().repeat_interleave(anchor_count)
        weights[flat_indices] = 1
        logits = predictions[:, 4]
        if class_mask is not None:
            class_mask = class_mask.repeat_interleave(anchor_count, dim=0).index_fill(0, flat_indices, True)
            logits = _compute_labeled_objectness(predictions, class_mask)
        positive_weight = output.new_tensor(settings.objectness_positive)
        objectness_loss = objectness_loss + OBJECTNESS_WEIGHTS[stride] * binary_cross_entropy_with_logits(
            logits, target_scores, weights, pos_weight=positive_weight
        )
    # YOLOv5's gains assume three heads, 640 x 640 pixels, 80 classes and a sum over the batch.
    batch_size, height, width = head_outputs[0].shape[:3]
    scale = batch_size * 3 / len(head_outputs)
    objectness_loss = scale * settings.objectness * objectness_loss
    return {
        "box": scale * settings.box * box_loss,
        "objectness": objectness_loss * height * width * strides[0] ** 2 / REFERENCE_PIXELS,
        "class": scale * settings.cls * class_loss * class_count / 80,
    }


def _compute_labeled_objectness(predictions: Tensor, class_mask: Tensor) -> Tensor:
    """Return the logit of "an object of a labeled class" for each row of `predictions`.

    Where a class is unlabeled, a negative may be an object of that class. Its probability is then the top
    detection score of the labeled classes, instead of the class-agnostic objectness.
    """
    objectness = predictions[:, 4]
    scores = objectness.sigmoid() * (predictions[:, 5:].sigmoid() * class_mask).amax(dim=1)
    return torch.where(class_mask.all(dim=1), objectness, scores.logit(eps=1e-6))


def _match_anchors_by_ratio(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Return a (box_count, level_count, anchor_count) mask. A box always matches its nearest anchor."""
    ratios = (boxes[:, 2:] - boxes[:, :2])[:, None, None] / anchors
    max_ratios = torch.maximum(ratios, 1 / ratios).amax(dim=-1)
    return (max_ratios < MAX_ANCHOR_RATIO) | (max_ratios == max_ratios.amin(dim=(1, 2), keepdim=True))


def _assign_grid_cells(
    boxes: Tensor, anchor_mask: Tensor, width: int, height: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the box index, anchor index and grid point of each positive.

    The positives of a box are in the cell that contains its center and in the two nearest neighbors.
    """
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    grid_size = torch.tensor([width, height], device=boxes.device)
    center_cells = torch.minimum(centers.long(), grid_size - 1)
    directions = torch.where(centers - center_cells < 0.5, -1, 1)
    grid_points = center_cells[:, None] + directions[:, None] * grid_size.new_tensor([[0, 0], [1, 0], [0, 1]])
    is_in_bounds = ((grid_points >= 0) & (grid_points < grid_size)).all(dim=-1)
    positive_mask = anchor_mask[:, :, None] & is_in_bounds[:, None, :]
    gt_indices, anchor_indices, neighbor_indices = torch.nonzero(positive_mask, as_tuple=True)
    return gt_indices, anchor_indices, grid_points[gt_indices, neighbor_indices]
