"""Each model's training throughput on a GPU, on KITTI, with and without CUDA graphs.

python benchmarks/gpu.py [MODEL ...]
"""

import sys
import time
from collections.abc import Sequence

import torch
from measure import get_data_path

from kerbsight.config.loader import resolve_settings
from kerbsight.config.presets import MODELS
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.data.loading.hard_negatives import FIRST_MINING_STEP, MINING_INTERVAL_STEPS
from kerbsight.data.loading.training_images import TrainingImage, load_training_images
from kerbsight.training.gpu_renderer import GpuBatchRenderer
from kerbsight.training.trainer import Trainer, TrainingBudget
from kerbsight.training.weight_init import create_initialized_detector
from kerbsight.utils.concurrency import get_available_cpu_count

DEVICE = torch.device("cuda")
INPUT_SIZE = 832
WARMUP_STEPS = 10


def measure_throughput(
    model_name: str,
    classes: Sequence[str],
    images: list[TrainingImage],
    renderer: GpuBatchRenderer,
    use_cuda_graph: bool,
) -> float:
    """Return the crops per second over one interval of hard-negative mining, including augmentation."""
    settings = resolve_settings({"model.name": model_name})
    detector = create_initialized_detector(settings, classes, images)
    detector.supports_cuda_graph &= use_cuda_graph
    trainer = Trainer(detector, BatchLoader(images, settings, renderer=renderer), settings.train, DEVICE)
    trainer.completed_steps = FIRST_MINING_STEP - WARMUP_STEPS
    timestamps: list[float] = []
    budget = TrainingBudget(stop_step=FIRST_MINING_STEP + MINING_INTERVAL_STEPS)
    trainer.fit(budget, lambda *_: timestamps.append(time.perf_counter()))
    seconds = timestamps[-1] - timestamps[-1 - MINING_INTERVAL_STEPS]
    return settings.train.batch * MINING_INTERVAL_STEPS / seconds


def main() -> None:
    dataset, settings = load_dataset(get_data_path("kitti")), resolve_settings({"model.name": "kerb-n"}).data
    class_map, samples = dataset.build_class_map(settings), dataset.get_split("train")
    threads = get_available_cpu_count()
    images = list(load_training_images(samples, class_map, INPUT_SIZE, settings.cache_mb, threads).values())
    inputs = class_map.classes, images, GpuBatchRenderer(images, DEVICE)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Model | Crops per second | Without CUDA graphs |\n|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        eager_cell = ""
        if name.startswith("kerb"):
            eager_cell = f"{measure_throughput(name, *inputs, use_cuda_graph=False):.0f}"
        throughput = measure_throughput(name, *inputs, use_cuda_graph=True)
        print(f"| `{name}` | {throughput:.0f} | {eager_cell} |", flush=True)


if __name__ == "__main__":
    main()
