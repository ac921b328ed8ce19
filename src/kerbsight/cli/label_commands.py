"""The command that prepares frames for labeling."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Typer

import kerbsight
from kerbsight.cli import formatting, options
from kerbsight.cli.runner import run_command

app = Typer()


@app.command(rich_help_panel="Data")
def label(
    context: Context,
    source: Annotated[Path, Argument(help="A video, a ROS bag, an image, or a directory of these.")],
    count: Annotated[int, options.InputOption(help="The number of frames to select.")] = 200,
    model: Annotated[
        str, options.InputOption(help=f"{options.TRAINED_MODEL_HELP} Or hf:OWNER/NAME, from Hugging Face.")
    ] = "kerb-n",
    exclude: Annotated[
        list[Path] | None,
        options.InputOption(help="An earlier batch, or any directory of images; repeatable."),
    ] = None,
    classes: options.Classes = None,
    imgsz: options.InputSize = None,
    topic: options.Topic = None,
    conf: options.Confidence = None,
    threads: options.Threads = None,
    to: Annotated[str, options.OutputOption(help="cvat, label-studio, coco or yolo.")] = "cvat",
    out: options.OutputDirectory = None,
    resume: Annotated[bool, options.OutputOption("--resume", help="Continue after an interruption.")] = False,
    as_json: options.Json = False,
) -> None:
    """Select frames from recordings, and pre-label them."""
    run_command(
        context,
        lambda: kerbsight.label(
            source,
            model,
            count=count,
            to=to,
            out=out,
            exclude=exclude or (),
            classes=classes,
            conf=conf,
            imgsz=imgsz,
            topic=topic,
            threads=threads,
            resume=resume,
        ),
        formatting.format_label_result,
        as_json,
    )
