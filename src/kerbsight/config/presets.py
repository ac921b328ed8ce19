"""The named models and presets. Each is a set of settings by dotted path."""

from typing import Any

from kerbsight.config.schema import BrpnSettings, KerbSettings, SearchSettings, Settings, YoloSettings
from kerbsight.structures.kitti_classes import WOG_YOLO_CLASS_MAP

DEFAULT_MODEL = "kerb-n"
"""Also the name of the bundled pretrained weights."""
IMAGENET = "imagenet"
"""As `init.weights`: only the backbone is pretrained."""

NEW_CLASS_DEFAULTS = {
    "train.batch": 12,
    "train.lr": 0.01,
    "model.backbone_lr_factor": 1.0,
    "augment.scale": 0.3,
}
"""For `kerb-n` when the bundled model lacks most of the classes, so that its features must change."""

_YOLO = {
    "search.space": SearchSettings().model_dump()["space"]
    | {"loss.box": {"low": 0.02, "high": 0.2, "log": True}},
}
YOLO_BASELINE_OVERRIDES = {
    "model.fourth_head": False,
    "model.ghost_backbone": False,
    "model.ghost_neck": False,
}
_BRPN = {
    "search.space": SearchSettings().model_dump()["space"]
    | {"loss.box": {"low": 0.08, "high": 1, "log": True}},
}
FASTER_RCNN_OVERRIDES = {
    "model.fusion": False,
    "model.pools": ((7, 7),),
    "model.classifier": "softmax",
    "model.proposal_nms": 0.7,
    "model.proposals": 300,
    "loss.eta": 0.0,
}
"""Turns any BRPN into its baseline."""
_VGG16 = {
    "model.backbone": "vgg16.tv_in1k",
    "model.frozen_stride": 2,
    "model.backbone_lr_factor": 0.1,
    "model.fused": (4, 8, 16),
    "model.stride": 16,
    "model.channels": 512,
    "model.depthwise": False,
    "model.shortlist": 3000,
    "model.pool_channels": 64,
    "model.hidden": 1024,
    "train.optimizer": "adamw",
    "train.lr": 3e-4,
    "train.batch": 8,
}
_GWO = {
    "search.method": "gwo",
    "search.population": 6,
    "search.shared_checkpoint": True,
    "search.space": {f"loss.{name}": {"low": 0.05, "high": 2} for name in ("lam", "theta", "eta")},
}
_BRPN_RECIPE = _GWO | {
    "model.name": "brpn-vgg16",
    "model.backbone_lr_factor": 1.0,
    "model.joint_scores": False,
    "loss.iou_scores": False,
    "loss.objectness": 1.0,
    "loss.cls": 1.0,
    "loss.anchors": 256,
    "loss.regions": 128,
    "augment.false_alarms": 0.0,
    "augment.object_share": 0.0,
    **{f"augment.{name}": 0.0 for name in ("scale", "brightness", "saturation", "hue", "gamma")},
    "train.batch": 2,
    "train.optimizer": "sgd",
    "train.lr": 0.001,
    "train.decay": "step",
    "train.decay_share": 2 / 7,
    "train.final_lr_fraction": 0.1,
    "train.weight_decay": 0.0005,
    "train.warmup_epochs": 0.0,
    "train.average": 0.0,
    "detect.vote": False,
    "detect.band": False,
}

MODELS: dict[str, tuple[type[Settings], dict[str, Any]]] = {
    "kerb-n": (KerbSettings, {}),
    "kerb-s": (
        KerbSettings,
        {"model.backbone": "resnet18.a1_in1k", "model.channels": 128, "train.batch": 32},
    ),
    "kerb-l": (
        KerbSettings,
        {
            "model.backbone": "convnext_tiny.in12k_ft_in1k",
            "model.channels": 128,
            "model.frozen_depthwise": False,
            "model.backbone_lr_factor": 0.1,
            "train.batch": 32,
            "train.optimizer": "adamw",
            "train.lr": 1e-3,
        },
    ),
    # G-C3 saves parameters. The paper has G-YOLO near YOLOv5s's seven million, so it is that much wider.
    "gyolo-s": (YoloSettings, _YOLO | {"model.width": 0.59}),
    "gyolo-n": (YoloSettings, _YOLO | {"model.width": 0.25}),
    "yolo5-s": (YoloSettings, _YOLO | YOLO_BASELINE_OVERRIDES),
    "brpn-lite": (BrpnSettings, _BRPN),
    "brpn-vgg16": (BrpnSettings, _BRPN | _VGG16),
    "faster-rcnn": (BrpnSettings, _BRPN | FASTER_RCNN_OVERRIDES),
}

PRESETS: dict[str, dict[str, Any]] = {
    # The pretraining of the bundled model; see docs/pretrained.md.
    "kerb-n-voc": {
        "model.name": "kerb-n",
        "init.weights": IMAGENET,
        "model.input_size": 320,
        "model.backbone_lr_factor": 0.5,
        "data.terms": "Pretrained on PASCAL VOC 2007 and 2012 "
        "(Everingham et al., IJCV 2010; images under Flickr's terms), with trucks model-labeled by "
        "facebook/detr-resnet-50 (Carion et al., ECCV 2020; Apache-2.0)",
        "augment.crop": (256, 192),
        "augment.mosaic": 0.4,
        "augment.aspect": 0.3,
        "augment.scale": 1.0,
        "augment.zoom_out": 0.85,
        "augment.false_alarms": 0.0,
        "augment.object_share": 0.85,
        "augment.class_weights": {"person": 2.5, "car": 4, "cyclist": 4, "bicycle": 1.5},
        "train.epochs": 7.2,
        "train.batch": 16,
        "train.lr": 0.004,
        "train.weight_decay": 0.03,
        "train.warmup_epochs": 0.15,
    },
    "brpn": _GWO | {"model.name": "brpn-lite"},
    "brpn-table8": {"model.name": "brpn-lite", "loss.lam": 1.41, "loss.theta": 0.79, "loss.eta": 1.69},
    # 70,000 steps, on VOC 2007 and 2012 together and on half of KITTI.
    "brpn-voc": _BRPN_RECIPE | {"model.input_size": 800, "augment.crop": (800, 608), "train.epochs": 8.5},
    "brpn-kitti": _BRPN_RECIPE
    | {"model.input_size": 1248, "augment.crop": (1248, 384), "train.epochs": 37.7},
    "wog-yolo": {
        "model.name": "gyolo-s",
        "model.input_size": 640,
        "data.classes": WOG_YOLO_CLASS_MAP.classes,
        "data.merge": WOG_YOLO_CLASS_MAP.merge,
        "data.ignore": WOG_YOLO_CLASS_MAP.ignore,
        "augment.layout": "mosaic",
        "augment.stack": 3,
        "augment.scale": 0.5,
        "augment.brightness": 0.4,
        "augment.saturation": 0.7,
        "augment.hue": 0.015,
        "augment.gamma": 0.0,
        "train.epochs": 100,
        "train.batch": 8,
        "train.nominal_batch": 256,
        "train.optimizer": "sgd",
        "train.lr": 0.01,
        "train.decay_share": 1.0,
        "train.momentum": 0.937,
        "train.weight_decay": 0.0005,
        "train.warmup_epochs": 3.0,
        "train.warmup_bias_lr": 0.1,
        "train.fit_thresholds": False,
        "detect.confidence": 0.25,
        "detect.vote": False,
        "detect.band": False,
        "search.method": "mwoa",
        "search.population": 5,
        "search.iterations": 10,
        "search.warmup": 2,
        "search.fitness": "paper",
        "search.space": {
            "train.lr": {"low": 1e-5, "high": 0.1, "log": True},
            "train.final_lr_fraction": {"low": 0.01, "high": 1},
            "train.momentum": {"low": 0.6, "high": 0.98},
            "train.weight_decay": {"low": 0, "high": 0.001},
            "train.warmup_epochs": {"low": 0, "high": 5},
            "train.warmup_momentum": {"low": 0, "high": 0.95},
            "train.warmup_bias_lr": {"low": 0, "high": 0.2},
            "loss.box": {"low": 0.02, "high": 0.2},
            "loss.cls": {"low": 0.2, "high": 4},
            "loss.cls_positive": {"low": 0.5, "high": 2},
            "loss.objectness": {"low": 0.2, "high": 4},
            "loss.objectness_positive": {"low": 0.5, "high": 2},
        },
    },
}
