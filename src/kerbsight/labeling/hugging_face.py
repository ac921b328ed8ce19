"""Object detectors of the transformers library. Only safetensors load, and no repository's code runs."""

from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from kerbsight.models.runtime import set_thread_count
from kerbsight.structures.boxes import compute_box_sizes
from kerbsight.structures.detections import Detections
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import KerbsightError

MODEL_FILES = ["*config.json", "model*.safetensors", "model.safetensors.index.json"]
DEFAULT_CONFIDENCE = 0.7
UNUSED_CLASS_NAME = "N/A"
"""The placeholder for the gaps in COCO's category ids."""


class HuggingFaceDetector:
    """`name` is a repository or a directory. In `classes`, an unused label has the name "".

    `processor_options` override the model's preprocessing, such as its `size`.
    """

    def __init__(
        self, name: str, confidence: float | None, threads: int, **processor_options: object
    ) -> None:
        set_thread_count(threads)
        try:
            # Given a repository, transformers may also request a weight conversion, or download kernels.
            path = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=MODEL_FILES)
            options = {"local_files_only": True, "trust_remote_code": False}
            self._processor = AutoImageProcessor.from_pretrained(path, **options, **processor_options)
            self._model = AutoModelForObjectDetection.from_pretrained(
                path, use_safetensors=True, use_kernels=False, **options
            ).eval()
        except Exception as error:  # transformers, the hub client and safetensors have no common base class
            reason = str(error).strip().partition("\n")[0][:300]
            raise KerbsightError(f"{name} cannot be loaded as a safetensors detector: {reason}") from error
        self._confidence = DEFAULT_CONFIDENCE if confidence is None else confidence
        names = self._model.config.id2label
        self.classes = tuple(
            names.get(label, "").replace(UNUSED_CLASS_NAME, "") for label in range(max(names) + 1)
        )

    def __call__(self, pixels: Array) -> Detections:
        """Return the detections in a BGR image."""
        height, width = pixels.shape[:2]
        inputs = self._processor(images=pixels[..., ::-1].copy(), return_tensors="pt")
        with torch.inference_mode():
            (result,) = self._processor.post_process_object_detection(
                self._model(**inputs), threshold=self._confidence, target_sizes=[(height, width)]
            )
        boxes = result["boxes"].float().numpy().clip(0, (width, height) * 2).astype(np.float32)
        scores, labels = result["scores"].float().numpy(), result["labels"].numpy()
        return Detections(boxes, scores, labels, self.classes)[compute_box_sizes(boxes).min(axis=1) > 0]
