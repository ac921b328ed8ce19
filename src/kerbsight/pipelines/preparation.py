"""The first stage of a run: checking the request, decoding the images and initializing the weights."""

import logging
from dataclasses import asdict, dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Literal

import torch

from kerbsight.config.loader import flatten_settings
from kerbsight.config.presets import IMAGENET
from kerbsight.config.schema import BackboneSettings, Settings
from kerbsight.data.band_fitting import fit_band
from kerbsight.data.dataset import Dataset, compute_fingerprint
from kerbsight.data.image_hashes import decode_hashes, encode_hashes, hash_images
from kerbsight.data.loading.batch_loader import get_class_weights
from kerbsight.data.loading.training_images import choose_input_size, select_samples_with_objects
from kerbsight.evaluation.evaluator import require_scorable_objects
from kerbsight.evaluation.protocols.registry import PROTOCOLS
from kerbsight.exporters.onnx_export import export_and_verify_onnx
from kerbsight.models.backbones.timm_backbone import describe_backbone_license
from kerbsight.models.checkpoint import save_weights
from kerbsight.models.registry import StateDict, build_detector
from kerbsight.storage.model_metadata import ModelMetadata, read_metadata
from kerbsight.storage.run_directory import INITIAL_STAGE, RunDirectory, RunManifest
from kerbsight.structures.sample import Sample
from kerbsight.training.training_data import TrainingData
from kerbsight.training.weight_init import create_initial_weights, find_parent_weights
from kerbsight.tuning.search_stage import SearchStage
from kerbsight.utils.concurrency import map_with_prefetch
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.image_io import read_image, read_image_header

logger = logging.getLogger(__name__)

TESTED_BACKBONES = ("mobilenetv4_slim", "mobilenetv4_pruned", "resnet18", "vgg16", "test_efficientnet")


@dataclass(frozen=True)
class RunPlan:
    """What a run trains and scores, as far as the labels and the settings determine it."""

    dataset: Dataset
    settings: Settings
    metadata: ModelMetadata
    is_resumed: bool
    parent_path: Path | None
    """The file of a new run's initial weights."""
    parent_images: str
    """The `ModelMetadata.training_images` of the initial weights."""
    val_samples: list[Sample]
    notes: list[str]


def plan_run(
    run: RunDirectory, dataset: Dataset, settings: Settings, resume: bool, device: torch.device
) -> RunPlan:
    """Determine the model's metadata and the validation samples, and log them."""
    parent_path = None if resume else find_parent_weights(settings)
    parent = read_metadata(parent_path) if parent_path else None
    if resume:
        metadata, parent_images = (
            read_metadata(run.get_checkpoint_path(INITIAL_STAGE)),
            run.read_parent_images(),
        )
    else:
        metadata = _create_metadata(dataset, settings, parent)
        parent_images = metadata.training_images
    logger.info(
        f"{settings.model.name} on {device}: {', '.join(metadata.classes)}; "
        f"{len(dataset.get_split('train'))} training images, input size {metadata.input_size} px"
        f"{' in two passes' if metadata.band else ''}."
    )
    scorable = dataset.select_scorable("val", [metadata])
    notes = dataset.describe_training_omissions(metadata.class_map) + dataset.describe_common_sequences()
    notes += scorable.describe_exclusions()
    if not dataset.predefined_val and parent and not parent.training_images:
        notes.append(
            "The initial weights have no record of their training images. "
            "If they trained on this data, the score is too high."
        )
    require_scorable_objects(PROTOCOLS[dataset.protocol], scorable.samples, metadata.class_map)
    for note in notes:
        logger.warning(note)
    for terms in metadata.terms:
        logger.info(f"Terms that apply to this model: {terms}")
    return RunPlan(dataset, settings, metadata, resume, parent_path, parent_images, scorable.samples, notes)


def prepare_training_data(
    plan: RunPlan, search: SearchStage, device: torch.device, threads: int
) -> tuple[TrainingData, StateDict | None]:
    """Return the decoded images and, for a new run, the initial weights. No file is written."""
    settings, metadata = plan.settings, plan.metadata
    data = TrainingData.load(
        plan.dataset, metadata, settings, device, threads, plan.parent_images, search.max_input_size
    )
    for _ in map_with_prefetch(read_image, [sample.path for sample in plan.val_samples], threads):
        pass  # a corrupt image stops the run now, not after the training
    hashes, recorded_hashes = (
        set(hash_images(data.get_final_samples(settings))),
        decode_hashes(metadata.training_images),
    )
    if plan.is_resumed:
        if recorded_hashes and not hashes <= recorded_hashes:
            raise KerbsightError(f"cannot resume: training images in {plan.dataset.path} have changed")
        return data, None
    metadata = metadata.model_copy(update={"training_images": encode_hashes(hashes | recorded_hashes)})
    data = replace(data, metadata=metadata)
    search.check_feasibility(data)
    images = [image.with_input_size(metadata.input_size) for image in data.images.values()]
    weights = create_initial_weights(settings, metadata.classes, images)
    _check_backbone(settings, metadata, weights, threads)
    return data, weights


def write_initial_files(
    run: RunDirectory,
    command: Literal["train", "tune"],
    plan: RunPlan,
    metadata: ModelMetadata,
    weights: StateDict,
) -> None:
    """Create the run. The manifest comes last, since it marks the directory as one."""
    run.require_unused()
    save_weights(run.get_checkpoint_path(INITIAL_STAGE), weights, metadata)
    run.write_parent_images(plan.parent_images)
    run.write_split(plan.dataset.list_split_images())
    data_paths = [str(path.resolve()) for path in plan.dataset.source_paths]
    manifest = RunManifest(
        command=command,
        settings=flatten_settings(plan.settings),
        data=data_paths if len(data_paths) > 1 else data_paths[0],
        data_fingerprint=compute_fingerprint(plan.dataset.get_split("train")),
        init_sha256=sha256(plan.parent_path.read_bytes()).hexdigest() if plan.parent_path else None,
    )
    run.write_manifest(manifest)


def _create_metadata(dataset: Dataset, settings: Settings, parent: ModelMetadata | None) -> ModelMetadata:
    class_map, samples = dataset.build_class_map(settings.data), dataset.get_split("train")
    labeled_samples = select_samples_with_objects(samples, class_map)
    if not labeled_samples:
        raise KerbsightError(
            f"the training images hold no object of the classes {', '.join(class_map.classes)}"
        )
    get_class_weights(settings.augment.class_weights, class_map.classes)  # rejects an unknown class
    terms = [*(parent.terms if parent else ()), settings.data.terms]
    if settings.init.weights == IMAGENET and isinstance(settings.model, BackboneSettings):
        terms.append(describe_backbone_license(settings.model.backbone))
    input_size = settings.model.input_size or choose_input_size(labeled_samples, class_map)
    return ModelMetadata(
        **asdict(class_map),
        input_size=input_size,
        band=fit_band(samples, class_map, input_size) if settings.detect.band else None,
        held_out_share=settings.data.selection_share if settings.data.hold_out_selection else 0,
        frame_size=read_image_header(samples[0].path).size,
        terms=tuple(filter(None, dict.fromkeys(terms))),
        training_images=parent.training_images if parent else "",
        detect=settings.detect,
        model=settings.model.model_dump(mode="json"),
    )


def _check_backbone(settings: Settings, metadata: ModelMetadata, weights: StateDict, threads: int) -> None:
    """Reject a backbone that cannot run or be exported at every image size, before it is trained."""
    if not isinstance(settings.model, BackboneSettings) or settings.model.backbone.startswith(
        TESTED_BACKBONES
    ):
        return
    try:
        export_and_verify_onnx(build_detector(settings, len(metadata.classes), weights), metadata, threads)
    except Exception as error:  # timm, torch and ONNX Runtime share no narrower base class
        raise KerbsightError(
            f"setting model.backbone: '{settings.model.backbone}' is not supported, since it does not run "
            f"or export at every image size ({type(error).__name__}: {str(error).partition('\n')[0]:.200})"
        ) from error
