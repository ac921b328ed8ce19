"""The commands for training."""

from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Context, Typer
from typer.core import TyperCommand, TyperOption

import kerbsight
from kerbsight.cli import formatting, options
from kerbsight.cli.runner import parse_settings, run_command

app = Typer()


class TuneCommand(TyperCommand):
    """Reads the search methods from the settings schema only for --help, since it is slow to import."""

    def format_help(self, *arguments: Any, **keywords: Any) -> None:
        from kerbsight.config.schema import SearchMethod, SearchSettings

        for option in self.params:
            if isinstance(option, TyperOption) and option.name == "method":
                option.help = f"{', '.join(get_args(SearchMethod))}. Default: {SearchSettings().method}."
        super().format_help(*arguments, **keywords)


@app.command(rich_help_panel="Training")
def train(
    context: Context,
    data: options.Data,
    model: options.Architecture = None,
    classes: options.Classes = None,
    imgsz: options.InputSize = None,
    time: options.Time = None,
    epochs: options.Epochs = None,
    batch: options.Batch = None,
    seed: options.Seed = None,
    resume: options.Resume = False,
    preset: options.Preset = None,
    config: options.Config = None,
    settings: options.Overrides = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    out: options.OutputDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Train a detector, export it to ONNX and evaluate it."""
    run_command(
        context,
        lambda: kerbsight.train(
            data,
            model=model,
            classes=classes,
            imgsz=imgsz,
            time=time,
            epochs=epochs,
            batch=batch,
            seed=seed,
            resume=resume,
            preset=preset,
            config=config,
            settings=parse_settings(settings),
            device=device,
            threads=threads,
            out=out,
        ),
        formatting.format_training_result,
        as_json,
    )


@app.command(cls=TuneCommand, rich_help_panel="Training")
def tune(
    context: Context,
    data: options.Data,
    model: options.Architecture = None,
    classes: options.Classes = None,
    imgsz: options.InputSize = None,
    time: options.Time = None,
    epochs: options.Epochs = None,
    batch: options.Batch = None,
    seed: options.Seed = None,
    resume: options.Resume = False,
    method: Annotated[str | None, options.SearchOption()] = None,
    space: Annotated[
        Path | None, options.SearchOption(metavar="FILE", help="A YAML file of the search space.")
    ] = None,
    objective: Annotated[
        str | None,
        options.SearchOption(
            help="ap (default), ap:CLASS, paper, or recall:CLASS@RATE in false positives per image."
        ),
    ] = None,
    max_latency: Annotated[
        str | None,
        options.SearchOption(help="Also search width and input size, within a latency such as 15ms."),
    ] = None,
    preset: options.Preset = None,
    config: options.Config = None,
    settings: options.Overrides = None,
    backend: options.Backend = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
    workers: Annotated[
        int, options.HardwareOption(help="Parallel trials; one per GPU if there are GPUs.")
    ] = 1,
    cluster: options.Cluster = None,
    out: options.OutputDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Search for hyperparameters, then train with the best."""
    run_command(
        context,
        lambda: kerbsight.tune(
            data,
            model=model,
            classes=classes,
            imgsz=imgsz,
            time=time,
            epochs=epochs,
            batch=batch,
            seed=seed,
            resume=resume,
            method=method,
            space=space,
            objective=objective,
            max_latency=max_latency,
            backend=backend,
            preset=preset,
            config=config,
            settings=parse_settings(settings),
            device=device,
            threads=threads,
            workers=workers,
            cluster=cluster,
            out=out,
        ),
        formatting.format_training_result,
        as_json,
    )


@app.command(rich_help_panel="Training")
def demo(
    context: Context,
    time: options.Time = "50s",
    settings: options.Overrides = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    out: options.OutputDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Train, evaluate and detect on synthetic scenes, in a minute."""
    run_command(
        context,
        lambda: kerbsight.demo(
            time=time, settings=parse_settings(settings), device=device, threads=threads, out=out
        ),
        formatting.format_demo_result,
        as_json,
    )
