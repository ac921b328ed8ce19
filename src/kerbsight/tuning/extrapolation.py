"""Extrapolation of the best short trial's settings to the longer final training run."""

from kerbsight.config.loader import FlatSettings
from kerbsight.hpo.history import Trial
from kerbsight.hpo.surrogate import Surrogate
from kerbsight.tuning.time_budget import HYBRID_TRAINING_COUNT

SEED_NOISE_FRACTION = 0.05
"""The typical relative score difference between runs that differ only in their seed."""
LR_SETTING = "train.lr"
LR_SCALING_EXPONENT = 0.32
"""The optimal learning rate decreases with this power of the step count (Bjorck et al., ICLR 2025)."""


def extrapolate_settings(best: Trial, baseline: Trial, surrogate: Surrogate) -> FlatSettings:
    """Return the architecture of `best`, with those of its other changes that improve on `baseline`."""
    revertible_paths = [path for path in best.settings if not path.startswith("model.")]
    is_within_noise = baseline.score and (best.score or 0) < (1 + SEED_NOISE_FRACTION) * baseline.score
    if is_within_noise and baseline.steps == best.steps:
        return best.settings | {path: baseline.settings[path] for path in revertible_paths}
    settings = surrogate.revert_insignificant_changes(best.settings, revertible_paths)
    if LR_SETTING in settings and settings[LR_SETTING] > baseline.settings[LR_SETTING]:
        scaled_lr = settings[LR_SETTING] / HYBRID_TRAINING_COUNT**LR_SCALING_EXPONENT
        return settings | {LR_SETTING: max(scaled_lr, baseline.settings[LR_SETTING])}
    return settings
