"""The best trial's gain over the given settings, with a confidence interval."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import stdtrit

from kerbsight.evaluation.bootstrap import get_resampling_units
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.tuning.summary import SearchGain
from kerbsight.utils.arrays import Array

MAX_GROUP_COUNT = 10


def estimate_gain(
    best: Evaluation, baseline: Evaluation, score_evaluation: Callable[[Evaluation], float]
) -> SearchGain | None:
    """Return the difference of two evaluations on the same images, or None if there is only one image.

    The 95% interval is from a paired delete-a-group jackknife, which needs only the objective's value.
    """
    group_ids = get_resampling_units(best.samples)[1] % MAX_GROUP_COUNT
    group_count = int(group_ids.max()) + 1
    if group_count < 2:
        return None

    def compute_difference(mask: Array) -> float:
        indices = np.flatnonzero(mask).tolist()
        best_score, baseline_score = (
            score_evaluation(each.select_images(indices)) for each in (best, baseline)
        )
        return best_score - baseline_score

    differences = [compute_difference(group_ids != group_id) for group_id in range(group_count)]
    margin = float(stdtrit(group_count - 1, 0.975) * math.sqrt(group_count - 1) * np.std(differences))
    gain = score_evaluation(best) - score_evaluation(baseline)
    return SearchGain(value=gain, interval=[gain - margin, gain + margin], frames=len(best.samples))
