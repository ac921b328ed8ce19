"""The commands for datasets."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Typer

import kerbsight
from kerbsight.cli import formatting, options
from kerbsight.cli.runner import run_command

app = Typer()


@app.command(rich_help_panel="Data")
def check(
    context: Context,
    data: options.Data,
    model: Annotated[
        str | None, options.InputOption(help="A trained model, to rank likely label errors.")
    ] = None,
    classes: options.Classes = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Show dataset statistics, and find invalid files and leakage."""
    run_command(
        context,
        lambda: kerbsight.check(data, model=model, classes=classes, threads=threads),
        formatting.format_check_result,
        as_json,
    )


@app.command(rich_help_panel="Data")
def convert(
    context: Context,
    data: options.Data,
    to: Annotated[str, options.OutputOption(help="kitti, voc, yolo or coco.")],
    classes: options.Classes = None,
    out: options.OutputDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Copy a dataset into another format."""
    run_command(
        context,
        lambda: kerbsight.convert(data, to=to, classes=classes, out=out),
        formatting.format_conversion_result,
        as_json,
    )


@app.command(rich_help_panel="Data")
def fetch(
    context: Context,
    name: Annotated[str, Argument(help="kitti (12 GB) or voc (3 GB).")],
    mirror: Annotated[
        str | None, options.InputOption(metavar="URL", help="Another server with the same archives.")
    ] = None,
    out: Annotated[
        Path | None, options.OutputOption(help="A new directory. Default: the dataset's name.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Download a public dataset."""
    run_command(
        context, lambda: kerbsight.fetch(name, mirror=mirror, out=out), formatting.format_file_list, as_json
    )
