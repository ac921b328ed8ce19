import logging
import sys

import pytest
import rich.progress

from kerbsight.utils.progress import track_progress


@pytest.mark.parametrize(
    ("level", "expected_bar_count"),
    [(logging.NOTSET, 1), (logging.INFO, 1), (logging.WARNING, 0), (logging.ERROR, 0)],
)
def test_a_logger_level_above_info_hides_the_progress_bar(level, expected_bar_count, monkeypatch, caplog):
    started_bars = []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(rich.progress.Progress, "start", lambda bar: started_bars.append(bar))
    with caplog.at_level(level, "kerbsight"), track_progress("reading images") as on_progress:
        on_progress(0.5, "")
    assert len(started_bars) == expected_bar_count
