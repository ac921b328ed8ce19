"""The sentence that states what a hyperparameter search gained."""

from collections.abc import Mapping
from typing import Any


def describe_search_gain(search: Mapping[str, Any]) -> str:
    """Return the verdict for a result's `search` entry that has a best trial, or "" without a comparison."""
    if search["best"]["number"] == 0:
        return "No gain: no trial beat the initial settings."
    if not (gain := search.get("gain")):
        return ""
    low, high = gain["interval"]
    return (
        f"{'Gain' if low > 0 else 'No significant gain'} over the initial settings: {gain['value']:+.2f} "
        f"on {gain['frames']} validation images (95% interval {low:+.2f} to {high:+.2f})."
    )
