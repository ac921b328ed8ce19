"""The `detect` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Typer

import kerbsight
from kerbsight.cli import formatting, options
from kerbsight.cli.runner import parse_settings, run_command

app = Typer()


@app.command(rich_help_panel="Deployment")
def detect(
    context: Context,
    source: Annotated[
        str,
        Argument(help="An image, directory, video, ROS bag, stream URL, or camera index or device."),
    ],
    model: Annotated[Path, options.InputOption(help=options.TRAINED_MODEL_HELP)] = Path("kerb-n"),
    imgsz: options.InputSize = None,
    topic: options.Topic = None,
    resolution: Annotated[
        str | None, options.InputOption(metavar="WxH", help="The frame size of a camera or URL.")
    ] = None,
    reconnect_timeout: Annotated[
        float, options.InputOption(help="Seconds to retry after a camera or URL disconnects, or inf.")
    ] = 60,
    conf: options.Confidence = None,
    config: options.Config = None,
    settings: options.Overrides = None,
    backend: options.Backend = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
    out: Annotated[
        Path | None,
        options.OutputOption(help="The output directory, or - for stdout. Default: a new one under runs/."),
    ] = None,
    format: Annotated[str, options.OutputOption(help="jsonl, kitti, coco, yolo or mot.")] = "jsonl",
    draw: Annotated[bool, options.OutputOption(help="Write annotated images or video.")] = True,
    track: Annotated[bool, options.OutputOption("--track", help="Assign track IDs.")] = False,
    as_json: options.Json = False,
) -> None:
    """Detect objects in images, video or a live stream."""
    run_command(
        context,
        lambda: kerbsight.detect(
            source,
            model=model,
            imgsz=imgsz,
            topic=topic,
            resolution=resolution,
            reconnect_timeout=reconnect_timeout,
            conf=conf,
            config=config,
            settings=parse_settings(settings),
            backend=backend,
            device=device,
            threads=threads,
            out=out,
            format=format,
            draw=draw,
            track=track,
        ),
        formatting.format_detection_result,
        as_json,
        streams_to_stdout=out == Path("-"),
    )
