"""The two-stage BRPN detector. With every extension disabled, it is Faster R-CNN."""

import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
import torchvision
from torch import Tensor, nn

from kerbsight.config.schema import BrpnSettings
from kerbsight.models.anchors import cluster_anchors
from kerbsight.models.backbones.timm_backbone import BackboneDetector
from kerbsight.models.base import Targets
from kerbsight.models.brpn import loss, svm
from kerbsight.models.brpn.fusion import FeatureFusion, make_spatial_block
from kerbsight.models.brpn.pooling import EnhancedPooling
from kerbsight.models.brpn.proposals import (
    ANCHORS_PER_CELL,
    BOX_CODER,
    PADDING_SCORE,
    Proposals,
    RegionProposalNetwork,
    make_batch_indices,
)
from kerbsight.utils.arrays import Array

PRE_NMS_PROPOSALS_PER_ROI = 8
"""The ratio of pre-NMS proposals to RoIs during training."""
BACKGROUND_LOGIT = 3.0
STEPS_PER_SVM_BATCH, MAX_SVM_BATCHES = 50, 16
STEPS_PER_GENERATION = 20
"""With STEPS_PER_SVM_BATCH, this limits SVM fitting to a tenth of the training time."""


class Brpn(BackboneDetector):
    """BRPN. `proposer` is the RPN; `pooling`, `hidden` and `head_layer` form the RoI head."""

    has_data_dependent_outputs = True

    def __init__(self, settings: BrpnSettings, class_count: int) -> None:
        model = settings.model
        super().__init__(model, model.fused_strides)
        self._settings = settings
        self.fusion = FeatureFusion(
            self.backbone.channels, model.fused_strides, model.channels, model.finest_stride
        )
        self.blend = make_spatial_block(model.channels, depthwise=True) if model.depthwise else nn.Identity()
        self.proposer = RegionProposalNetwork(model)
        self.pooling = EnhancedPooling(model)
        self.hidden = torchvision.models.detection.faster_rcnn.TwoMLPHead(
            self.pooling.output_features, model.hidden
        )
        self.head_layer = nn.Linear(model.hidden, 4 + 1 + class_count)

    @torch.no_grad()
    def initialize_priors(self, object_sizes: Array) -> None:
        self.proposer.anchors.copy_(torch.from_numpy(cluster_anchors(object_sizes, ANCHORS_PER_CELL)))
        nn.init.normal_(self.head_layer.weight, std=0.01)
        self.head_layer.bias.zero_()[4] = BACKGROUND_LOGIT

    def get_output_channel_keys(self, classes: Sequence[str]) -> list[Hashable]:
        return [*range(5), *classes]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features, count = self.extract_features(images), self._settings.model.proposals
        pre_nms_count = max(count, self._settings.model.shortlist)
        pre_nms_proposals = self.proposer.rescore_proposals(self.proposer(features), pre_nms_count)
        proposals = self.proposer.apply_nms(pre_nms_proposals, count)
        roi_outputs = self._run_roi_head(features, convert_to_roi_format(proposals))
        boxes = BOX_CODER.decode_single(roi_outputs[:, :4], proposals.boxes.flatten(0, 1)).reshape(
            -1, count, 4
        )
        scores = roi_outputs[:, 4:].softmax(dim=1)[:, 1:].reshape(-1, count, self.head_layer.out_features - 5)
        if self._settings.model.joint_scores:
            scores = (scores * proposals.logits.sigmoid()[..., None]).sqrt()
        return boxes, scores * (proposals.scores > PADDING_SCORE)[..., None]

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the fused NCHW feature map that both stages use."""
        return self.blend(self.fusion(self.backbone(images)))

    def compute_losses(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        features, settings = self.extract_features(images), self._settings.loss
        outputs = self.proposer(features)
        anchor_indices = torch.arange(outputs.logits.shape[1], device=images.device)
        anchors = self.proposer.make_anchor_boxes(outputs.centers, anchor_indices)
        with torch.no_grad():
            pre_nms_count = PRE_NMS_PROPOSALS_PER_ROI * settings.regions
            pre_nms_proposals, _ = self.proposer.select_pre_nms_top_k(outputs, pre_nms_count)
            proposals = self.proposer.apply_nms(pre_nms_proposals, settings.regions)
        # The ground-truth boxes are RoIs too, so that the second stage has positives from the start.
        objects = targets.drop_ignore_regions()
        gt_rois = torch.cat([objects.batch_indices[:, None], objects.boxes], dim=1)
        rois = torch.cat([convert_to_roi_format(proposals), gt_rois])
        roi_mask = torch.cat([proposals.scores.flatten() > PADDING_SCORE, objects.labels >= 0])
        roi_outputs = self._run_roi_head(features, rois)
        rpn_targets = targets
        if targets.class_masks is not None:
            rpn_targets = loss.ignore_unlabeled_objects(roi_outputs[roi_mask], rois[roi_mask], targets)
        batch_size, _, height, width = features.shape
        anchor_mask = rpn_targets.compute_valid_mask(
            batch_size, height, width, self._settings.model.finest_stride
        )
        anchor_mask = anchor_mask.flatten(1).repeat_interleave(ANCHORS_PER_CELL, dim=1)
        rpn_losses = loss.compute_rpn_losses(outputs, anchors, anchor_mask, targets, settings)
        return rpn_losses | loss.compute_roi_losses(roi_outputs, rois, roi_mask, targets, settings)

    def fit_non_gradient_parameters(
        self, batches: Iterator[tuple[Tensor, Targets]], progress: float, interval_steps: int
    ) -> dict[str, Tensor]:
        model = self._settings.model
        if model.classifier == "softmax":
            return {}
        batch_count = int(np.clip(interval_steps / STEPS_PER_SVM_BATCH, 2, MAX_SVM_BATCHES))
        samples = [
            self._collect_svm_samples(*batch, index)
            for index, batch in enumerate(itertools.islice(batches, batch_count))
        ]
        points, is_object, image_ids = (
            torch.cat(column).cpu().numpy() for column in zip(*samples, strict=True)
        )
        indices = svm.sample_balanced_indices(is_object)
        if not len(indices):
            return {}
        points, is_object, image_ids = points[indices], is_object[indices], image_ids[indices]
        # Without the GA, C and gamma are scikit-learn's defaults.
        log_parameters = np.log([1, 1 / (points.shape[1] * points.var() or 1)])
        if model.classifier == "ga-svm":
            if self.proposer.svm.weights.any():  # warm start from the previous fit
                log_parameters = self.proposer.svm.genes.cpu().numpy()
            generation_count = min(
                svm.compute_generation_count(progress), 1 + interval_steps // STEPS_PER_GENERATION
            )
            log_parameters = svm.search_svm_hyperparameters(
                points, is_object, image_ids, log_parameters, generation_count, model.svm_fitness
            )
        state = svm.convert_to_state_dict(svm.fit_svm(points, is_object, log_parameters))
        return {f"proposer.svm.{name}": value for name, value in state.items()}

    def _collect_svm_samples(
        self, images: Tensor, targets: Targets, batch_number: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the embeddings, labels and image IDs of the positive and negative pre-NMS proposals."""
        features = self.extract_features(images)
        outputs = self.proposer(features)
        pre_nms_proposals, embeddings = self.proposer.select_pre_nms_top_k(
            outputs, PRE_NMS_PROPOSALS_PER_ROI * self._settings.loss.regions
        )
        rois = convert_to_roi_format(pre_nms_proposals)
        if targets.class_masks is not None:
            targets = loss.ignore_unlabeled_objects(self._run_roi_head(features, rois), rois, targets)
        ious = loss.match_rois(rois, targets.drop_ignore_regions())[0]
        is_object = ious >= loss.POSITIVE_IOU
        keep_mask = is_object | ((ious < loss.NEGATIVE_IOU) & ~loss.is_in_ignore_region(rois, targets))
        keep_mask &= pre_nms_proposals.scores.flatten() > PADDING_SCORE
        image_ids = rois[keep_mask, 0] + batch_number * len(images)
        return embeddings.flatten(0, 1)[keep_mask].float(), is_object[keep_mask], image_ids

    def _run_roi_head(self, features: Tensor, rois: Tensor) -> Tensor:
        hidden = self.hidden(self.pooling(features, rois))
        with torch.autocast(hidden.device.type, enabled=False):
            return self.head_layer(hidden.float())


def convert_to_roi_format(proposals: Proposals) -> Tensor:
    """Return (batch * count, 5) rows of (batch index, x1, y1, x2, y2)."""
    batch_indices = make_batch_indices(proposals.scores)[:, None].float()
    return torch.cat([batch_indices, proposals.boxes.flatten(0, 1)], dim=1)
