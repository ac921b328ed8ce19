"""The arguments and options that several commands have."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

# `Option`, in one of the groups of --help.
InputOption = partial(Option, rich_help_panel="Model and data")
TrainingOption = partial(Option, rich_help_panel="Training")
SearchOption = partial(Option, rich_help_panel="Hyperparameter search")
ThresholdOption = partial(Option, rich_help_panel="Confidence thresholds")
SettingsOption = partial(Option, rich_help_panel="Settings")
HardwareOption = partial(Option, rich_help_panel="Hardware")
OutputOption = partial(Option, rich_help_panel="Output")

TRAINED_MODEL_HELP = "kerb-n (the bundled model), a run directory, an .onnx file or a .safetensors file."

Data = Annotated[list[Path], Argument(help="Directories of labeled images, or their label files.")]
Architecture = Annotated[
    str | None,
    InputOption(
        help="kerb-n (default), kerb-s, kerb-l, gyolo-s, gyolo-n, yolo5-s, brpn-lite, brpn-vgg16, "
        "faster-rcnn; or a run or weights file to fine-tune."
    ),
]
Classes = Annotated[str | None, InputOption(help="Keep, merge or ignore classes: Car,Van=Car,Tram=ignore.")]
InputSize = Annotated[int | None, InputOption(help="The input's long side, in pixels. Default: automatic.")]
Topic = Annotated[str | None, InputOption(help="The image topic of ROS bags. Default: the longest.")]
Protocol = Annotated[
    str | None, InputOption(help="kitti, coco, voc, voc07 or paper. Default: the dataset format's.")
]

Time = Annotated[str | None, TrainingOption(help="The command's time budget, such as 90s, 10m or 1h30m.")]
Epochs = Annotated[
    float | None, TrainingOption(help="Epochs per training run. With --time, whichever ends first.")
]
Batch = Annotated[int | None, TrainingOption(help="The batch size (train.batch).")]
Seed = Annotated[int | None, TrainingOption(help="The random seed. Default: 0.")]
Resume = Annotated[bool, TrainingOption("--resume", help="Continue the run in --out.")]

Confidence = Annotated[
    float | None, ThresholdOption(help="One confidence threshold for all classes (detect.confidence).")
]
Precision = Annotated[
    float | None, ThresholdOption(help="Select each class's threshold for a target precision, such as 0.9.")
]
Recall = Annotated[float | None, ThresholdOption(help="Select each class's threshold for a target recall.")]

Preset = Annotated[
    str | None, SettingsOption(help="kerb-n-voc, wog-yolo, brpn, brpn-table8, brpn-voc or brpn-kitti.")
]
Config = Annotated[Path | None, SettingsOption(metavar="FILE", help="A YAML file of settings.")]
Overrides = Annotated[
    list[str] | None, SettingsOption("--set", metavar="NAME=VALUE", help="Override one setting; repeatable.")
]

Device = Annotated[str, HardwareOption(help="auto, cpu, cuda or cuda:N.")]
Backend = Annotated[str, HardwareOption(help="auto, onnxruntime, openvino, cuda or torch.")]
Threads = Annotated[int | None, HardwareOption(help="CPU threads. Default: every available core.")]
Cluster = Annotated[str | None, HardwareOption(metavar="ADDRESS", help="A Dask scheduler to train on.")]

OutputDirectory = Annotated[
    Path | None, OutputOption(help="The output directory. Default: a new one under runs/.")
]
Json = Annotated[bool, OutputOption("--json", help="Print one JSON object on stdout, and nothing else.")]
