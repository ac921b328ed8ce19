"""Measuring a predictor's end-to-end latency, without image decoding."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from kerbsight.inference.predictor import Predictor
from kerbsight.utils.arrays import Array
from kerbsight.utils.progress import track_progress

WARMUP_ITERATIONS = 10
ESTIMATE_MAX_ITERATIONS, ESTIMATE_SECONDS = 30, 1.5


def estimate_latency(predictor: Predictor, image: Array) -> dict[str, Any]:
    """Return `measure_latency` for `image`, with an iteration count that takes about ESTIMATE_SECONDS."""
    start_time = time.perf_counter()
    predictor(image)
    seconds = time.perf_counter() - start_time
    iteration_count = int(np.clip(ESTIMATE_SECONDS / seconds, 2, ESTIMATE_MAX_ITERATIONS))
    return measure_latency(predictor, [image], iteration_count, warmup_count=iteration_count // 3)


def measure_latency(
    predictor: Predictor, images: Sequence[Array], iteration_count: int, warmup_count: int = WARMUP_ITERATIONS
) -> dict[str, Any]:
    """Return the throughput and latency percentiles of `iteration_count` calls, cycling over `images`."""
    seconds = np.zeros(warmup_count + iteration_count)
    with track_progress("timing") as on_progress:
        for index in range(len(seconds)):
            start_time = time.perf_counter()
            predictor(images[index % len(images)])
            seconds[index] = time.perf_counter() - start_time
            on_progress(index / len(seconds), "")
    percentiles = np.percentile(1000 * seconds[warmup_count:], [50, 90, 99, 100]).round(3).tolist()
    return {
        "fps": round(iteration_count / float(seconds[warmup_count:].sum()), 2),
        "milliseconds": dict(zip(("p50", "p90", "p99", "max"), percentiles, strict=True)),
        "frames": iteration_count,
        "width": images[0].shape[1],
        "height": images[0].shape[0],
        "input_size": predictor.metadata.get_input_size(*images[0].shape[1::-1]),
        "precision": predictor.metadata.precision,
    }
