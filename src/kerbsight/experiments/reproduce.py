"""`reproduce`: running one of the papers' experiments and writing its results."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from kerbsight.config.loader import FlatSettings, flatten_sections, resolve_settings
from kerbsight.data.formats.registry import load_dataset
from kerbsight.experiments.tables import OutputFiles, Table, format_markdown
from kerbsight.pipelines.evaluate import evaluate
from kerbsight.storage.model_metadata import check_format_version
from kerbsight.storage.run_directory import RunDirectory, resolve_output_directory
from kerbsight.utils.concurrency import resolve_thread_count
from kerbsight.utils.errors import KerbsightError, create_unknown_name_error
from kerbsight.utils.file_io import PathLike, require_new_path, write_atomically
from kerbsight.utils.parsing import read_json

DEFAULT_RUN_COUNTS = {"mwoa": 30, "wog-yolo": 3, "brpn": 3}
"""The default of `runs` for each study."""
REQUEST_FILE, REQUEST_FORMAT = "request.json", 1


class ReproduceResult(TypedDict):
    """The content of results.json, and the paths of the output `files`."""

    files: list[str]
    runs: int
    seed: int
    tables: NotRequired[dict[str, Table]]
    """From wog-yolo and brpn: the tables by title."""
    centred: NotRequired[dict[str, Table]]
    """From mwoa: the best, median and worst final value, by function and method."""
    shifted: NotRequired[dict[str, Table]]
    """From mwoa: the same with a randomly shifted optimum."""


def reproduce(
    study: str,
    data: PathLike | None = None,
    *,
    time: str | float | None = None,
    model: str | None = None,
    predictions: Sequence[PathLike] | None = None,
    random_split: bool = False,
    out: PathLike | None = None,
    runs: int | None = None,
    seed: int = 0,
    cluster: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> ReproduceResult:
    """Run one of the papers' experiments, and write its tables and figures.

    Args:
        study: "mwoa", "wog-yolo" or "brpn". "mwoa" accepts only `out`, `runs` and `seed`.
        data: A directory of labeled images, or its label file.
        time: The time budget of all runs together, such as "8h". By default, every run completes.
        model: The model to train. The default is gyolo-s for wog-yolo, and brpn-lite for brpn.
        predictions: Result files of other detectors, for the comparison table of wog-yolo.
        random_split: Whether wog-yolo divides the training images at random, as its paper probably did.
            This leaks, and so inflates the scores.
        out: The output directory. The default is an unused directory in runs/.
        runs: The number of seeds per method. The default is 30 for mwoa, and otherwise 3.
        seed: The first seed.
        cluster: The address of a Dask scheduler that executes the runs.
        device: "auto" (the default), "cpu", "cuda" or "cuda:N".
        threads: The number of CPU threads.
        settings: Overrides by dotted path. Each applies to the variants that have that setting.
        resume: Whether to continue the interrupted experiment in `out`.

    Returns:
        The results, and the paths of the output files.

    Raises:
        KerbsightError: An argument is invalid, or differs from that of the resumed experiment.
    """
    if study not in DEFAULT_RUN_COUNTS:
        raise create_unknown_name_error("study", study, DEFAULT_RUN_COUNTS)
    runs = DEFAULT_RUN_COUNTS[study] if runs is None else runs
    if runs < 1:
        raise KerbsightError(f"`runs` must be >= 1, got {runs}")
    if seed < 0:
        raise KerbsightError(f"`seed` must be >= 0, got {seed}")
    directory = resolve_output_directory(out, study)
    if study == "mwoa":
        if any((data, time, model, predictions, random_split, cluster, device, threads, settings, resume)):
            raise KerbsightError("the mwoa study trains no model, and accepts only `out`, `runs` and `seed`")
        results, files = _run_mwoa_experiment(directory, runs, seed)
    elif not data:
        raise KerbsightError(f"the {study} study requires a dataset")
    else:
        results, files = _run_training_experiment(
            study,
            Path(data),
            directory,
            range(seed, seed + runs),
            time=time,
            model=model,
            predictions=predictions or (),
            random_split=random_split,
            cluster=cluster,
            device=device or "auto",
            threads=threads,
            settings=flatten_sections(settings or {}),
            resume=resume,
        )
    results = {"runs": runs, "seed": seed, **results}
    files["results.json"] = json.dumps(results, indent=2) + "\n"
    for name, content in files.items():
        write_atomically(directory / name, content)
    return cast(ReproduceResult, {"files": [str(directory / name) for name in files], **results})


def _run_mwoa_experiment(directory: Path, run_count: int, seed: int) -> tuple[dict[str, Any], OutputFiles]:
    from kerbsight.experiments import mwoa

    for name in ("table1.md", "figure2.png", "results.json"):
        require_new_path(directory / name)
    curves = mwoa.run_benchmarks(run_count, seed)
    results = mwoa.summarize_curves(curves)
    return results, {"table1.md": mwoa.format_tables(results), "figure2.png": mwoa.plot_convergence(curves)}


def _run_training_experiment(
    study: str,
    data: Path,
    directory: Path,
    seeds: range,
    *,
    time: str | float | None,
    model: str | None,
    predictions: Sequence[PathLike],
    random_split: bool,
    cluster: str | None,
    device: str,
    threads: int | None,
    settings: FlatSettings,
    resume: bool,
) -> tuple[dict[str, Any], OutputFiles]:
    from kerbsight.experiments import brpn, wog_yolo
    from kerbsight.experiments.random_split import LEAKY_TITLE_SUFFIX, write_random_split
    from kerbsight.experiments.runner import ExperimentRunner
    from kerbsight.hpo.executors import create_executor

    if (predictions or random_split) and study == "brpn":
        raise KerbsightError("`predictions` and `random_split` apply only to the wog-yolo study")
    if predictions and random_split:
        raise KerbsightError(
            "`predictions` are for the dataset's val split, which `random_split` does not use"
        )
    dataset, thread_count = load_dataset(data), resolve_thread_count(threads)
    if study == "brpn":
        variants = brpn.build_variants(model)
    else:
        variants = wog_yolo.build_variants(model, is_kitti=dataset.protocol == "kitti")
    seconds = resolve_settings(variants[0].settings | {"train.time": time}).train.time
    external_metrics = {
        str(path): evaluate(data, predictions=path, split="val", protocol="paper") for path in predictions
    }
    options = {"device": device, "threads": threads}
    request = {"study": study, "time": seconds, "model": model, "seeds": list(seeds), "settings": settings}
    if random_split:
        data = directory / "random-split"
    with closing(create_executor(1, cluster, thread_count)) as executor:
        runner = ExperimentRunner(
            data.resolve(), directory.resolve(), seconds, seeds, executor, cluster, settings, options
        )
        runner.check_settings(variants)
        _initialize_or_resume_experiment(directory, request | {"random_split": random_split}, resume)
        if random_split:
            if not data.exists():
                write_random_split(dataset, data)
            dataset = load_dataset(data)
        results = runner.run_variants(variants)
    if study == "brpn":
        tables, files = brpn.analyze_results(results, dataset, thread_count)
    else:
        tables, files = wog_yolo.analyze_results(results, data, dataset, thread_count, external_metrics)
    if random_split:
        tables = {title + LEAKY_TITLE_SUFFIX: table for title, table in tables.items()}
    return {"tables": tables}, {"tables.md": format_markdown(tables), **files}


def _initialize_or_resume_experiment(directory: Path, request: dict[str, Any], resume: bool) -> None:
    """Store `request` for a new experiment, or check that it equals the stored request."""
    path, text = directory / REQUEST_FILE, json.dumps({"format": REQUEST_FORMAT, **request}, indent=2) + "\n"
    if not path.exists():
        if resume:
            raise KerbsightError(f"`resume` requires `out` to contain a study, but {path} does not exist")
        RunDirectory(directory).require_unused()
        write_atomically(path, text)
        return
    stored = {"random_split": False} | read_json(path)
    check_format_version(stored.get("format", REQUEST_FORMAT), REQUEST_FORMAT, path)
    if not resume:
        raise KerbsightError(f"{directory} already contains a study; choose another `out`, or add `resume`")
    for name, value in json.loads(text).items():
        if stored.get(name) != value:
            raise KerbsightError(
                f"cannot resume: the study began with {name} = {stored.get(name)}, got {value}"
            )
