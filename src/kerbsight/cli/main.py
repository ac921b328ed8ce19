"""The `kerbsight` command. Heavy libraries load only once a command runs."""

from typing import Annotated

import typer

import kerbsight
from kerbsight.cli import (
    benchmark_commands,
    data_commands,
    detect_commands,
    export_commands,
    label_commands,
    result_commands,
    training_commands,
)

app = typer.Typer(
    help="Turn labeled road images into a fast, accurate object detector.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
)
for commands in (
    data_commands,
    label_commands,
    training_commands,
    detect_commands,
    export_commands,
    benchmark_commands,
    result_commands,
):
    app.add_typer(commands.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"kerbsight {kerbsight.__version__}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    pass
