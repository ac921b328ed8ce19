"""WOG-YOLO's Table 1 and Figure 2, with the controls that the paper lacks."""

import itertools
from typing import Any

import numpy as np
from cmaes import CMA
from matplotlib.figure import Figure

from kerbsight.experiments.tables import encode_png, format_table
from kerbsight.swarm import minimize
from kerbsight.swarm.functions import PROBLEMS, Problem
from kerbsight.utils.arrays import Array
from kerbsight.utils.progress import track_progress

DIMENSIONS, POPULATION, ITERATIONS = 20, 50, 100
METHODS = ("PSO", "GWO", "WOA", "WhaleFOA", "MWOA", "CMA-ES", "Random")
OPTIMA = ("centred", "shifted")

ConvergenceCurves = dict[tuple[str, str, str], Array]
"""The running minimum as (run_count, ITERATIONS + 1), by optimum, function and method."""


def run_benchmarks(run_count: int, seed: int) -> ConvergenceCurves:
    """Run every method on every function, with `run_count` consecutive seeds from `seed`."""
    cases = list(itertools.product(OPTIMA, PROBLEMS, METHODS))
    seeds, curves = range(seed, seed + run_count), {}
    with track_progress("optimizing") as on_progress:
        for optimum, name, method in cases:
            histories = [_run_optimizer(PROBLEMS[name], method, optimum == "shifted", seed) for seed in seeds]
            curves[optimum, name, method] = np.stack(histories)
            on_progress(len(curves) / len(cases), name)
    return curves


def summarize_curves(curves: ConvergenceCurves) -> dict[str, Any]:
    """Return the best, median and worst final value, by optimum, function and method."""
    results: dict[str, Any] = {optimum: {name: {} for name in PROBLEMS} for optimum in OPTIMA}
    for (optimum, name, method), histories in curves.items():
        best, median, worst = np.percentile(histories[:, -1], [0, 50, 100]).tolist()
        results[optimum][name][method] = {"best": best, "median": median, "worst": worst}
    return results


def format_tables(results: dict[str, Any]) -> str:
    """Return a Markdown table per optimum, from the result of `summarize_curves`."""
    sections = []
    for optimum in OPTIMA:
        rows = []
        for name, statistic in itertools.product(PROBLEMS, ("best", "median", "worst")):
            values = [results[optimum][name][method][statistic] for method in METHODS]
            rows.append([name if statistic == "best" else "", statistic, *values])
        sections.append(format_table(f"Optimum {optimum}", ["Function", "", *METHODS], rows))
    return "\n".join(sections)


def plot_convergence(curves: ConvergenceCurves) -> bytes:
    """Return a PNG of the mean curves, with a panel per optimum and function."""
    figure = Figure(figsize=(19, 7), layout="constrained")
    grid = figure.subplots(len(OPTIMA), len(PROBLEMS), sharex=True)
    for axes, (optimum, name) in zip(grid.flat, itertools.product(OPTIMA, PROBLEMS), strict=True):
        means = np.stack([curves[optimum, name, method].mean(axis=0) for method in METHODS])
        for method, mean in zip(METHODS, means, strict=True):
            axes.plot(mean, label=method, linewidth=2.5 if method == "MWOA" else 1.2)
        if (means >= 0).all():
            axes.set_yscale("log")
        elif means.min() < -1e6:
            axes.set_yscale("symlog")
        axes.set_title(f"{name}, {optimum}")
    figure.supxlabel(f"Iteration ({POPULATION} evaluations each)")
    figure.supylabel("Mean of the best value so far")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(METHODS))
    return encode_png(figure)


def _run_optimizer(problem: Problem, method: str, is_shifted: bool, seed: int) -> Array:
    max_shift = (problem.high - problem.low) / 4 if is_shifted else 0
    # A separate random stream: with the optimizer's seed, its first point would correlate with the shift.
    rng = np.random.default_rng([seed, 1])
    shift = rng.uniform(-max_shift, max_shift, DIMENSIONS)
    bounds = np.tile([problem.low, problem.high], (DIMENSIONS, 1)).astype(float)

    def evaluate_points(x: Array) -> Array:
        return problem.function(x - shift)

    if method != "CMA-ES":
        return minimize(
            evaluate_points, bounds, method, POPULATION, ITERATIONS, seed, vectorized=True
        ).history
    # CMA-ES has its default population size, a random start, and the same evaluation budget.
    strategy = CMA(rng.uniform(*bounds.T), (problem.high - problem.low) / 4, seed=seed)
    values: list[float] = []
    while len(values) < POPULATION * (ITERATIONS + 1):
        points = np.stack([strategy.ask() for _ in range(strategy.population_size)])
        clipped_points = points.clip(problem.low, problem.high)
        values += evaluate_points(clipped_points).tolist()
        # Points outside the bounds rank last. Rejection sampling would be much slower.
        order = np.lexsort((values[-len(points) :], np.abs(points - clipped_points).sum(axis=1)))
        strategy.tell([(points[row], rank) for rank, row in enumerate(order)])
    return np.minimum.accumulate(values)[POPULATION - 1 :: POPULATION][: ITERATIONS + 1]
