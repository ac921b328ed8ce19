"""`compare`: a paired bootstrap test of mAP differences."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np

from kerbsight.data.formats.registry import load_dataset
from kerbsight.evaluation.bootstrap import compute_confidence_interval
from kerbsight.evaluation.summary import summarize_evaluation
from kerbsight.pipelines.evaluate import evaluate_models, load_predictors
from kerbsight.storage.run_directory import RunDirectory
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import PathLike


class RunComparison(TypedDict):
    run: str
    map: float
    difference: float
    """`map` minus the baseline's."""
    interval: list[float]
    """The lower and upper bound of the 95% confidence interval of `difference`."""
    verdict: Literal["baseline", "better", "worse", "within noise"]


class CompareResult(TypedDict):
    protocol: str
    headline: str
    resampled: str
    runs: list[RunComparison]
    notes: list[str]


def compare(
    runs: Sequence[PathLike],
    *,
    data: PathLike | None = None,
    protocol: str | None = None,
    imgsz: int | None = None,
    device: str = "auto",
    threads: int | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> CompareResult:
    """Test whether each run's validation mAP differs significantly from the first run's.

    The parameters after `data` apply only with `data`.

    Args:
        runs: Two or more run directories, or with `data` any models. The first is the baseline.
        data: A dataset to re-evaluate the models on. The default is to use the stored results.
        protocol: `kitti`, `coco`, `voc`, `voc07` or `paper`. The default is the dataset format's.
        imgsz: The input's long side, in pixels. The default is the model's.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        threads: The number of CPU threads. The default is every available core.
        config: A YAML file of settings, of which only `detect.*` apply.
        settings: `detect.*` settings by dotted path, which override `config`.

    Returns:
        What `kerbsight compare --json` prints.
    """
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise KerbsightError(f"`runs` must list at least two runs, got {runs}")
    notes: list[str] = []
    if data:
        dataset = load_dataset(data)
        protocol = protocol or dataset.protocol
        predictors = load_predictors(
            runs, protocol, imgsz=imgsz, device=device, threads=threads, config=config, settings=settings
        )
        dataset = dataset.match_split_to([predictor.metadata for predictor in predictors])
        evaluations, notes = evaluate_models(dataset, predictors, "val", protocol)
        notes += dataset.describe_common_sequences()
        resamples = [summarize_evaluation(result, "val", protocol).resamples for result in evaluations]
    elif protocol or not all(Path(run).is_dir() for run in runs):
        raise KerbsightError(
            "`data` is required with `protocol`, and for models that are not run directories"
        )
    else:
        resamples = [RunDirectory(Path(run)).read_analysis()["resamples"] for run in runs]
    baseline = resamples[0]
    rows: list[RunComparison] = []
    for run, candidate in zip(runs, resamples, strict=True):
        for key in ("frames", "protocol", "classes"):
            if candidate[key] != baseline[key]:
                hint = "" if key == "classes" else "; re-evaluate them with `data`"
                raise KerbsightError(f"{run} and {runs[0]} differ in the {key} of their scores{hint}")
        difference = candidate["map"] - baseline["map"]
        deltas = np.subtract(candidate["deviations"], baseline["deviations"])
        low, high = compute_confidence_interval(difference, deltas, lower_bound=-100)
        rows.append(
            RunComparison(
                run=str(run),
                map=candidate["map"],
                difference=difference,
                interval=[low, high],
                verdict="better" if low > 0 else "worse" if high < 0 else "within noise",
            )
        )
    rows[0]["verdict"] = "baseline"
    return CompareResult(
        protocol=baseline["protocol"],
        headline=baseline["headline"],
        resampled=baseline["resampled"],
        runs=rows,
        notes=notes,
    )
