"""The region proposal network (RPN)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import batched_nms

from kerbsight.config.schema import BrpnModelSettings
from kerbsight.models.base import make_grid_points
from kerbsight.models.brpn.fusion import make_spatial_block
from kerbsight.models.brpn.svm import Svm
from kerbsight.models.mixed_precision import Float32Conv2d

ANCHORS_PER_CELL, EMBEDDING_SIZE = 9, 16
BOX_CODER = BoxCoder((10.0, 10.0, 5.0, 5.0))
PRIOR_SCORE = 0.02
PADDING_SCORE = -1e6
"""The score of the rows that pad the proposals to a fixed count."""
TIE_BREAK_WEIGHT = 1e-3
"""The weight of the logit in the score. It breaks ties where the SVM is constant, as before its first fit."""


class RpnOutputs(NamedTuple):
    """Tensors of (batch, cell_count * ANCHORS_PER_CELL, ...), and (cell_count, 2) `centers` in pixels."""

    logits: Tensor
    embeddings: Tensor
    offsets: Tensor
    centers: Tensor


class Proposals(NamedTuple):
    """Tensors of (batch, count, ...). `scores` orders the proposals; `logits` is their objectness."""

    boxes: Tensor
    scores: Tensor
    logits: Tensor


class RegionProposalNetwork(nn.Module):
    anchors: Tensor

    def __init__(self, settings: BrpnModelSettings) -> None:
        super().__init__()
        self._settings = settings
        self.window = make_spatial_block(settings.channels, settings.depthwise)
        # The anchors of a cell share one feature vector, so the SVM needs a separate embedding per anchor.
        self.embed = nn.Conv2d(settings.channels, ANCHORS_PER_CELL * EMBEDDING_SIZE, 1)
        self.logit = nn.Linear(EMBEDDING_SIZE, 1)
        self.offset = Float32Conv2d(settings.channels, ANCHORS_PER_CELL * 4, 1)
        self.svm = Svm(EMBEDDING_SIZE)
        self.register_buffer("anchors", torch.full((ANCHORS_PER_CELL, 2), 32.0))
        nn.init.constant_(self.logit.bias, math.log(PRIOR_SCORE / (1 - PRIOR_SCORE)))
        nn.init.normal_(self.offset.weight, std=0.01)

    def forward(self, features: Tensor) -> RpnOutputs:
        hidden = self.window(features)

        def reshape_per_anchor(outputs: Tensor, width: int) -> Tensor:
            return outputs.permute(0, 2, 3, 1).reshape(outputs.shape[0], -1, width)

        embeddings = reshape_per_anchor(self.embed(hidden).relu(), EMBEDDING_SIZE)
        centers = (make_grid_points(features).flatten(0, 1) + 0.5) * self._settings.finest_stride
        logits = self.logit(embeddings).float().flatten(1)
        return RpnOutputs(logits, embeddings, reshape_per_anchor(self.offset(hidden), 4), centers)

    def make_anchor_boxes(self, centers: Tensor, indices: Tensor) -> Tensor:
        """Return the (n, 4) boxes of the anchors at the flat `indices`."""
        centers = centers[indices // ANCHORS_PER_CELL]
        half_sizes = self.anchors[indices % ANCHORS_PER_CELL] / 2
        return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)

    def select_pre_nms_top_k(self, outputs: RpnOutputs, count: int) -> tuple[Proposals, Tensor]:
        """Return the top `count` proposals by logit, clipped to the image, and their embeddings."""
        padded_logits = nn.functional.pad(outputs.logits, (0, count), value=PADDING_SCORE)
        logits, indices = padded_logits.topk(count, dim=1)
        indices = indices * (logits > PADDING_SCORE)  # padding rows refer to anchor 0
        offsets, embeddings = (
            _gather_rows(outputs.offsets, indices),
            _gather_rows(outputs.embeddings, indices),
        )
        anchors = self.make_anchor_boxes(outputs.centers, indices.flatten())
        boxes = BOX_CODER.decode_single(offsets.flatten(0, 1), anchors).reshape(-1, count, 4)
        image_size = outputs.centers[-1] + self._settings.finest_stride / 2
        return Proposals(boxes.clamp(min=0).minimum(image_size.repeat(2)), logits, logits), embeddings

    def rescore_proposals(self, outputs: RpnOutputs, count: int) -> Proposals:
        """Return the top `count` pre-NMS proposals, scored by the configured classifier."""
        proposals, embeddings = self.select_pre_nms_top_k(outputs, count)
        if self._settings.classifier == "softmax":
            return proposals
        scores = self.svm(embeddings) + TIE_BREAK_WEIGHT * proposals.logits
        return proposals._replace(
            scores=torch.where(proposals.scores > PADDING_SCORE, scores, proposals.scores)
        )

    def apply_nms(self, proposals: Proposals, count: int) -> Proposals:
        """Return `count` proposals after NMS in descending order of score, padded with PADDING_SCORE."""
        selected = suppress_proposals(
            proposals.boxes, proposals.scores[:, None], count, self._settings.proposal_nms
        )
        keep_indices = selected[:, 0] * proposals.scores.shape[1] + selected[:, 2]
        scores = proposals.scores.flatten()
        scores = torch.full_like(scores, PADDING_SCORE).scatter(0, keep_indices, scores[keep_indices])
        scores, indices = scores.view_as(proposals.scores).topk(count, dim=1)
        return Proposals(
            _gather_rows(proposals.boxes, indices), scores, _gather_rows(proposals.logits, indices)
        )


def make_batch_indices(scores: Tensor) -> Tensor:
    """Return the batch index of each element of a (batch, count) tensor, flattened."""
    return torch.arange(scores.shape[0], device=scores.device)[:, None].expand_as(scores).flatten()


@wrap_torch_function(lambda boxes, scores, count, iou: (boxes, scores))
def suppress_proposals(boxes: Tensor, scores: Tensor, count: int, iou: float) -> Tensor:
    """Return (batch index, 0, box index) rows after NMS of (batch, n, 4) `boxes` by (batch, 1, n) `scores`.

    The exporter traces this as one NonMaxSuppression node, which stops at `count` boxes per image.
    """
    batch_indices = make_batch_indices(scores[:, 0])
    keep_indices = batched_nms(boxes.flatten(0, 1), scores.flatten(), batch_indices, iou)
    return torch.stack(
        [batch_indices[keep_indices], torch.zeros_like(keep_indices), keep_indices % scores.shape[2]], dim=1
    )


def _gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    row_offsets = torch.arange(values.shape[0], device=values.device)[:, None] * values.shape[1]
    return values.flatten(0, 1)[row_offsets + indices]
