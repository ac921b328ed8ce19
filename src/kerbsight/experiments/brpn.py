"""BRPN's tables and figures. Table and figure numbers refer to the paper."""

from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import auc

from kerbsight.config.presets import FASTER_RCNN_OVERRIDES, IMAGENET, MODELS, PRESETS
from kerbsight.config.schema import BrpnSettings
from kerbsight.data.dataset import Dataset
from kerbsight.experiments.brpn_analysis import (
    IOU_THRESHOLDS,
    PROPOSAL_COUNTS,
    STANDARD_LOSS,
    BrpnAnalyzer,
    ProposalMetrics,
)
from kerbsight.experiments.runner import Variant, VariantResult
from kerbsight.experiments.tables import (
    OutputFiles,
    Table,
    create_figure,
    encode_png,
    get_class_aps,
    group_by_column,
)
from kerbsight.inference.backends.onnx_runtime import load_onnx_predictor
from kerbsight.pipelines.evaluate import evaluate_models
from kerbsight.storage.run_directory import get_selected_settings
from kerbsight.utils.errors import KerbsightError

BASELINE, GE, BRPN = METHODS = ("Faster R-CNN", "BRPN-GE", "BRPN")
ONE_POOL, TWO_POOLS, NO_REGRESSION = "7x7", "7x7, 10x4", "No regression"
PAPER_INITIALIZATION = {"init.weights": IMAGENET}
GWO_ITERATIONS = 2
"""Few trials, so that each is long enough to rank its coefficients."""
SMALL_VOC_CLASSES = ("bird", "bottle", "pottedplant")


def build_variants(model: str | None) -> list[Variant]:
    """Return the paper's methods and ablations. `model` names a BRPN model or preset."""
    base = PRESETS.get(model or "brpn") or PRESETS["brpn"] | {"model.name": model}
    if MODELS.get(base["model.name"], (None,))[0] is not BrpnSettings:
        raise KerbsightError(
            f"`model` must be brpn-lite, brpn-vgg16, brpn-voc or brpn-kitti for this study, got {model!r}"
        )
    base = base | PAPER_INITIALIZATION
    standard = base | STANDARD_LOSS
    return [
        Variant(GE, "brpn-ge", standard),
        Variant(BASELINE, "faster-rcnn", standard | FASTER_RCNN_OVERRIDES),
        Variant(
            BRPN, "brpn", base | {"search.iterations": GWO_ITERATIONS}, is_tuned=True, needs_confirmation=True
        ),
        Variant(ONE_POOL, "one-pool", standard | {"model.pools": [[7, 7]]}),
        Variant(TWO_POOLS, "two-pools", standard | {"model.pools": [[7, 7], [10, 4]]}),
        Variant(NO_REGRESSION, "no-regression", standard | {"loss.lam": 0.0}),
    ]


def analyze_results(
    results: Mapping[str, VariantResult], dataset: Dataset, threads: int
) -> tuple[dict[str, Table], OutputFiles]:
    """Return the tables by title, and the figures by file name."""

    def tabulate_aps(variants_by_row: dict[str, str]) -> Table:
        return {
            row: group_by_column([get_class_aps(run) for run in results[title].runs])
            for row, title in variants_by_row.items()
        }

    losses: Table = {method: {"Steps": results[method].runs[-1]["steps"], "Loss": []} for method in METHODS}
    classifier_aps: dict[str, list[dict[str, float]]] = {"softmax": [], "svm": []}
    proposals = {}
    for method in METHODS:
        for seed_index in range(len(results[method].runs)):
            analyzer = BrpnAnalyzer(results[method].get_run_directory(seed_index), dataset, threads)
            losses[method]["Loss"].append(analyzer.compute_standard_loss())
            if seed_index == 0:
                proposals[method] = analyzer.evaluate_proposals()
            if method == GE:
                for classifier, rows in classifier_aps.items():
                    rows.append(get_class_aps(analyzer.evaluate_classifier(classifier).metrics))
    trials = (results[BRPN].search or {})["trials"]
    incumbents = list(accumulate(trials, lambda *pair: max(pair, key=lambda trial: trial["score"] or 0)))
    tables = {
        "AP by class (Tables 5, 6 and 12)": tabulate_aps({method: method for method in METHODS}),
        "Pooling sizes (Table 7)": tabulate_aps(
            {ONE_POOL: ONE_POOL, TWO_POOLS: TWO_POOLS, "7x7, 10x4, 4x10": GE}
        ),
        "The coefficients during GWO (Table 8)": {
            f"Trial {trial['number']}": trial["settings"] | {"AP": trial["score"]} for trial in incumbents
        },
        "The coefficients at full length, on the selection set": _tabulate_confirmation(results[BRPN]),
        "The standard loss on training batches (Table 9)": losses,
        "The loss (Table 10)": tabulate_aps(
            {NO_REGRESSION: NO_REGRESSION, "Standard": GE, "Eqs. 6 and 9, by GWO": BRPN}
        ),
        "The classifier, on the same networks (Table 11)": {
            "Softmax": group_by_column(classifier_aps["softmax"]),
            "SVM": group_by_column(classifier_aps["svm"]),
            **tabulate_aps({"GA-SVM": GE}),
        },
        "Small objects (Fig. 12)": {
            method: group_by_column([_get_small_object_aps(run) for run in results[method].runs])
            for method in METHODS
        },
        "Proposals, first seed (Figs. 13 and 14)": {
            method: _summarize_proposals(metrics) for method, metrics in proposals.items()
        },
        "Speed (Table 13)": {
            method: {"Frames a second": [run["speed"]["fps"] for run in results[method].runs]}
            for method in METHODS
        },
    }
    if dataset.protocol == "voc":
        tables["AP by class, 11-point as in the paper (Table 5)"] = {
            method: group_by_column(
                [_compute_voc07_aps(run, dataset, threads) for run in results[method].runs]
            )
            for method in METHODS
        }
    return tables, {
        "coefficients.png": _plot_coefficients(trials, incumbents),
        "recall.png": _plot_recall(proposals),
        "roc.png": _plot_roc(proposals),
    }


def _compute_voc07_aps(run: Mapping[str, Any], dataset: Dataset, threads: int) -> dict[str, float]:
    (evaluation,), _ = evaluate_models(
        dataset, [load_onnx_predictor(Path(run["onnx"]), threads)], "val", "voc07"
    )
    return get_class_aps(evaluation.metrics)


def _tabulate_confirmation(result: VariantResult) -> Table:
    search, settings = result.search or {}, result.get_run_directory().read_manifest().settings
    starting = search["default"]["settings"]
    table = {"Start": dict(starting), "Chosen by GWO": starting | get_selected_settings(search)}
    if confirmation := result.confirmation:
        table["Start"]["AP"] = confirmation.starting_map
        table["Chosen by GWO"]["AP"] = confirmation.selected_map
        table["Chosen by GWO"]["Gain, 95% interval"] = "{:+.2f} to {:+.2f}".format(
            *confirmation.gain_interval
        )
    return table | {"Used for BRPN": {path: settings[path] for path in starting}}


def _get_small_object_aps(run: Mapping[str, Any]) -> dict[str, float]:
    class_aps = {f"AP {name}": row["ap"] for name, row in run["classes"].items() if name in SMALL_VOC_CLASSES}
    return {f"AP {size}": row["ap"] for size, row in run["sizes"].items() if row["objects"]} | class_aps


def _summarize_proposals(metrics: ProposalMetrics) -> dict[str, float | None]:
    recalls = {f"Recall at IoU 0.5, {count}": recall[0] for count, recall in metrics.recall.items()}
    return {**recalls, "Area under the ROC": float(auc(*metrics.roc)) if metrics.roc else None}


def _plot_coefficients(trials: list[dict[str, Any]], incumbents: list[dict[str, Any]]) -> bytes:
    """Return a PNG of the search. `incumbents[i]` is the best of the trials up to `trials[i]`."""
    figure = create_figure(2)
    value_axes, score_axes = figure.axes
    for name in incumbents[0]["settings"]:
        value_axes.plot([trial["settings"][name] for trial in incumbents], drawstyle="steps-post", label=name)
    value_axes.set(xlabel="Trial", ylabel="Value in the best trial so far")
    value_axes.legend()
    score_axes.plot(np.array([trial["score"] for trial in trials], dtype=float), "o")
    score_axes.set(xlabel="Trial", ylabel="AP on the selection set")
    return encode_png(figure)


def _plot_recall(proposals: Mapping[str, ProposalMetrics]) -> bytes:
    figure = create_figure(len(PROPOSAL_COUNTS))
    for axes, count in zip(figure.axes, PROPOSAL_COUNTS, strict=True):
        for method, metrics in proposals.items():
            axes.plot(IOU_THRESHOLDS, metrics.recall[count], label=method)
        axes.set(title=f"{count} proposals", xlabel="IoU", ylabel="Recall, %", ylim=(0, 100))
    figure.axes[0].legend()
    return encode_png(figure)


def _plot_roc(proposals: Mapping[str, ProposalMetrics]) -> bytes:
    figure = create_figure(1)
    (axes,) = figure.axes
    for method, metrics in proposals.items():
        axes.plot(*(metrics.roc or ([], [])), label=method)
    axes.set(xlabel="False positive rate", ylabel="True positive rate")
    axes.legend()
    return encode_png(figure)
