"""The CPU cores available to this process, and thread pools for work that releases the GIL."""

import math
import os
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2

from kerbsight.utils.errors import KerbsightError

CPU_STATISTICS_PATH = Path("/proc/stat")
LOAD_INTERVAL_SECONDS = 0.5
NEGLIGIBLE_LOAD = 0.25
"""In cores. A busy process that shares a core with one of this process's threads still gets 0.5."""


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def get_available_cpu_count() -> int:
    """Return the CPU count within the affinity mask and cgroup quota, divided among torchrun's ranks."""
    cores = min(os.process_cpu_count() or 1, cv2.getNumberOfCPUs())
    return max(1, cores // int(os.environ["LOCAL_WORLD_SIZE"])) if is_under_torchrun() else cores


class CpuLoadMonitor:
    """Measures how many cores of the affinity mask other processes leave free. Only Linux reports that."""

    def __init__(self) -> None:
        self._free_core_count = os.process_cpu_count() or 1
        self._previous_sample = time.perf_counter(), _read_other_cpu_seconds()

    def get_free_core_count(self) -> int:
        """Return the count over the last interval of at least LOAD_INTERVAL_SECONDS. It is at least 1."""
        (previous_time, previous_seconds), now = self._previous_sample, time.perf_counter()
        if now - previous_time >= LOAD_INTERVAL_SECONDS:
            seconds = _read_other_cpu_seconds()
            busy_count = math.ceil((seconds - previous_seconds) / (now - previous_time) - NEGLIGIBLE_LOAD)
            self._free_core_count = max(1, (os.process_cpu_count() or 1) - busy_count)
            self._previous_sample = now, seconds
        return self._free_core_count


def _read_other_cpu_seconds() -> float:
    """Return the user, nice and system time of the affinity mask's cores, less this process's CPU time."""
    try:
        rows = map(str.split, CPU_STATISTICS_PATH.read_text().splitlines())
    except OSError:
        return 0
    core_names = {f"cpu{index}" for index in os.sched_getaffinity(0)}
    tick_count = sum(int(count) for name, *counts in rows if name in core_names for count in counts[:3])
    return tick_count / os.sysconf("SC_CLK_TCK") - time.process_time()


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result]:
    """Yield `function(item)` in order, up to `2 * workers` items ahead. With 0 workers, use no thread."""
    if not workers:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        yield from pool.map(function, items, buffersize=2 * workers)


def resolve_thread_count(threads: int | None) -> int:
    """Return `threads`, or the available CPU count if it is None."""
    if threads is not None and threads < 1:
        raise KerbsightError(f"`threads` must be at least 1, got {threads}")
    return threads or get_available_cpu_count()
