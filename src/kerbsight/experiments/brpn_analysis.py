"""Evaluation of the components of a trained BRPN: its proposals, its classifier and its loss."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_curve
from torch import Tensor

from kerbsight.config.loader import FlatSettings, override_settings, resolve_settings
from kerbsight.data.dataset import Dataset, subsample_evenly
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.data.loading.training_images import load_training_images
from kerbsight.evaluation.evaluator import Evaluation, get_evaluated_gt_boxes
from kerbsight.evaluation.predictor_evaluation import evaluate_predictor
from kerbsight.evaluation.protocols.registry import PROTOCOLS
from kerbsight.exporters.onnx_export import CPU, create_onnx_predictor
from kerbsight.inference.preprocessing import preprocess_image
from kerbsight.models.base import Targets
from kerbsight.models.brpn.loss import NEGATIVE_IOU, POSITIVE_IOU
from kerbsight.models.brpn.network import Brpn
from kerbsight.models.brpn.proposals import PADDING_SCORE, Proposals
from kerbsight.models.checkpoint import read_weights
from kerbsight.models.registry import build_detector
from kerbsight.models.runtime import move_to_device
from kerbsight.storage.run_directory import RunDirectory
from kerbsight.structures.boxes import compute_pairwise_iou
from kerbsight.structures.sample import Sample
from kerbsight.training.trainer import convert_to_tensors
from kerbsight.utils.arrays import Array
from kerbsight.utils.image_io import read_image

PROPOSAL_COUNTS = (150, 450, 850)
PRE_NMS_FACTOR = 5
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
STANDARD_LOSS = {"loss.lam": 1.0, "loss.theta": 0.5, "loss.eta": 0.0}
TRAINING_IMAGE_COUNT, LOSS_BATCH_COUNT = 300, 10


class ProposalMetrics(NamedTuple):
    recall: dict[int, list[float]]
    """The recall in percent at each of IOU_THRESHOLDS, by proposal count."""
    roc: tuple[Array, Array] | None
    """The false and true positive rates of the pre-NMS scores. None without both positives and negatives."""


class BrpnAnalyzer:
    def __init__(self, run: RunDirectory, dataset: Dataset, threads: int) -> None:
        self._weights, self._metadata = read_weights(run.weights_path)
        self._settings = resolve_settings(run.read_manifest().settings)
        self._step_count = (run.read_result() or {})["steps"]
        self._dataset, self._threads, self._protocol = dataset, threads, PROTOCOLS[dataset.protocol]
        samples = subsample_evenly(dataset.get_split("train"), TRAINING_IMAGE_COUNT)
        images = load_training_images(
            samples, self._metadata.class_map, self._metadata.input_size, 1000, threads
        )
        self._images = list(images.values())

    @torch.no_grad()
    def compute_standard_loss(self) -> float:
        """Return the mean Faster R-CNN loss, on training batches that are the same for every model."""
        detector = self._build_detector(STANDARD_LOSS)
        batches = itertools.islice(self._iter_batches(), LOSS_BATCH_COUNT)
        total = sum(term.item() for batch in batches for term in detector.compute_losses(*batch).values())
        return total / LOSS_BATCH_COUNT

    @torch.no_grad()
    def evaluate_classifier(self, classifier: str) -> Evaluation:
        """Evaluate the network on the validation split, with `classifier` as its `model.classifier`."""
        detector = self._build_detector({"model.classifier": classifier})
        parameters = detector.fit_non_gradient_parameters(self._iter_batches(), 1, self._step_count)
        detector.load_state_dict(parameters, strict=False)
        predictor = create_onnx_predictor(detector, self._metadata, self._threads)
        return evaluate_predictor(predictor, self._dataset.get_split("val"), self._protocol)

    @torch.no_grad()
    def evaluate_proposals(self) -> ProposalMetrics:
        """Return the recall and the ROC curve of the RPN on the validation split."""
        detector, samples = self._build_detector({}), self._dataset.get_split("val")
        rpn, pre_nms_count = detector.proposer, self._settings.model.shortlist  # type: ignore[attr-defined]
        max_ious: dict[int, list[float]] = {count: [] for count in PROPOSAL_COUNTS}
        labeled_scores = []
        gt_boxes_per_image = get_evaluated_gt_boxes(self._protocol, samples, self._metadata.class_map)
        for sample, gt_boxes in zip(samples, gt_boxes_per_image, strict=True):
            images, layout = preprocess_image(read_image(sample.path), self._metadata)
            outputs = rpn(detector.extract_features(torch.from_numpy(images)))
            for count in PROPOSAL_COUNTS:
                proposals = rpn.rescore_proposals(outputs, max(pre_nms_count, PRE_NMS_FACTOR * count))
                boxes, _ = layout.restore_boxes(*_remove_padding(rpn.apply_nms(proposals, count)))
                max_ious[count] += compute_pairwise_iou(gt_boxes, boxes).max(axis=1).tolist()
            boxes, scores = layout.restore_boxes(
                *_remove_padding(rpn.rescore_proposals(outputs, pre_nms_count))
            )
            labeled_scores.append(self._label_proposals(sample, boxes, scores))
        recall = {
            count: (100 * (np.array(ious)[:, None] >= IOU_THRESHOLDS).mean(axis=0)).tolist()
            for count, ious in max_ious.items()
        }
        scores, is_object = map(np.concatenate, zip(*labeled_scores, strict=True))
        return ProposalMetrics(recall, roc_curve(is_object, scores)[:2] if len(set(is_object)) == 2 else None)

    def _label_proposals(self, sample: Sample, boxes: Array, scores: Array) -> tuple[Array, Array]:
        """Return the scores and labels of the positives, and of the negatives to every box of any class."""
        ious = compute_pairwise_iou(boxes, sample.boxes)
        gt_mask = sample.encode_labels(self._metadata.class_map) >= 0
        is_object = ious[:, gt_mask].max(axis=1, initial=0) >= POSITIVE_IOU
        keep_mask = is_object | (ious.max(axis=1, initial=0) < NEGATIVE_IOU)
        return scores[keep_mask], is_object[keep_mask]

    def _build_detector(self, overrides: FlatSettings) -> Brpn:
        settings = override_settings(self._settings, overrides)
        detector = build_detector(settings, len(self._metadata.classes), self._weights)
        assert isinstance(detector, Brpn)
        move_to_device(detector, CPU)
        return detector.eval()

    def _iter_batches(self) -> Iterator[tuple[Tensor, Targets]]:
        batches = BatchLoader(self._images, override_settings(self._settings, {"seed": 0}))
        return (convert_to_tensors(batches.get_batch(step), CPU) for step in itertools.count())


def _remove_padding(proposals: Proposals) -> tuple[Array, Array]:
    """Return the boxes and scores of the first image, without the padding rows."""
    keep_mask = proposals.scores[0] > PADDING_SCORE
    return proposals.boxes[0, keep_mask].numpy(), proposals.scores[0, keep_mask].numpy()
