"""Observers of `train` and `tune`."""

from collections.abc import Mapping
from typing import Any

from kerbsight.utils.file_io import PathLike


class Callback:
    """Subclass this, override any of the methods, and pass instances as `callbacks=`.

    They run in the calling process. An exception stops the run, which can then be resumed.
    """

    def on_step_end(self, step: int, metrics: Mapping[str, float]) -> None:
        """Receive `epoch`, `lr` and each `loss/NAME` after a step of the final training, counted from 1."""

    def on_validation_end(self, step: int, map: float) -> None:
        """Receive the mAP, in percent, of the weights after `step` on a subset of the validation split."""

    def on_trial_end(self, number: int, settings: Mapping[str, Any], score: float | None) -> None:
        """Receive a trial's score, or None if it failed. A promoted trial is reported after each rung."""

    def on_run_end(self, result: Mapping[str, Any]) -> None:
        """Receive the result that `train` or `tune` is about to return."""


class TensorBoardCallback(Callback):
    """Writes losses, learning rates and scores to `log_directory`. Needs the `tensorboard` extra."""

    def __init__(self, log_directory: PathLike) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(log_directory))

    def on_step_end(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def on_validation_end(self, step: int, map: float) -> None:
        self._writer.add_scalar("validation/map", map, step)

    def on_trial_end(self, number: int, settings: Mapping[str, Any], score: float | None) -> None:
        if score is not None:
            self._writer.add_scalar("search/score", score, number)

    def on_run_end(self, result: Mapping[str, Any]) -> None:
        self._writer.add_scalar("final/map", result["map"], result["steps"])
        self._writer.close()
