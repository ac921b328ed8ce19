"""`demo`: training, evaluation and detection on synthetic street scenes."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from kerbsight.callbacks import Callback
from kerbsight.data.class_mapping import ClassOption
from kerbsight.data.synthetic import write_synthetic_dataset
from kerbsight.pipelines.detect import detect
from kerbsight.pipelines.train import TrainResult, train
from kerbsight.storage.run_directory import resolve_output_directory
from kerbsight.utils.file_io import PathLike, require_new_path

logger = logging.getLogger(__name__)


class DemoResult(TrainResult):
    synthetic: bool
    pictures: str
    """The directory of annotated images."""


def demo(
    out: PathLike | None = None,
    time: str | float | None = "50s",
    *,
    model: PathLike | None = None,
    preset: str | None = None,
    classes: ClassOption = None,
    epochs: float | None = None,
    imgsz: int | None = None,
    batch: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    threads: int | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
) -> DemoResult:
    """Fine-tune the bundled model on synthetic scenes, evaluate it, and annotate unseen scenes.

    The parameters that are not listed here are those of `train`.

    Args:
        out: A new directory for the data, the run and the annotated images. The default is under `runs/`.
        time: The training budget, such as `"10m"`, or seconds.

    Returns:
        What `kerbsight demo --json` prints: the result of `train`, with `synthetic` and `pictures`.
    """
    output_directory = resolve_output_directory(out, "demo")
    require_new_path(output_directory)
    logger.info("The scenes are synthetic: the mAP verifies the installation, not accuracy on real roads.")
    data, run = output_directory / "data", output_directory / "run"
    write_synthetic_dataset(data, sequence_count=60, frames_per_sequence=5, seed=0)
    unseen_images = write_synthetic_dataset(
        output_directory / "unseen", sequence_count=8, frames_per_sequence=1, seed=1
    )
    result = train(
        data,
        model=model,
        preset=preset,
        classes=classes,
        time=time,
        epochs=epochs,
        imgsz=imgsz,
        batch=batch,
        out=run,
        seed=seed,
        device=device,
        threads=threads,
        config=config,
        settings=settings,
        callbacks=callbacks,
    )
    detection_result = detect(unseen_images, run, out=output_directory / "pictures", threads=threads)
    return {**result, "synthetic": True, "pictures": detection_result["out"]}
