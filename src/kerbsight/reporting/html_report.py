"""A run's report, as one self-contained HTML file."""

import base64
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from kerbsight.data.loading.batch_loader import Batch
from kerbsight.evaluation import error_analysis
from kerbsight.evaluation.error_analysis import ImageErrors
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.inference.predictor import get_class_thresholds
from kerbsight.reporting import charts
from kerbsight.reporting.search_gain import describe_search_gain
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.storage.run_directory import get_selected_settings
from kerbsight.structures.class_map import IGNORE_LABEL
from kerbsight.structures.drawing import CLASS_COLORS
from kerbsight.structures.input_layout import BandLayout
from kerbsight.utils.arrays import Array
from kerbsight.utils.image_io import read_image, resize_longest_side
from kerbsight.utils.progress import format_value

GALLERY_IMAGE_COUNT = 12
MAX_MATRIX_CLASSES = 16
MAX_IMAGE_SIZE = 1000
MIN_CONFIDENCE = 0.05
UNMATCHED_MARGIN = -2
"""Below the lowest threshold offset of the gallery's slider."""
CSS_CLASSES = {
    error_analysis.TRUE_POSITIVE: "true-positive",
    error_analysis.LOCALIZATION_ERROR: "localization",
    error_analysis.CLASSIFICATION_ERROR: "classification",
    error_analysis.BACKGROUND_ERROR: "background",
    error_analysis.IGNORED: "ignored",
}


def render_report(
    run_name: str,
    result: Mapping[str, Any],
    analysis: Mapping[str, Any],
    evaluation: Evaluation,
    metadata: ModelMetadata,
    augmented_batch: Batch,
) -> str:
    """Return the HTML for a run's `result` (a `TrainResult`) and `analysis` (its training curves)."""
    class_map, match_results = evaluation.classes, evaluation.match_results
    class_thresholds = get_class_thresholds(metadata, metadata.detect)
    min_confidence = min(MIN_CONFIDENCE, class_thresholds.min())
    image_errors = [
        error_analysis.classify_errors(sample, detections[detections.scores >= min_confidence], class_map)
        for sample, detections in zip(evaluation.samples, evaluation.detections, strict=True)
    ]
    gt_counts = {name: matches.gt_count for name, matches in match_results.items()}
    labels_by_frequency = np.argsort([-count for count in gt_counts.values()], kind="stable").tolist()
    matrix_labels = [*sorted(labels_by_frequency[:MAX_MATRIX_CLASSES]), -1]
    matrix = error_analysis.compute_confusion_matrix(image_errors, class_map, class_thresholds)
    plotted_names = [class_map.classes[label] for label in sorted(labels_by_frequency[: len(CLASS_COLORS)])]
    svg_charts = {
        "loss": charts.plot_losses(analysis["curves"]),
        "learning_rate": charts.plot_learning_rate(analysis["curves"]),
        "pr_curve": charts.plot_precision_recall({name: match_results[name] for name in plotted_names}),
    }
    if analysis.get("validation", {}).get("map"):
        svg_charts["validation"] = charts.plot_validation_curve(analysis["validation"])
    if "search" in result:
        svg_charts |= charts.plot_search_charts(result["search"])
    environment = Environment(
        loader=PackageLoader("kerbsight.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("page.html").render(
        format_value=format_value,
        name=run_name,
        result=result,
        metadata=metadata,
        objects=gt_counts,
        rates={
            name: match_results[name].compute_metrics_at(threshold) | {"threshold": threshold}
            for name, threshold in zip(class_map.classes, class_thresholds, strict=True)
        },
        errors=error_analysis.count_errors(image_errors, class_map, class_thresholds),
        matrix=matrix[np.ix_(matrix_labels, matrix_labels)].tolist(),
        matrix_names=[(*class_map.classes, "background")[label] for label in matrix_labels],
        gallery=[
            _build_gallery_item(item, metadata, class_thresholds)
            for item in _select_worst_images(image_errors, class_thresholds)
        ],
        previews=_build_augmentation_previews(augmented_batch, metadata),
        describe_search_gain=describe_search_gain,
        selected_settings=get_selected_settings(result.get("search", {})),
        charts={name: _encode_data_url("image/svg+xml", svg.encode()) for name, svg in svg_charts.items()},
    )


def _select_worst_images(image_errors: list[ImageErrors], thresholds: Array) -> list[ImageErrors]:
    """Return the images with the most errors, round-robin over sequences so that no scene dominates."""

    def count_errors(errors: ImageErrors) -> int:
        is_error = ~np.isin(errors.error_types, (error_analysis.TRUE_POSITIVE, error_analysis.IGNORED))
        false_positive_count = int((is_error & (errors.compute_margins(thresholds) >= 0)).sum())
        return false_positive_count + len(errors.find_missed_objects(thresholds))

    sequences: dict[object, list[ImageErrors]] = {}
    for errors in sorted(image_errors, key=count_errors, reverse=True):
        sequences.setdefault(errors.sample.sequence_id, []).append(errors)
    ranked = [pair for sequence in sequences.values() for pair in enumerate(sequence[:GALLERY_IMAGE_COUNT])]
    ranked.sort(key=lambda pair: (pair[0], -count_errors(pair[1])))
    return [errors for _, errors in ranked[:GALLERY_IMAGE_COUNT]]


def _build_gallery_item(errors: ImageErrors, metadata: ModelMetadata, thresholds: Array) -> dict[str, Any]:
    sample, detections, margins = errors.sample, errors.detections, errors.compute_margins(thresholds)
    image = read_image(sample.path)
    overlays = []
    layout = metadata.get_layout((image.shape[1], image.shape[0]), metadata.detect.band)
    if isinstance(layout, BandLayout):
        band = np.array([0, layout.top, image.shape[1], layout.bottom])
        overlays.append(_build_box_overlay(image, band, "high-resolution band", "band"))
    for index in np.flatnonzero(errors.gt_labels >= IGNORE_LABEL):
        css_class = "region" if errors.gt_labels[index] == IGNORE_LABEL else "ground-truth"
        # An object is a false negative at threshold offsets above its best matched detection's margin.
        margin = margins[errors.matched_gt_indices == index].max(initial=UNMATCHED_MARGIN)
        overlays.append(
            _build_box_overlay(image, sample.boxes[index], sample.names[index], css_class, margin)
        )
    rows = zip(
        detections.boxes, detections.names, detections.scores, margins, errors.error_types, strict=True
    )
    for box, name, score, margin, error_type in reversed(list(rows)):
        css_class = f"detection {CSS_CLASSES[error_type]}"
        overlays.append(_build_box_overlay(image, box, f"{name} {score:.2f}", css_class, margin))
    return {"name": sample.path.name, "url": _encode_image_url(image), "boxes": overlays}


def _build_augmentation_previews(batch: Batch, metadata: ModelMetadata) -> list[dict[str, Any]]:
    previews = []
    for index, image in enumerate(batch.images):
        mask = batch.batch_indices == index
        overlays = [
            _build_box_overlay(image, box, "ignored", "region")
            if label == IGNORE_LABEL
            else _build_box_overlay(image, box, metadata.classes[label], "ground-truth")
            for box, label in zip(batch.boxes[mask], batch.labels[mask], strict=True)
        ]
        previews.append({"name": "", "url": _encode_image_url(image), "boxes": overlays})
    return previews


def _build_box_overlay(
    image: Array, box: Array, text: str, css_class: str, margin: float = 0
) -> dict[str, Any]:
    left, top, right, bottom = (100 * box / (image.shape[1::-1] * 2)).tolist()
    position = f"left:{left:.2f}%;top:{top:.2f}%;width:{right - left:.2f}%;height:{bottom - top:.2f}%"
    return {"css_position": position, "text": text, "css_class": css_class, "margin": round(float(margin), 4)}


def _encode_image_url(image: Array) -> str:
    resized = resize_longest_side(image, min(MAX_IMAGE_SIZE, max(image.shape[:2])))
    jpeg = cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, 75])[1]
    return _encode_data_url("image/jpeg", jpeg.tobytes())


def _encode_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
