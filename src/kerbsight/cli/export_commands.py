"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Context, Typer

import kerbsight
from kerbsight.cli import formatting, options
from kerbsight.cli.runner import parse_settings, run_command

app = Typer()


@app.command(rich_help_panel="Deployment")
def export(
    context: Context,
    model: Annotated[Path, options.InputOption(help="kerb-n, a run directory or a .safetensors file.")],
    data: Annotated[
        Path | None, options.InputOption(help="The model's dataset, for --int8, --precision and --recall.")
    ] = None,
    imgsz: options.InputSize = None,
    conf: options.Confidence = None,
    precision: options.Precision = None,
    recall: options.Recall = None,
    config: options.Config = None,
    settings: options.Overrides = None,
    threads: options.Threads = None,
    out: Annotated[
        Path | None, options.OutputOption(help="A new .onnx file. Default: beside the weights.")
    ] = None,
    int8: Annotated[
        bool, options.OutputOption("--int8", help="Quantize to INT8, and show the change in mAP.")
    ] = False,
    symmetric: Annotated[
        bool, options.OutputOption("--symmetric", help="With --int8: without zero points, for TensorRT.")
    ] = False,
    fp16: Annotated[
        bool, options.OutputOption("--fp16", help="Store and compute in half precision.")
    ] = False,
    resolution: Annotated[
        str | None, options.OutputOption(metavar="WxH", help="Use static shapes, for images of this size.")
    ] = None,
    end_to_end: Annotated[
        bool, options.OutputOption("--end-to-end", help="With --resolution: include resizing and NMS.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a model as one ONNX file, verified against torch."""
    run_command(
        context,
        lambda: kerbsight.export(
            model,
            data=data,
            imgsz=imgsz,
            conf=conf,
            precision=precision,
            recall=recall,
            config=config,
            settings=parse_settings(settings),
            threads=threads,
            out=out,
            int8=int8,
            symmetric=symmetric,
            fp16=fp16,
            resolution=resolution,
            end_to_end=end_to_end,
        ),
        formatting.format_export_result,
        as_json,
    )
