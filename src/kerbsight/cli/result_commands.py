"""The commands for evaluation and experiments."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Typer

import kerbsight
from kerbsight.cli import formatting, options
from kerbsight.cli.runner import parse_settings, run_command

app = Typer()


@app.command("eval", rich_help_panel="Evaluation")
def evaluate(
    context: Context,
    data: options.Data,
    model: Annotated[Path | None, options.InputOption(help=options.TRAINED_MODEL_HELP)] = None,
    predictions: Annotated[
        Path | None, options.InputOption(help="A detector's result files, instead of --model.")
    ] = None,
    imgsz: options.InputSize = None,
    split: Annotated[str | None, options.InputOption(help="val (default), train, test or all.")] = None,
    protocol: options.Protocol = None,
    classes: options.Classes = None,
    precision: options.Precision = None,
    recall: options.Recall = None,
    config: options.Config = None,
    settings: options.Overrides = None,
    backend: options.Backend = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
    out: Annotated[Path | None, options.OutputOption(help="A new JSON file for the result.")] = None,
    as_json: options.Json = False,
) -> None:
    """Evaluate a model, or any detector's result files."""
    run_command(
        context,
        lambda: kerbsight.evaluate(
            data,
            model=model,
            predictions=predictions,
            imgsz=imgsz,
            split=split,
            protocol=protocol,
            classes=classes,
            precision=precision,
            recall=recall,
            config=config,
            settings=parse_settings(settings),
            backend=backend,
            device=device,
            threads=threads,
            out=out,
        ),
        formatting.format_evaluation_result,
        as_json,
    )


@app.command(rich_help_panel="Evaluation")
def compare(
    context: Context,
    runs: Annotated[list[Path], Argument(help="Run directories; the first is the baseline.")],
    data: Annotated[
        Path | None, options.InputOption(help="Re-evaluate on this dataset. RUNS may then be model files.")
    ] = None,
    protocol: options.Protocol = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Test whether the mAP differences between runs are significant."""
    run_command(
        context,
        lambda: kerbsight.compare(runs, data=data, protocol=protocol, threads=threads),
        formatting.format_comparison_result,
        as_json,
    )


@app.command(rich_help_panel="Evaluation")
def report(
    context: Context,
    run: Annotated[Path, Argument(help="A finished run's directory.")],
    data: Annotated[
        list[Path] | None, options.InputOption(help="A dataset; repeatable. Default: the run's.")
    ] = None,
    threads: options.Threads = None,
    out: Annotated[
        Path | None, options.OutputOption(help="A new .html file. Default: report.html in the run.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Locate or regenerate a run's HTML report."""
    run_command(
        context,
        lambda: kerbsight.report(run, data=data, threads=threads, out=out),
        formatting.format_file_list,
        as_json,
    )


@app.command(rich_help_panel="Evaluation")
def reproduce(
    context: Context,
    study: Annotated[str, Argument(help="mwoa, wog-yolo or brpn.")],
    data: Annotated[Path | None, Argument(help="The dataset, for wog-yolo and brpn.")] = None,
    model: Annotated[
        str | None, options.InputOption(help="Such as gyolo-n. Default: gyolo-s, or brpn-lite.")
    ] = None,
    predictions: Annotated[
        list[Path] | None, options.InputOption(help="Another detector's results, for wog-yolo; repeatable.")
    ] = None,
    random_split: Annotated[
        bool,
        options.InputOption(
            "--random-split", help="For wog-yolo: a random split of the training images. It leaks."
        ),
    ] = False,
    time: Annotated[
        str | None,
        options.TrainingOption(help="The budget of all training runs together. Default: unlimited."),
    ] = None,
    runs: Annotated[
        int | None, options.TrainingOption(help="Seeds per method. Default: 30 for mwoa, otherwise 3.")
    ] = None,
    seed: Annotated[int, options.TrainingOption(help="The first random seed.")] = 0,
    resume: options.Resume = False,
    settings: options.Overrides = None,
    device: Annotated[str | None, options.HardwareOption(help="auto (default), cpu, cuda or cuda:N.")] = None,
    threads: options.Threads = None,
    cluster: options.Cluster = None,
    out: options.OutputDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Reproduce one of the papers' experiments."""
    run_command(
        context,
        lambda: kerbsight.reproduce(
            study,
            data,
            model=model,
            predictions=predictions,
            random_split=random_split,
            time=time,
            runs=runs,
            seed=seed,
            resume=resume,
            settings=parse_settings(settings),
            device=device,
            threads=threads,
            cluster=cluster,
            out=out,
        ),
        formatting.format_file_list,
        as_json,
    )
