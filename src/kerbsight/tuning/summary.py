"""The `search` part of `tune`'s result."""

from typing import Any, NotRequired, TypedDict


class TrialSummary(TypedDict):
    number: int
    settings: dict[str, Any]
    steps: int
    score: float | None
    milliseconds: NotRequired[float]


class SearchGain(TypedDict):
    value: float
    """The best trial's score minus trial 0's, on validation images."""
    interval: list[float]
    frames: int


class SearchSummary(TypedDict):
    method: str
    fitness: str
    shared_checkpoint: bool
    selection_frames: int
    default: TrialSummary
    best: TrialSummary | None
    trials: list[TrialSummary]
    chosen: NotRequired[dict[str, Any]]
    """The final model's settings, if there is a best trial."""
    gain: NotRequired[SearchGain]
    """If the best trial is not trial 0, and both trained for the same number of steps."""
    importances: NotRequired[dict[str, float]]
    max_latency: NotRequired[float | None]
    front: NotRequired[list[TrialSummary]]
    """The Pareto front of latency and score."""
