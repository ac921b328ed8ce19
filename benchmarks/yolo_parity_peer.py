"""Ultralytics' side of yolo_parity.py, which runs this file in the peer's virtual environment."""

import json
import sys
from pathlib import Path

import torch
import yaml
from ultralytics import YOLO


def main() -> None:
    """Train YOLOv5 with the JSON options in argv[1], and write YOLO results after each epoch in argv[2:]."""
    options = json.loads(sys.argv[1])
    architecture = YOLO("yolov5n.yaml").model.yaml | {"scales": {"n": [0.33, options.pop("width"), 1024]}}
    Path("yolov5n-own.yaml").write_text(yaml.safe_dump(architecture))
    model = YOLO("yolov5n-own.yaml")
    model.add_callback("on_train_start", lambda trainer: torch.set_num_threads(1))
    runtime_options = {"val": False, "plots": False, "device": "cpu", "cache": "ram", "exist_ok": True}
    model.train(project=str(Path.cwd()), name="train", save_period=1, **runtime_options, **options)
    images = Path(options["data"]).with_name("images") / "val"
    for epoch in map(int, sys.argv[2:]):
        Path(f"epoch-{epoch}").mkdir()
        checkpoint = YOLO(f"train/weights/epoch{epoch - 1}.pt")
        for result in checkpoint.predict(images, conf=0.001, iou=0.5, imgsz=options["imgsz"], verbose=False):
            result.save_txt(f"epoch-{epoch}/{Path(result.path).stem}.txt", save_conf=True)
    for path in Path("train/weights").iterdir():
        path.unlink()


if __name__ == "__main__":
    main()
