"""The interface of a run's search stage, and its result."""

from dataclasses import dataclass
from typing import NamedTuple

from kerbsight.config.schema import Settings
from kerbsight.models.base import Detector
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.storage.run_directory import INITIAL_STAGE
from kerbsight.training.checkpointing import Checkpointer
from kerbsight.training.training_data import TrainingData
from kerbsight.tuning.summary import SearchSummary


class EvaluationCost(NamedTuple):
    export_seconds: float = 0
    image_seconds: float = 0


@dataclass(frozen=True)
class TuningResult:
    """The final model's `settings`, and the stage whose weights it starts from."""

    settings: Settings
    start_stage: str = INITIAL_STAGE
    summary: SearchSummary | None = None
    reserved_seconds: float = 0
    """The time that `apply_deployment_constraints` will need."""


class SearchStage:
    """The stage of `train`, which keeps the user's settings. `Tuner` is that of `tune`."""

    max_input_size: int | None = None
    """The largest input size of any trial."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def check_feasibility(self, data: TrainingData) -> None:
        """Raise if the images or this machine make the search impossible."""

    def run_search(
        self, data: TrainingData, checkpointer: Checkpointer, deadline: float, cost: EvaluationCost
    ) -> TuningResult:
        """Choose the final settings. All training must end by `deadline`, in seconds on the run's timer."""
        return TuningResult(self._settings)

    def apply_deployment_constraints(self, data: TrainingData, detector: Detector) -> ModelMetadata:
        """Return the metadata with which `detector` meets the latency limit and the objective."""
        return data.metadata

    def close(self) -> None:
        """Release the workers."""
