"""The GA-SVM: fitted by scikit-learn, with C and gamma from a genetic algorithm, and scored in the graph."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kerbsight.swarm import GA
from kerbsight.utils.arrays import Array

LOG_PARAMETER_BOUNDS = np.log([(0.01, 35_000), (0.0001, 32)])
"""The search bounds of log C and log gamma."""
POPULATION_SIZE, MAX_GENERATIONS = 30, 100
MAX_SAMPLES = 384
"""The size of the balanced training set, which bounds the support vector count and the fit time."""
MAX_SOLVER_ITERATIONS = 3000
MAX_DUAL_COEFFICIENT_SUM = 3000
"""The limit on the sum of absolute dual coefficients. Above it, float32 rounding reorders proposals."""


class Svm(nn.Module):
    """An RBF SVM's decision function, padded to a fixed size. `genes` holds log C and log gamma.

    The output is 0 until fitted values are loaded.
    """

    vectors: Tensor
    weights: Tensor
    intercept: Tensor
    genes: Tensor

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(MAX_SAMPLES, dimensions))
        self.register_buffer("weights", torch.zeros(MAX_SAMPLES))
        self.register_buffer("intercept", torch.zeros(()))
        self.register_buffer("genes", torch.tensor([1, 1 / dimensions]).log())

    def forward(self, points: Tensor) -> Tensor:
        with torch.autocast(points.device.type, enabled=False):
            # With |x - v|^2 expanded, the exponents of all pairs are one matrix product.
            points, vectors = points.float(), self.vectors
            point_norms = (points * points).sum(-1, keepdim=True)
            vector_norms = (vectors * vectors).sum(1, keepdim=True)
            left = torch.cat([points, point_norms, torch.ones_like(points[..., :1])], -1)
            right = torch.cat([2 * vectors, -torch.ones_like(vectors[:, :1]), -vector_norms], 1)
            return (left @ (self.genes[1].exp() * right.T)).exp() @ self.weights + self.intercept


def compute_generation_count(progress: float) -> int:
    """Return the GA's generation count at the training `progress` (Eq. 4), with a minimum of 1."""
    return max(1, round(MAX_GENERATIONS * (1 - progress)))


def sample_balanced_indices(is_object: Array) -> Array:
    """Return up to MAX_SAMPLES indices, with equal numbers of positives and negatives."""
    rng = np.random.default_rng(0)
    groups = [rng.permutation(np.flatnonzero(is_object == label)) for label in (True, False)]
    count = min(MAX_SAMPLES // 2, *map(len, groups))
    return np.concatenate([indices[:count] for indices in groups])


def search_svm_hyperparameters(
    points: Array, is_object: Array, image_ids: Array, start: Array, generation_count: int, target_auc: float
) -> Array:
    """Return the log C and log gamma with the best AUC on a holdout of every second image.

    Args:
        points: The (n, dimensions) embeddings.
        is_object: Their (n,) boolean labels.
        image_ids: The (n,) image of each embedding.
        start: The initial log C and log gamma, which are returned if a split lacks a label.
        generation_count: The maximum number of GA generations.
        target_auc: The AUC at which the search stops early.
    """
    is_holdout = np.unique(image_ids, return_inverse=True)[1] % 2 == 1
    if any(len(set(is_object[mask])) < 2 for mask in (is_holdout, ~is_holdout)):
        return start

    def compute_cost(log_parameters: Array) -> float:
        classifier = fit_svm(points[~is_holdout], is_object[~is_holdout], log_parameters)
        scores = classifier.decision_function(points[is_holdout])
        margins = scores[is_object[is_holdout], None] - scores[~is_object[is_holdout]]
        auc_loss = (1 - np.sign(margins).mean()) / 2
        is_imprecise = np.abs(classifier.dual_coef_).sum() > MAX_DUAL_COEFFICIENT_SUM
        return auc_loss + 1 if is_imprecise else auc_loss

    search = GA(LOG_PARAMETER_BOUNDS, POPULATION_SIZE, generation_count - 1, start=start)
    while not search.done and 1 - search.best_fitness.min() < target_auc:
        search.tell([compute_cost(candidate) for candidate in search.ask()])
    return search.best_positions[search.best_fitness.argmin()]


def fit_svm(points: Array, is_object: Array, log_parameters: Array) -> Any:
    """Return a fitted scikit-learn SVC. `log_parameters` is log C and log gamma."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.svm import SVC

    c, gamma = np.exp(log_parameters).tolist()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return SVC(C=c, gamma=gamma, max_iter=MAX_SOLVER_ITERATIONS, random_state=0).fit(points, is_object)


def convert_to_state_dict(classifier: Any) -> dict[str, Tensor]:
    """Return the state dict of an `Svm` that is equivalent to a fitted scikit-learn SVC."""
    padding = (0, MAX_SAMPLES - len(classifier.support_))
    state = {
        "vectors": np.pad(classifier.support_vectors_, (padding, (0, 0))),
        "weights": np.pad(classifier.dual_coef_[0], padding),
        "intercept": classifier.intercept_[0],
        "genes": np.log([classifier.C, classifier.gamma]),
    }
    return {name: torch.tensor(value, dtype=torch.float32) for name, value in state.items()}
