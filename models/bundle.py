"""Write a pretraining run's model into the package, as the bundled `kerb-n`.

    python models/bundle.py RUN

Both files store their convolution weights in FP16, which halves their size. They still compute in FP32.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kerbsight.exporters.onnx_export import export_and_verify_onnx, serialize_with_metadata
from kerbsight.inference.predictor import get_class_thresholds
from kerbsight.models.checkpoint import load_detector, save_weights
from kerbsight.storage.model_paths import BUNDLED_WEIGHTS, find_weights
from kerbsight.utils.concurrency import get_available_cpu_count
from kerbsight.utils.file_io import write_atomically

MAX_INPUT_PIXELS = 832 * 256
MIN_COMPRESSED_SIZE = 1000
"""Smaller tensors stay in FP32, including the first convolution's weights, whose values are very small."""
ROAD_CLASS_MIN_THRESHOLDS = {"car": 0.53} | dict.fromkeys(
    ("person", "cyclist", "bicycle", "motorbike", "bus", "truck"), 0.3
)
OTHER_CLASS_MIN_THRESHOLD = 0.65
"""A run's thresholds suit VOC, which has few empty roads, and many more boats and trains than a road has."""


def compress_initializers(model: onnx.ModelProto) -> None:
    """Store large weights in FP16, each behind a Cast that a runtime folds as it loads the file."""
    for initializer in model.graph.initializer:
        name, values = initializer.name, numpy_helper.to_array(initializer)
        if values.dtype == np.float32 and values.size >= MIN_COMPRESSED_SIZE:
            initializer.CopyFrom(numpy_helper.from_array(values.astype(np.float16), f"{name}/fp16"))
            cast = helper.make_node("Cast", [initializer.name], [name], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast)


def bundle_model(run: Path) -> None:
    detector, metadata = load_detector(find_weights(run))
    metadata = metadata.model_copy(update={"max_input_pixels": MAX_INPUT_PIXELS, "general_purpose": True})
    fitted = zip(metadata.classes, get_class_thresholds(metadata, metadata.detect).tolist(), strict=True)
    metadata = metadata.with_thresholds(
        {
            name: max(round(threshold, 3), ROAD_CLASS_MIN_THRESHOLDS.get(name, OTHER_CLASS_MIN_THRESHOLD))
            for name, threshold in fitted
        }
    )
    weights = {
        name: value.half() if value.numel() >= MIN_COMPRESSED_SIZE else value
        for name, value in detector.state_dict().items()
    }
    save_weights(BUNDLED_WEIGHTS, weights, metadata)
    model = onnx.load_from_string(
        export_and_verify_onnx(load_detector(BUNDLED_WEIGHTS)[0], metadata, get_available_cpu_count())
    )
    compress_initializers(model)
    write_atomically(BUNDLED_WEIGHTS.with_suffix(".onnx"), serialize_with_metadata(model, metadata))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="A run of `kerbsight train --preset kerb-n-voc`.")
    bundle_model(parser.parse_args().run)


if __name__ == "__main__":
    main()
