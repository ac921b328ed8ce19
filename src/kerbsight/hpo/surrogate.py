"""A Gaussian process that predicts a score from the settings and the number of training steps."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.stats import rankdata
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel

from kerbsight.config.loader import FlatSettings
from kerbsight.hpo.history import Trial, TrialTask
from kerbsight.hpo.search_space import SearchSpace
from kerbsight.utils.arrays import Array

MAX_OBSERVATIONS = 240
"""Fitting takes cubic time, so beyond this count only the best and the most recent results are used."""
REFIT_GROWTH = 1.35
LENGTH_SCALE = 1.0
STEPS_LENGTH_SCALE = 3.0
NOISE_LEVEL = 0.01
PRIOR_STD = 1.0
FIT_ITERATIONS = 15
MIN_SIGNIFICANT_GAIN = 0.5
"""Measured in standard deviations of the predicted final score over the space."""


class Surrogate:
    def __init__(self, space: SearchSpace, max_steps: int) -> None:
        self._space, self._max_steps = space, max_steps
        feature_count = space.compute_features(space.encode([space.defaults])).shape[1]
        steps_kernel = RBF([1e6] * feature_count + [STEPS_LENGTH_SCALE], "fixed")
        matern_kernel = Matern([LENGTH_SCALE] * feature_count + [STEPS_LENGTH_SCALE], (0.03, 100), nu=2.5)
        noise_kernel = WhiteKernel(NOISE_LEVEL, (1e-5, 1))
        self._prior = ConstantKernel(1, (0.05, 50)) * matern_kernel + steps_kernel + noise_kernel
        self._kernel, self._kernel_observation_count = self._prior, 0

    def fit(self, results: list[Trial], running_tasks: Sequence[TrialTask] = ()) -> None:
        """Condition the process on `results`.

        The kernel is fitted to a prefix whose length depends only on `len(results)`, so a resumed search
        has the same kernel.
        """
        count = 0
        while (next_count := max(8, int(count * REFIT_GROWTH))) <= len(results):
            count = next_count
        if count != self._kernel_observation_count:
            self._kernel = self._fit_process(self._prior, results[:count], _find_map_estimate).kernel_
            self._kernel_observation_count = count
        self._process = self._fit_process(self._kernel, results, None)
        if running_tasks:
            # Kriging believer: predicted scores count as observed, so that other workers sample elsewhere.
            points = self._space.encode([task.settings for task in running_tasks])
            inputs = self._build_inputs(points, [task.steps for task in running_tasks])
            process = self._process
            self._process = GaussianProcessRegressor(self._kernel, optimizer=None).fit(
                np.vstack([process.X_train_, inputs]), np.append(process.y_train_, process.predict(inputs))
            )

    def predict_final_score(self, points: Array) -> Array:
        """Return the warped score at each of `points` after `max_steps`. Warping preserves only order."""
        return self._process.predict(self._build_inputs(points, self._max_steps))

    def predict_std(self, points: Array, steps: int) -> Array:
        """Return the posterior standard deviation at each of `points` after `steps`, excluding noise."""
        std = self._process.predict(self._build_inputs(points, steps), return_std=True)[1]
        return np.sqrt((std**2 - self._kernel.k2.noise_level).clip(min=1e-9))

    def compute_importances(self) -> dict[str, float]:
        """Return each setting's total-effect Sobol index for the predicted score, normalized to sum to 1."""
        points, resampled_points = self._sample_point_sets()
        baseline_scores, effects = self.predict_final_score(points), []
        for column_mask in np.eye(points.shape[1], dtype=bool):
            scores = self.predict_final_score(np.where(column_mask, resampled_points, points))
            effects.append(np.square(scores - baseline_scores).mean())
        return dict(zip(self._space.dimensions, np.divide(effects, sum(effects) or 1).tolist(), strict=True))

    def revert_insignificant_changes(self, settings: FlatSettings, names: Iterable[str]) -> FlatSettings:
        """Return `settings` with the default for each of `names` whose predicted gain is insignificant."""

        def predict_score(candidate: FlatSettings) -> float:
            return self.predict_final_score(self._space.encode([candidate]))[0]

        score_std = self.predict_final_score(self._sample_point_sets()[0]).std()
        min_score = predict_score(settings) - MIN_SIGNIFICANT_GAIN * score_std
        reversions = [{name: self._space.defaults[name]} for name in names]
        for reversion in sorted(reversions, key=lambda reversion: -predict_score(settings | reversion)):
            if predict_score(settings | reversion) >= min_score:
                settings = settings | reversion
        return settings

    def _sample_point_sets(self) -> Array:
        """Return two fixed uniform samples of the space, with shape (2, 500, d)."""
        return np.random.default_rng(0).random((2, 500, len(self._space.dimensions)))

    def _fit_process(self, kernel: Any, results: list[Trial], optimizer: Any) -> GaussianProcessRegressor:
        targets = _warp_scores(np.array([result.score for result in results], dtype=float))
        priorities = np.maximum(rankdata(targets), np.arange(len(targets)))
        keep_indices = np.argsort(-priorities, kind="stable")[:MAX_OBSERVATIONS]
        points = self._space.encode([results[row].settings for row in keep_indices])
        inputs = self._build_inputs(points, [results[row].steps for row in keep_indices])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return GaussianProcessRegressor(kernel, optimizer=optimizer).fit(inputs, targets[keep_indices])

    def _build_inputs(self, points: Array, steps: Any) -> Array:
        log_step_fractions = np.broadcast_to(np.log(np.divide(steps, self._max_steps)), len(points))
        return np.column_stack([self._space.compute_features(points), log_step_fractions])


def _warp_scores(scores: Array) -> Array:
    """Return standardized scores, with low outliers compressed logarithmically. NaN equals the worst."""
    gaps = np.nanmax(scores, initial=-np.inf) - scores
    gaps = np.nan_to_num(gaps, nan=np.nanmax(gaps, initial=0) or 1)
    warped = -np.log1p(gaps / (np.median(gaps) or gaps.max() or 1))
    return (warped - warped.mean()) / (warped.std() or 1)


def _find_map_estimate(
    compute_cost: Callable[[Array], tuple[float, Array]], prior: Array, bounds: Array
) -> tuple[Array, float]:
    """Return the kernel's log parameters and their cost, under a normal prior that limits overfitting."""

    def compute_regularized_cost(parameters: Array) -> tuple[float, Array]:
        value, gradient = compute_cost(parameters)
        offsets = (parameters - prior) / PRIOR_STD
        return value + offsets @ offsets / 2, gradient + offsets / PRIOR_STD

    solution = minimize(
        compute_regularized_cost, prior, jac=True, bounds=bounds, options={"maxfun": FIT_ITERATIONS}
    )
    return solution.x, solution.fun
