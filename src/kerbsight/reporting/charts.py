"""The report's charts, as SVG."""

import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from cycler import cycler
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kerbsight.evaluation.average_precision import MatchResults, compute_precision_envelope
from kerbsight.structures.drawing import CLASS_COLORS

CURVE_POINT_COUNT = 200
SCORE_AXIS_LABEL = "Score on the selection set"
CHART_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.grid": True,
    "axes.formatter.limits": (-2, 5),
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
    "axes.prop_cycle": cycler(color=[np.divide(color[::-1], 255) for color in CLASS_COLORS]),
}


def plot_losses(curves: dict[str, list[float]]) -> str:
    terms = [name for name in curves if name not in ("epoch", "lr")]
    return _render_chart(
        "Epoch", "Loss", lambda axes: {name: axes.plot(curves["epoch"], curves[name]) for name in terms}
    )


def plot_validation_curve(curve: dict[str, list[float]]) -> str:
    return _render_chart(
        "Epoch", "Validation mAP", lambda axes: {"map": axes.plot(curve["epoch"], curve["map"], "o-")}
    )


def plot_learning_rate(curves: dict[str, list[float]]) -> str:
    return _render_chart(
        "Epoch", "Learning rate", lambda axes: {"rate": axes.plot(curves["epoch"], curves["lr"])}
    )


def plot_precision_recall(match_results: dict[str, MatchResults]) -> str:
    def plot(axes: Axes) -> dict[str, Any]:
        axes.set(xlim=(0, 100), ylim=(0, 101))
        lines = {}
        for name, matches in match_results.items():
            _, precision, recall = matches.compute_pr_curve()
            indices = np.searchsorted(recall, np.linspace(0, recall.max(initial=0), CURVE_POINT_COUNT))[1:]
            indices = indices[indices < len(recall)]
            envelope = compute_precision_envelope(precision)
            lines[name] = axes.plot(
                100 * np.r_[0, recall[indices]], 100 * np.r_[envelope.max(initial=0), envelope[indices]]
            )
        return lines

    return _render_chart("Recall, %", "Precision, %", plot)


def plot_search_charts(search: Mapping[str, Any]) -> dict[str, str]:
    """Return the SVG charts of a `SearchSummary`: `history`, and if available `importance` and `front`."""
    charts = {"history": _plot_search_history(search["trials"])}
    if "importances" in search:
        charts["importance"] = _plot_importances(search["importances"])
    if front := search.get("front"):
        line = [[row[key] for row in front] for key in ("milliseconds", "score")]
        charts["front"] = _render_chart(
            "Latency, ms",
            SCORE_AXIS_LABEL,
            lambda axes: {"front": axes.plot(*line, "o-", drawstyle="steps-post")},
        )
    return charts


def _plot_search_history(trials: list[dict[str, Any]]) -> str:
    scores, steps = (np.array([trial[key] for trial in trials], dtype=float) for key in ("score", "steps"))

    def plot(axes: Axes) -> dict[str, Any]:
        axes.locator_params("x", integer=True)
        masks = {f"{length:.0f} steps": steps == length for length in np.unique(steps)[::-1]}
        lines = {name: axes.plot(np.flatnonzero(mask), scores[mask], "o") for name, mask in masks.items()}
        return lines | {"best so far": axes.plot(np.fmax.accumulate(scores), drawstyle="steps-post")}

    return _render_chart("Trial", SCORE_AXIS_LABEL, plot)


def _plot_importances(importances: dict[str, float]) -> str:
    names = sorted(importances, key=importances.__getitem__)

    def plot(axes: Axes) -> dict[str, Any]:
        axes.set_position((0.38, 0.15, 0.59, 0.81))
        axes.barh(np.arange(len(names)) + 0.6, [100 * importances[name] for name in names], tick_label=names)
        return {}

    return _render_chart("Fraction of the predicted score's variance, %", "", plot)


def _render_chart(x_label: str, y_label: str, plot: Callable[[Axes], dict[str, Any]]) -> str:
    with rc_context(CHART_STYLE):
        figure = Figure(figsize=(5.4, 3.4))
        axes = figure.add_axes((0.14, 0.15, 0.83, 0.79), xlabel=x_label, ylabel=y_label)
        lines = plot(axes)
        axes.update_datalim([(0, 0)], updatex=False)
        axes.autoscale_view()
        axes.set_ylim(bottom=0)
        if len(lines) > 1:
            # Labels are passed explicitly, since matplotlib hides a label that starts with an underscore.
            axes.legend([line for (line,) in lines.values()], [name[:30] for name in lines])
        svg = io.StringIO()
        figure.savefig(svg, format="svg")
    return svg.getvalue()
