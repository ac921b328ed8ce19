"""BRPN compared with torchvision's Faster R-CNN, with the same pretrained backbone and input size, on KITTI.

python benchmarks/two_stage.py train WORK [--minutes 60] [--threads N]    the peer's accuracy
python benchmarks/two_stage.py speed WORK RUN [--threads N]               the latency of a run and of its peer
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import get_data_path
from torch import Tensor, nn
from torchvision.models import vgg16
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign

import kerbsight
from kerbsight.config.loader import flatten_settings, resolve_settings
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.data.loading.training_images import load_training_images
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.protocols.registry import PROTOCOLS
from kerbsight.exporters.quantization import quantize_model
from kerbsight.inference.backends.onnx_runtime import load_onnx_predictor
from kerbsight.models.backbones.timm_backbone import Backbone
from kerbsight.models.runtime import configure_cpu_runtime
from kerbsight.utils.concurrency import get_available_cpu_count
from kerbsight.utils.image_io import read_image

LITE_SETTINGS = resolve_settings({"model.name": "brpn-lite", "model.backbone": "mobilenetv4_slim"})
INPUT_SIZE = 832
PROPOSAL_COUNT = 300
BATCH_SIZE = 4
LR = 1e-3
SIZE_OPTIONS = {"min_size": INPUT_SIZE, "max_size": INPUT_SIZE, "rpn_post_nms_top_n_test": PROPOSAL_COUNT}


class FpnBackbone(nn.Module):
    """brpn-lite's backbone with torchvision's FPN, at brpn-lite's width."""

    def __init__(self) -> None:
        super().__init__()
        self.body: Any = Backbone(LITE_SETTINGS.model, (8, 16, 32))
        self.out_channels = flatten_settings(LITE_SETTINGS)["model.channels"]
        self.pyramid = FeaturePyramidNetwork(self.body.channels, self.out_channels)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        levels = self.body.network(images.contiguous(memory_format=torch.channels_last))[-3:]
        return self.pyramid(dict(zip("012", levels, strict=True)))


def build_lite_peer() -> FasterRCNN:
    """Return a Faster R-CNN with anchors for KITTI and, for speed, 1/4 of the default training RoIs."""
    anchors = AnchorGenerator(((16, 24), (36, 56), (90, 150)), ((0.5, 1.0, 2.5),) * 3)
    pooling = MultiScaleRoIAlign(["0", "1", "2"], 7, 2, canonical_scale=64)
    model = FasterRCNN(
        FpnBackbone(),
        4,
        rpn_anchor_generator=anchors,
        box_roi_pool=pooling,
        box_batch_size_per_image=128,
        rpn_pre_nms_top_n_train=500,
        rpn_post_nms_top_n_train=500,
        **SIZE_OPTIONS,
    )
    return model.to(memory_format=torch.channels_last)


def build_vgg_peer() -> FasterRCNN:
    """Return a VGG-16 Faster R-CNN. Its random weights detect nothing, so postprocessing is minimal."""
    features = vgg16().features[:-1]
    features.out_channels = 512
    anchors = AnchorGenerator(((32, 64, 128),), ((0.5, 1.0, 2.0),))
    model = FasterRCNN(
        features,
        4,
        rpn_anchor_generator=anchors,
        box_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        **SIZE_OPTIONS,
    )
    return model.to(memory_format=torch.channels_last)


def convert_to_tensor(image: Any) -> Tensor:
    return torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1) / 255


def train_peer(work_directory: Path, minutes: float, threads: int) -> None:
    """Train and evaluate the peer. Unlike `kerbsight train --time`, `minutes` covers only training."""
    dataset = load_dataset(get_data_path("kitti"))
    class_map, rng = dataset.build_class_map(LITE_SETTINGS.data), np.random.default_rng(0)
    samples = dataset.get_split("train")
    images_by_sample = load_training_images(
        samples, class_map, INPUT_SIZE, LITE_SETTINGS.data.cache_mb, threads
    )
    training_images = list(images_by_sample.values())
    torch.manual_seed(0)
    model = build_lite_peer().train()
    model.backbone.body.load_pretrained(
        lambda: torch.from_numpy(BatchLoader(training_images, LITE_SETTINGS).get_batch(0).images)
    )
    optimizer = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad], weight_decay=0.02
    )
    start_time, steps = time.monotonic(), 0
    while (progress := (time.monotonic() - start_time) / (60 * minutes)) < 1:
        steps += 1
        optimizer.param_groups[0]["lr"] = LR * min(1, steps / 100, (1 - progress) / 0.6)
        images, targets = [], []
        for training_image in (
            training_images[row] for row in rng.integers(len(training_images), size=BATCH_SIZE)
        ):
            image, boxes = training_image.load_pixels(), training_image.boxes.copy()
            is_object = training_image.labels >= 0
            if rng.random() < 0.5:
                image, boxes[:, [0, 2]] = image[:, ::-1], training_image.size[0] - boxes[:, [2, 0]]
            images.append(convert_to_tensor(image))
            targets.append(
                {
                    "boxes": torch.tensor(boxes[is_object]).float(),
                    "labels": torch.tensor(training_image.labels[is_object] + 1),
                }
            )
        loss: Any = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if steps % 200 == 0:
            print(f"step {steps}, {progress:.0%}, loss {loss.item():.3f}", flush=True)
    work_directory.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), work_directory / "peer.pt")
    model.eval().roi_heads.score_thresh = 0.01
    results = []
    with torch.inference_mode():
        for sample in dataset.get_split("val"):
            (prediction,) = model([convert_to_tensor(read_image(sample.path))])
            columns = (
                prediction["boxes"].numpy(),
                prediction["scores"].numpy(),
                prediction["labels"].numpy() - 1,
            )
            results.append(kerbsight.Detections(*columns, class_map.classes))
    metrics = Evaluation(PROTOCOLS["kitti"], dataset.get_split("val"), results, class_map).metrics
    class_aps = {name: round(row["ap"], 1) for name, row in metrics["classes"].items()}
    print(f"{steps} steps: {metrics['map']:.1f}", class_aps)


@torch.inference_mode()
def compare_latency(work_directory: Path, run: Path, threads: int) -> None:
    predictor = load_onnx_predictor(run / "model.onnx", threads)
    assert predictor.metadata.input_size == INPUT_SIZE
    is_lite = predictor.metadata.model["name"] == LITE_SETTINGS.model.name
    samples = load_dataset(get_data_path("kitti")).get_split("train")[: 20 if is_lite else 5]
    images = [read_image(sample.path) for sample in samples]
    peer = (build_lite_peer() if is_lite else build_vgg_peer()).eval()
    if is_lite:
        peer.load_state_dict(torch.load(work_directory / "peer.pt"))
    int8_model = quantize_model((run / "model.onnx").read_bytes(), predictor.metadata, samples[:2])
    detectors: dict[str, Callable[[Any], Any]] = {
        "exported": predictor,
        "INT8": load_onnx_predictor(int8_model, threads),
        "torchvision": lambda image: peer([convert_to_tensor(image)]),
    }
    seconds: dict[str, list[float]] = {name: [] for name in detectors}
    for _ in range(3):
        for name, detect in detectors.items():
            for image in images:
                start_time = time.perf_counter()
                detect(image)
                seconds[name].append(time.perf_counter() - start_time)
    for name, durations in seconds.items():
        print(f"| {name} | {1000 * np.median(durations):.1f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["train", "speed"])
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--threads", type=int, default=get_available_cpu_count())
    arguments = parser.parse_args()
    configure_cpu_runtime(arguments.threads)
    if arguments.measure == "train":
        train_peer(arguments.paths[0], arguments.minutes, arguments.threads)
    else:
        work_directory, run = arguments.paths
        compare_latency(work_directory, run, arguments.threads)


if __name__ == "__main__":
    main()
