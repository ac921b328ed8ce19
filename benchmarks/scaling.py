"""Evaluation time and training memory, on KITTI and on ten times as many images."""

import statistics
import tempfile
from pathlib import Path

from measure import KERBSIGHT_COMMAND, get_data_path, measure_command

from kerbsight.data.formats.registry import load_dataset

COPY_COUNT = 10


def replicate_dataset(kitti: Path, results: Path, output_directory: Path) -> tuple[Path, Path]:
    """Return dataset and results directories with COPY_COUNT links per file, and no sequence mapping."""
    dataset = load_dataset(kitti)
    subdirectories = ("data/training/image_2", "data/training/label_2", "results")
    directories = [output_directory / name for name in subdirectories]
    for directory in (*directories, output_directory / "data/ImageSets"):
        directory.mkdir(parents=True)
    result_paths = {path.stem: path for path in results.rglob("*.txt")}
    for split in ("train", "val"):
        names = []
        for copy in range(COPY_COUNT):
            for image in (sample.path for sample in dataset.get_split(split)):
                names.append(f"{copy}{image.stem}")
                files = (image, kitti / f"training/label_2/{image.stem}.txt", result_paths.get(image.stem))
                for directory, file in zip(directories, files, strict=True):
                    if file:
                        (directory / f"{names[-1]}{file.suffix}").symlink_to(file)
        (output_directory / f"data/ImageSets/{split}.txt").write_text("\n".join(names))
    return output_directory / "data", directories[-1]


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        original = get_data_path("kitti"), get_data_path("kitti-results/frustum-pointnets")
        print("| Copies | `eval --predictions`, s | `train`, peak GB |\n|---|---|---|")
        for copy_count, (kitti, results) in (
            (1, original),
            (COPY_COUNT, replicate_dataset(*original, directory)),
        ):
            eval_command = (*KERBSIGHT_COMMAND, "eval", kitti, "--predictions", results)
            eval_seconds = statistics.median(measure_command(*eval_command).seconds for _ in range(3))
            train_command = (*KERBSIGHT_COMMAND, "train", kitti, "--epochs", 1 / copy_count)
            peak_memory_gb = measure_command(*train_command, working_directory=directory).peak_memory_gb
            print(f"| {copy_count} | {eval_seconds:.2f} | {peak_memory_gb:.2f} |", flush=True)


if __name__ == "__main__":
    main()
