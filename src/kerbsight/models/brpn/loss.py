"""The RPN and RoI head losses. Equation numbers refer to the BRPN paper."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, huber_loss, one_hot
from torchvision.ops import box_area, box_iou

from kerbsight.config.schema import BrpnLossSettings
from kerbsight.models.base import Targets
from kerbsight.models.brpn.proposals import BOX_CODER, RpnOutputs
from kerbsight.models.losses.iou import clamp_min_size, compute_aligned_iou, compute_intersection_area
from kerbsight.structures.boxes import exceeds_ignore_ioa
from kerbsight.structures.class_map import IGNORE_LABEL

POSITIVE_IOU, NEGATIVE_IOU, ROI_POSITIVE_IOU = 0.6, 0.3, 0.5
MIN_BOX_SIZE = 0.1
MASKED_LOGIT = -1e4
UNLABELED_OBJECT_PROBABILITY = 0.5
REFERENCE_ANCHOR_COUNT = 256
"""The per-image normalizer of the objectness loss, which is independent of `loss.anchors`."""


def compute_weighted_cross_entropy(logits: Tensor, is_object: Tensor, settings: BrpnLossSettings) -> Tensor:
    """Return the unreduced loss of Eq. 6, for float targets `is_object`.

    The paper's text weights negatives up and positives down. The published signs do the opposite.
    """
    sign = (2 * is_object - 1) * (1 if settings.printed_signs else -1)
    losses = binary_cross_entropy_with_logits(logits, is_object, reduction="none")
    return torch.exp(settings.eta * sign * logits.sigmoid()) * losses


def compute_scaled_huber_loss(errors: Tensor, settings: BrpnLossSettings) -> Tensor:
    """Return the unreduced loss of Eq. 9: 2 * theta times the Huber loss with delta = lam."""
    if not settings.lam:
        return 0 * errors
    return 2 * settings.theta * huber_loss(errors, torch.zeros_like(errors), "none", settings.lam)


def compute_rpn_losses(
    outputs: RpnOutputs, anchors: Tensor, valid_mask: Tensor, targets: Targets, settings: BrpnLossSettings
) -> dict[str, Tensor]:
    """Return the "objectness" and "box" losses.

    `anchors` is (anchor_count, 4). `valid_mask` is (batch, anchor_count), and 0 in ignore regions.
    """
    objects, logits = targets.drop_ignore_regions(), outputs.logits
    ious = box_iou(objects.boxes, anchors)
    # An object's best anchor is assigned to it at any IoU, with priority over other objects.
    ious[torch.arange(len(ious)), ious.argmax(dim=1)] += 1
    batch_indices = objects.batch_indices[:, None].expand_as(ious)
    max_ious = torch.zeros_like(logits).scatter_reduce(0, batch_indices, ious, "amax")
    is_match = (ious >= POSITIVE_IOU) & (ious == max_ious[objects.batch_indices])
    gt_indices, anchor_indices = torch.nonzero(is_match, as_tuple=True)

    # The expected loss of random negative sampling, which has lower variance and needs no generator.
    weights = valid_mask * (max_ious < NEGATIVE_IOU) * min(1, settings.anchors / logits.shape[1])
    is_object = (max_ious >= POSITIVE_IOU).float()
    loss_sum = (compute_weighted_cross_entropy(logits, is_object, settings) * (weights + is_object)).sum()
    target_offsets = _encode_offsets(objects.boxes[gt_indices], anchors[anchor_indices])
    errors = outputs.offsets[objects.batch_indices[gt_indices], anchor_indices] - target_offsets
    return {
        "objectness": settings.objectness * loss_sum / (REFERENCE_ANCHOR_COUNT * len(logits)),
        "box": settings.box * compute_scaled_huber_loss(errors, settings).sum() / max(1, len(errors)),
    }


def compute_roi_losses(
    outputs: Tensor, rois: Tensor, valid_mask: Tensor, targets: Targets, settings: BrpnLossSettings
) -> dict[str, Tensor]:
    """Return the "class" and "refined_box" losses.

    For each of `rois`, `outputs` has 4 offsets, the background logit and the class logits, and
    `valid_mask` is False if it is padding.
    """
    objects, boxes = targets.drop_ignore_regions(), rois[:, 1:]
    ious, gt_indices = match_rois(rois, objects)
    is_object = valid_mask & (ious >= ROI_POSITIVE_IOU)
    gt_indices = gt_indices[is_object]
    gt_boxes, gt_labels = objects.boxes[gt_indices], objects.labels[gt_indices]
    labels = torch.zeros_like(ious, dtype=torch.long).masked_scatter(is_object, gt_labels + 1)
    loss_mask = is_object | (valid_mask & ~is_in_ignore_region(rois, targets))
    errors = outputs[is_object, :4] - _encode_offsets(gt_boxes, boxes[is_object])
    target_scores = one_hot(labels, outputs.shape[1] - 4).float()
    if settings.iou_scores:
        refined_boxes = BOX_CODER.decode_single(outputs[is_object, :4].detach(), boxes[is_object])
        target_scores[is_object] *= compute_aligned_iou(refined_boxes, gt_boxes)[:, None]
        target_scores[:, 0] = 1 - target_scores[:, 1:].sum(dim=1)
    logits = outputs[:, 4:]
    if targets.class_masks is not None:
        # A negative may be an object of an unlabeled class, so those classes count toward the background.
        is_labeled = _get_roi_class_mask(rois, targets) | (target_scores[:, 1:] > 0)
        unlabeled_logits = logits[:, 1:].masked_fill(is_labeled, MASKED_LOGIT)
        background_logits = torch.cat([logits[:, :1], unlabeled_logits], dim=1).logsumexp(1, keepdim=True)
        logits = torch.cat([background_logits, logits[:, 1:].masked_fill(~is_labeled, MASKED_LOGIT)], dim=1)
    class_losses = cross_entropy(logits, target_scores, reduction="none")
    return {
        "class": settings.cls * (class_losses * loss_mask).mean(),
        "refined_box": settings.box * compute_scaled_huber_loss(errors, settings).sum() / max(1, len(errors)),
    }


def match_rois(rois: Tensor, objects: Targets) -> tuple[Tensor, Tensor]:
    """Return each RoI's maximum IoU with an object in the same image, and the index of that object."""
    ious = box_iou(rois[:, 1:], objects.boxes) * (rois[:, :1] == objects.batch_indices)
    return tuple(torch.nn.functional.pad(ious, (0, 1)).max(dim=1))  # type: ignore[return-value]


def is_in_ignore_region(rois: Tensor, targets: Targets) -> Tensor:
    """Return whether each RoI is covered by an ignore region of its image. Any region covers an empty RoI."""
    intersections = compute_intersection_area(rois[:, None, 1:], targets.boxes)
    areas = box_area(rois[:, 1:])[:, None]
    is_covered = exceeds_ignore_ioa(intersections, areas) | (areas == 0)
    return (is_covered & (rois[:, :1] == targets.batch_indices) & (targets.labels == IGNORE_LABEL)).any(dim=1)


def ignore_unlabeled_objects(outputs: Tensor, rois: Tensor, targets: Targets) -> Targets:
    """Return `targets` plus an ignore region for each RoI that `outputs` assigns to an unlabeled class.

    The first stage is class-agnostic, so it would otherwise learn such objects as background.
    """
    probabilities = outputs[:, 4:].detach().softmax(dim=1)[:, 1:] * ~_get_roi_class_mask(rois, targets)
    regions = rois[probabilities.sum(dim=1) > UNLABELED_OBJECT_PROBABILITY]
    return Targets(
        torch.cat([targets.boxes, regions[:, 1:]]),
        torch.cat([targets.labels, targets.labels.new_full((len(regions),), IGNORE_LABEL)]),
        torch.cat([targets.batch_indices, regions[:, 0].long()]),
    )


def _get_roi_class_mask(rois: Tensor, targets: Targets) -> Tensor:
    return targets.get_class_mask(rois[:, 0].long(), *((rois[:, 1:3] + rois[:, 3:]) / 2).unbind(1))


def _encode_offsets(gt_boxes: Tensor, boxes: Tensor) -> Tensor:
    return BOX_CODER.encode_single(
        clamp_min_size(gt_boxes, MIN_BOX_SIZE), clamp_min_size(boxes, MIN_BOX_SIZE)
    )
