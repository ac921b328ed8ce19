"""Reading the newest frame of a camera or network stream, and reconnecting to it."""

import itertools
import logging
import re
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing

from kerbsight.inference.frames import ErrorHandler, FrameSource, SourceFrame
from kerbsight.utils import limits
from kerbsight.utils.errors import FileError, KerbsightError
from kerbsight.utils.live_capture import Capture, LazyImage

logger = logging.getLogger(__name__)

DEFAULT_RECONNECT_TIMEOUT = 60
RECONNECT_INTERVAL_SECONDS = 0.5
JOIN_TIMEOUT_SECONDS = 1
"""Lets the reader release its device, without waiting for a read that is blocked."""


def parse_resolution(resolution: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,5})x(\d{1,5})", str(resolution))
    if not match or not 0 < int(match[1]) * int(match[2]) <= limits.MAX_IMAGE_PIXELS:
        raise KerbsightError(f"`resolution` must be WIDTHxHEIGHT, such as 1280x720, got {resolution!r}")
    return int(match[1]), int(match[2])


def open_live_source(capture: Capture, reconnect_timeout: float, on_error: ErrorHandler) -> FrameSource:
    """Return a source that connects when iteration starts, and ends with a call of `on_error`."""

    def read_frames() -> Iterator[SourceFrame]:
        stop_event, start_time = threading.Event(), time.monotonic()
        images = (
            (index, time.monotonic() - start_time, *item)
            for index, item in enumerate(_read_with_reconnection(capture, reconnect_timeout, stop_event))
        )
        try:
            with closing(drop_stale_items(images, stop_event)) as newest_images:
                for index, seconds, connection_index, get_pixels in newest_images:
                    if (pixels := get_pixels()) is not None:
                        yield SourceFrame(capture.name, index, pixels, seconds, None, connection_index)
        except FileError as error:
            on_error(error, 0)

    return FrameSource([capture.name], read_frames, live=True)


def _read_with_reconnection(
    capture: Capture, timeout: float, stop_event: threading.Event
) -> Iterator[tuple[int, LazyImage]]:
    """Yield connection index and image. Raise if the first connection, or a reconnection, fails."""
    connection_index, deadline = 0, 0.0
    while not stop_event.is_set():
        has_images, reason = False, "the stream ended"
        try:
            for image in capture.read_images():
                if connection_index and not has_images:
                    logger.info(f"{capture.address}: reconnected")
                has_images = True
                yield connection_index, image
        except FileError as error:
            reason = error.reason
        if has_images:
            connection_index, deadline = connection_index + 1, time.monotonic() + timeout
            logger.warning(f"{capture.address}: disconnected ({reason})")
        if not connection_index:
            raise FileError(capture.address, None, reason)
        if time.monotonic() >= deadline:
            raise FileError(capture.address, None, f"{reason}; `reconnect_timeout` of {timeout:g} s expired")
        stop_event.wait(RECONNECT_INTERVAL_SECONDS)


def drop_stale_items[Item](items: Generator[Item], stop_event: threading.Event) -> Generator[Item]:
    """Read `items` in a background thread, and yield only the newest. Closing sets `stop_event`."""
    condition = threading.Condition()
    pending: list[Item] = []
    exit_errors: list[Exception | None] = []

    def read_continuously() -> None:
        exit_error = None
        try:
            with closing(items):
                for item in itertools.takewhile(lambda _: not stop_event.is_set(), items):
                    with condition:
                        pending[:] = [item]
                        condition.notify()
        except Exception as error:  # raised again in the caller's thread
            exit_error = error
        with condition:
            exit_errors.append(exit_error)
            condition.notify()

    reader = threading.Thread(target=read_continuously, daemon=True)
    reader.start()
    try:
        while True:
            with condition:
                condition.wait_for(lambda: pending or exit_errors)
                if not pending:
                    break
                newest = pending.pop()
            yield newest
    finally:
        stop_event.set()
        if not sys.is_finalizing():
            reader.join(JOIN_TIMEOUT_SECONDS)
    if exit_errors[0]:
        raise exit_errors[0]
