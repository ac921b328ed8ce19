"""The result of an evaluation: metrics, confidence interval and bootstrap resamples."""

from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from kerbsight.data.dataset import compute_fingerprint
from kerbsight.data.prelabel_manifest import describe_unedited_labels
from kerbsight.evaluation import bootstrap
from kerbsight.evaluation.evaluator import Evaluation


class EvaluationSummary(TypedDict):
    """The metrics of one split. AP, AR, precision, recall and F1 are in percent."""

    protocol: str
    headline: str
    """The name of the metric in `map`."""
    split: str
    resampled: str
    """The bootstrap's resampling unit."""
    frames: int
    """The number of evaluated images."""
    map: float
    interval: list[float]
    """The lower and upper bound of the 95% confidence interval of `map`."""
    classes: dict[str, dict[str, Any]]
    """`ap`, `objects` and the protocol's other metrics, by class name."""
    sizes: dict[str, dict[str, Any]]
    """`ap` (None without objects) and `objects`, for `small`, `medium` and `large`."""
    notes: list[str]
    # Only from the `coco` protocol:
    ap50: NotRequired[float]
    ap75: NotRequired[float]
    ar1: NotRequired[float]
    ar10: NotRequired[float]
    ar: NotRequired[float]
    # Only from the `paper` protocol:
    precision: NotRequired[float]
    recall: NotRequired[float]
    f1: NotRequired[float]


class SummaryWithResamples(NamedTuple):
    summary: EvaluationSummary
    resamples: dict[str, Any]
    """The bootstrap deltas and the fingerprint of the images, which a run stores for `compare`."""


def summarize_evaluation(evaluation: Evaluation, split: str, protocol: str) -> SummaryWithResamples:
    """Return the metrics with their confidence interval, and the resamples behind that interval."""
    evaluation.require_objects()
    metrics = evaluation.metrics
    deltas = bootstrap.compute_bootstrap_deltas(evaluation)
    header = {
        "protocol": protocol,
        "headline": evaluation.protocol.metric_name,
        "split": split,
        "resampled": bootstrap.get_resampling_units(evaluation.samples)[0],
    }
    summary = {
        **header,
        "frames": len(evaluation.samples),
        **metrics,
        "notes": metrics["notes"] + describe_unedited_labels(evaluation.samples),
        "interval": bootstrap.compute_confidence_interval(metrics["map"], deltas),
        "sizes": evaluation.compute_ap_by_size(),
    }
    scored_classes = [name for name, matches in evaluation.match_results.items() if matches.gt_count]
    resamples = {
        **header,
        "frames": compute_fingerprint(evaluation.samples),
        "classes": sorted(name.casefold() for name in scored_classes),
        "map": metrics["map"],
        "deviations": deltas.round(4).tolist(),
    }
    return SummaryWithResamples(cast(EvaluationSummary, summary), resamples)
