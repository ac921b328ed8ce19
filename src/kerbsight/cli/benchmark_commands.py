"""The `bench` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Typer

import kerbsight
from kerbsight.cli import formatting, options
from kerbsight.cli.runner import parse_settings, run_command

app = Typer()


@app.command(rich_help_panel="Deployment")
def bench(
    context: Context,
    model: Annotated[Path, Argument(help=options.TRAINED_MODEL_HELP)],
    source: Annotated[
        Path | None, options.InputOption(help="Images or a video. Default: a synthetic scene.")
    ] = None,
    imgsz: options.InputSize = None,
    frames: Annotated[int, options.InputOption(help="The number of timed iterations.")] = 200,
    config: options.Config = None,
    settings: options.Overrides = None,
    backend: options.Backend = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model's end-to-end latency on this machine."""
    run_command(
        context,
        lambda: kerbsight.bench(
            model,
            source=source,
            imgsz=imgsz,
            frames=frames,
            config=config,
            settings=parse_settings(settings),
            backend=backend,
            device=device,
            threads=threads,
        ),
        formatting.format_benchmark_result,
        as_json,
    )
