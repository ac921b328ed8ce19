"""Assigning track IDs with ByteTrack (Zhang et al., 2022)."""

from collections.abc import Generator, Iterable
from dataclasses import replace
from itertools import groupby

import numpy as np

from kerbsight.inference.frames import SourceFrame, get_sequence_name
from kerbsight.structures.boxes import compute_box_sizes
from kerbsight.structures.detections import Detections
from kerbsight.utils.arrays import Array

LOW_SCORE_RATIO = 0.5
"""A box can continue a track if it has this fraction of its class's confidence threshold."""
MAX_LOST_FRAMES = 30
"""A track ends after this many consecutive processed frames without a box."""
HIGH_SCORE, SCORE_THRESHOLD, LOW_SCORE = 0.75, 0.5, 0.25
"""The tracker has one threshold for all classes, so it receives only which side of it a box is on."""


def track_objects(
    results: Iterable[tuple[SourceFrame, Detections]], thresholds: Array
) -> Generator[tuple[SourceFrame, Detections]]:
    """Yield the detections that belong to a track, with `track_ids`, which start at 1 in each sequence.

    A box below its class's confidence in `thresholds` can continue a track, but cannot start one.
    """
    from trackforge import BYTETRACK

    for _, sequence in groupby(results, lambda result: get_sequence_name(result[0].name)):
        tracker = BYTETRACK(SCORE_THRESHOLD, MAX_LOST_FRAMES, det_thresh=SCORE_THRESHOLD)
        connection_index = 0
        for frame, detections in sequence:
            if frame.connection_index != connection_index:
                connection_index = frame.connection_index
                for _ in range(MAX_LOST_FRAMES + 1):  # ends every track, whereas a new tracker reuses IDs
                    tracker.update([])
            boxes = np.hstack([detections.boxes[:, :2], compute_box_sizes(detections.boxes)])
            # The tracker ignores labels. The offset keeps boxes of different classes from matching.
            boxes[:, 1] += 2 * frame.pixels.shape[0] * detections.labels
            scores = np.where(detections.scores >= thresholds[detections.labels], HIGH_SCORE, LOW_SCORE)
            rows = list(zip(boxes.tolist(), scores.tolist(), detections.labels.tolist(), strict=True))
            track_ids = np.zeros(len(detections), int)
            for track_id, *_, index in tracker.update(rows):
                track_ids[index] = track_id
            yield frame, replace(detections, track_ids=track_ids)[track_ids > 0]
