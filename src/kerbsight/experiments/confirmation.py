"""The comparison of a search's selected settings with its starting settings, after full-length training."""

from typing import NamedTuple

from kerbsight.data.dataset import Dataset
from kerbsight.data.image_hashes import decode_hashes
from kerbsight.data.splits import split_off_unseen_samples
from kerbsight.evaluation.bootstrap import compute_gain_interval
from kerbsight.evaluation.predictor_evaluation import evaluate_predictor
from kerbsight.evaluation.protocols.registry import SELECTION_PROTOCOL
from kerbsight.inference.predictor import Predictor


class Confirmation(NamedTuple):
    starting_map: float
    selected_map: float
    gain_interval: list[float]
    """The 95% paired bootstrap interval of `selected_map - starting_map`."""

    @property
    def is_significant(self) -> bool:
        return self.gain_interval[0] > 0


def compare_on_selection_set(dataset: Dataset, starting: Predictor, selected: Predictor) -> Confirmation:
    """Evaluate two models that were trained with `data.hold_out_selection`. The val split is not used."""
    metadata = starting.metadata
    samples = split_off_unseen_samples(
        dataset.get_split("train"),
        metadata.class_map,
        metadata.held_out_share,
        decode_hashes(metadata.training_images),
    ).holdout
    baseline, evaluation = (
        evaluate_predictor(model, samples, SELECTION_PROTOCOL) for model in (starting, selected)
    )
    interval = compute_gain_interval(evaluation, baseline)
    return Confirmation(baseline.metrics["map"], evaluation.metrics["map"], interval)
