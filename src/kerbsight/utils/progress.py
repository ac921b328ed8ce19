"""Progress reporting: a bar on stderr if it is a terminal, and log records otherwise."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

logger = logging.getLogger(__name__)

ProgressCallback = Callable[[float, str], None]
"""Receives the completed fraction and a short note."""

LOG_INTERVAL_SECONDS = 30


def format_value(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def ignore_progress(fraction: float, note: str) -> None:
    """Discard a progress update."""


@contextmanager
def track_progress(title: str) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar or, without a terminal, logs every LOG_INTERVAL_SECONDS.

    No bar is shown if the level set on the `kerbsight` logger itself is above INFO.
    """
    # Not the effective level, which is WARNING in every program that does not configure logging.
    if logging.getLogger("kerbsight").level > logging.INFO or not sys.stderr.isatty():
        yield _create_log_callback(title)
        return
    from rich.progress import Progress, TextColumn

    columns = (*Progress.get_default_columns(), TextColumn("left  {task.fields[note]}", markup=False))
    with Progress(*columns, console=_get_console(), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=1, note="")
        yield lambda fraction, note: bar.update(task, completed=fraction, note=note)


@cache
def _get_console() -> Any:
    """Return the console common to all bars, which lets them nest."""
    from rich.console import Console

    return Console(stderr=True)


def _create_log_callback(title: str) -> ProgressCallback:
    start: tuple[float, float] | None = None
    last_log_time = time.monotonic()

    def log_progress(fraction: float, note: str) -> None:
        nonlocal start, last_log_time
        now = time.monotonic()
        start_time, start_fraction = start = start or (now, fraction)
        if now - last_log_time >= LOG_INTERVAL_SECONDS and fraction > start_fraction:
            last_log_time = now
            remaining_seconds = (now - start_time) * (1 - fraction) / (fraction - start_fraction)
            logger.info(
                f"{title} {fraction:4.0%}  {timedelta(seconds=round(remaining_seconds))} left  {note}"
            )

    return log_progress
