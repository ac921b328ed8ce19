"""The accuracy of `detect --track` according to TrackEval, and the time that tracking adds to a frame.

python benchmarks/tracking.py WORK VIDEO LABELS ENVIRONMENT [--model kerb-n] [--class-name person]

LABELS is the MOT15 `gt.txt` of VIDEO. ENVIRONMENT is a virtual environment with `trackeval`, which requires a
second OpenCV. For PETS09-S2L1, the video is OpenCV's `samples/data/vtest.avi`.
"""

import argparse
import itertools
import json
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from measure import measure_command

import kerbsight
from kerbsight.inference.sources import open_source

TIMED_FRAME_COUNT, ROUND_COUNT = 200, 5
TRACKEVAL_PROGRAM = """
import json, sys
from trackeval import datasets, metrics

labels, work, name, sequence, frame_count = sys.argv[1:]
dataset = datasets.MotChallenge2DBox({
    "BENCHMARK": "MOT15", "GT_LOC_FORMAT": labels, "SEQ_INFO": {sequence: int(frame_count)},
    "TRACKERS_FOLDER": work, "TRACKERS_TO_EVAL": [name], "TRACKER_SUB_FOLDER": "", "SKIP_SPLIT_FOL": True,
})
data = dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data(name, sequence), "pedestrian")
scores = {}
for metric in (metrics.HOTA(), metrics.CLEAR(), metrics.Identity()):
    scores |= metric.eval_sequence(data)
summary = {key: round(100 * scores[key].mean(), 1) for key in ("HOTA", "DetA", "AssA", "MOTA", "IDF1")}
print(json.dumps(summary | {"ID switches": int(scores["IDSW"])}))
"""


def score_tracks(arguments: argparse.Namespace, name: str) -> dict[str, float]:
    """Track only `class_name`, and return TrackEval's metrics."""
    predictor = kerbsight.load(arguments.model)
    threshold = float(predictor.thresholds[predictor.classes.index(arguments.class_name)])
    settings = {"detect.confidence": 1, "detect.class_confidence": {arguments.class_name: threshold}}
    result = kerbsight.detect(
        arguments.video,
        arguments.model,
        out=arguments.work / name,
        format="mot",
        draw=False,
        settings=settings,
    )
    command = (arguments.environment / "bin/python", "-c", TRACKEVAL_PROGRAM, arguments.labels)
    output = measure_command(*command, arguments.work, name, arguments.video.stem, result["frames"]).output
    return json.loads(output.splitlines()[-1])


def measure_frame_times(model: str, video: Path) -> list[float]:
    """Return the mean milliseconds per decoded frame without and with tracking, from alternating calls."""
    predictor = kerbsight.load(model)
    images = [frame.pixels for frame in itertools.islice(open_source(video), TIMED_FRAME_COUNT)]
    seconds = np.zeros((ROUND_COUNT, 2))
    for round_index in range(ROUND_COUNT):
        streams = [predictor.stream(images, track=track) for track in (False, True)]
        for index in range(len(images)):
            for stream_index in (index % 2, 1 - index % 2):  # the second call finds the image in the cache
                start_time = time.perf_counter()
                next(streams[stream_index])
                seconds[round_index, stream_index] += time.perf_counter() - start_time
    return (1000 * np.median(seconds, axis=0) / len(images)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("work", "video", "labels", "environment"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="kerb-n")
    parser.add_argument("--class-name", default="person")
    arguments = parser.parse_args()
    print("With low-score boxes:", score_tracks(arguments, "default"))
    with patch("kerbsight.inference.predictor.LOW_SCORE_RATIO", 1):
        print("Without them:", score_tracks(arguments, "high-scores"))
    untracked, tracked = measure_frame_times(arguments.model, arguments.video)
    overhead = tracked / untracked - 1
    print(f"{untracked:.2f} ms per frame, {tracked:.2f} ms with tracking: {overhead:+.1%} (target: 10%)")


if __name__ == "__main__":
    main()
