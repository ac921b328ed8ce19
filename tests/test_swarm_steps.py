"""One step of each optimizer, compared with manually computed values."""

import numpy as np
import pytest

from kerbsight.swarm import GA, GWO, MWOA, PSO, WOA, RandomSearch, WhaleFOA


class FakeGenerator:
    """Returns `probabilities` for a (population, 1) draw in [0, 1], and otherwise the 0.75 quantile."""

    def __init__(self, probabilities, integers):
        self._probabilities, self._integers = np.array(probabilities)[:, None], np.array(integers)

    def uniform(self, low, high, size):
        is_probability = (low, high, size) == (0, 1, self._probabilities.shape)
        return self._probabilities if is_probability else np.full(size, low + 0.75 * (high - low))

    def integers(self, high, size):
        return self._integers


def create_swarm(probabilities, method=MWOA, integers=(), positions=(1, 2, 4, -2), **options):
    positions = np.array(positions, dtype=float).reshape(4, -1)
    swarm = method([(-10, 10)] * positions.shape[1], population=4, **options)
    swarm.positions, swarm.rng = positions, FakeGenerator(probabilities, integers)
    return swarm


def run_step(swarm, fitness=(1, 2, 4, 8)):
    swarm.tell(fitness)
    return swarm.ask().ravel()


def test_mwoa_warm_up_step():
    # a = 0.1, so A = 0.05 and the guide weights are 0.9, 0.9, 0.9, 0.1. p_h = (1 / 3.75) * 0.05 = 0.01333.
    swarm = create_swarm([0.5, 0.5, 0.013, 0.014])
    swarm.tell([1, 2, 4, 8])
    assert swarm.ask()[:, 0] == pytest.approx(
        [
            (0.895 + 1.76 / 2 + 3.47 / 4 + 0.055) / 2.75,
            (0.845 + 1.79 / 2 + 3.52 / 4 + 0.11 / 2) / 2.25,
            1 - 3 * 1.6487213,
            (0.755 + 1.61 / 2 + 3.32 / 4 - 0.29 / 8) / 1.875,
        ]
    )


def test_mwoa_adaptive_step():
    # a = 2 - (1 / 2)(1 - cos(2 pi / 3)) = 1.25. No fitness improves, so the guides are unchanged.
    swarm = create_swarm([1] * 4, iterations=3, warmup=0)
    swarm.tell([1, 2, 4, 8])
    swarm.positions[0] = 3
    swarm.tell([2, 9, 9, 9])
    assert swarm.ask()[0, 0] == pytest.approx((-1.46875 - 1.0625 / 2 - 0.25 / 4 - 0.65625) / 2.75)


def test_mwoa_failed_individual_never_leads():
    swarm = create_swarm([1] * 4)
    swarm.tell([np.nan, 2, np.inf, np.inf])
    assert swarm.ask()[0, 0] == pytest.approx(1.8 - 0.05 * 0.8)


def test_woa_step():
    # t / T = 1/4, so a = 1.5, A = 0.75 and C = 1.5. The third whale spirals with l = 0.5.
    swarm = create_swarm([0, 0.49, 0.5, 0], WOA, integers=[3] * 4, iterations=4)
    assert run_step(swarm) == pytest.approx(
        [1 - 0.75 * 0.5, 1 - 0.75 * 0.5, 1 - 3 * 1.6487213, 1 - 0.75 * 3.5]
    )


def test_woa_follows_a_random_whale_when_a_is_large():
    swarm = create_swarm([0] * 4, WOA, integers=[2] * 4, iterations=4)
    swarm.rng.uniform = lambda low, high, size: np.full(size, 0 if high == 1 and low == 0 else high)
    # A = 1.5 and C = 2, around the whale at 4.
    assert run_step(swarm) == pytest.approx([4 - 1.5 * 7, 4 - 1.5 * 6, 4 - 1.5 * 4, -10])


def test_whalefoa_step():
    # The best whale moves from (4.8, -32/11) to (3, -4), which is 5 from the origin.
    swarm = create_swarm([0] * 4, WhaleFOA, [0] * 4, positions=[4.8, -32 / 11, *[0] * 6], iterations=4)
    assert run_step(swarm)[:2] == pytest.approx([5, 5])


def test_gwo_step():
    # A = 0.75 and C = 1.5, so the leaders' distances are taken from 1.5, 3 and 6.
    distances = [0.5 + 2 + 5, 0.5 + 1 + 4, 2.5 + 1 + 2, 3.5 + 5 + 8]
    assert run_step(create_swarm([], GWO, iterations=4)) == pytest.approx(
        [(7 - 0.75 * d) / 3 for d in distances]
    )


def test_pso_step():
    # Both acceleration weights are 2.05 * 0.75 = 1.5375, and the velocity limit is 4.
    swarm = create_swarm([], PSO, iterations=4)
    swarm.rng.uniform = lambda low, high, size: np.full(size, 0.75)
    assert run_step(swarm) == pytest.approx([1, 2 - 1.5375, 0, 2])
    # The second particle's fitness is worse. Inertia is now 0.6.
    velocity = 0.6 * -1.5375 + 1.5375 * (2 - 0.4625) + 1.5375 * (1 - 0.4625)
    assert run_step(swarm, [9] * 4)[1] == pytest.approx(0.4625 + velocity)


def test_ga_step():
    # The sorted genes are -2, 4, 2, 1. The first parents have ranks 0, 1, 2, 3; the second have rank 1.
    swarm = create_swarm([], GA, integers=[[[0, 3, 2, 3], [1] * 4], [[2, 1, 3, 3], [3] * 4]])
    draws = iter([[0.7, 0.7, 0.9, 0.7], [0.5, 0.5, 0.5, -0.5], [1, 0.04, 1, 1], [0.9] * 4])
    swarm.rng.uniform = lambda low, high, size: np.reshape(next(draws), size)
    assert run_step(swarm, [8, 4, 2, 1]) == pytest.approx([1, 8, 2, -0.5])


def test_random_search_step():
    assert run_step(create_swarm([0, 0.25, 0.5, 1], RandomSearch)) == pytest.approx([-10, -5, 0, 10])
