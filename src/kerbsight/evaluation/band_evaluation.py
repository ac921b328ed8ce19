"""Whether a model's band pays on labeled images, and which small objects it misses."""

from kerbsight.data.dataset import subsample_evenly
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.predictor_evaluation import evaluate_predictor
from kerbsight.inference.predictor import Predictor
from kerbsight.structures.boxes import compute_box_sizes
from kerbsight.structures.input_layout import BandLayout
from kerbsight.utils.image_io import read_image_header

SCREENING_IMAGE_COUNT = 80
SMALL_HEIGHT_FRACTION = 0.4
"""An object under this fraction of the band's height depends on the band."""
MAX_OUTSIDE_FRACTION = 0.05


def select_pass_count(predictor: Predictor, evaluation: Evaluation) -> tuple[Predictor, Evaluation]:
    """Return the arguments, or their one-pass forms if those score higher on a subset and on all images."""
    if not predictor.active_band:
        return predictor, evaluation
    metadata = predictor.metadata.model_copy(
        update={"detect": predictor.settings.model_copy(update={"band": False})}
    )
    one_pass_predictor, protocol = Predictor(predictor.backend, metadata), evaluation.protocol
    all_indices = range(len(evaluation.samples))
    for indices in (subsample_evenly(all_indices, SCREENING_IMAGE_COUNT), all_indices):
        two_pass = evaluation.select_images(indices)
        one_pass = evaluate_predictor(one_pass_predictor, two_pass.samples, protocol)
        if one_pass.metrics["map"] <= two_pass.metrics["map"]:
            return predictor, evaluation
    return one_pass_predictor, one_pass


def describe_band_coverage(predictor: Predictor, evaluation: Evaluation) -> list[str]:
    """Return a note if more than MAX_OUTSIDE_FRACTION of the small objects lie outside the band."""
    if not predictor.active_band:
        return []
    small_count = outside_count = 0
    for sample in evaluation.samples:
        layout = predictor.metadata.get_layout(read_image_header(sample.path).size)
        if isinstance(layout, BandLayout):
            boxes = sample.boxes[sample.encode_labels(evaluation.classes) >= 0]
            boxes = boxes[
                compute_box_sizes(boxes)[:, 1] < SMALL_HEIGHT_FRACTION * (layout.bottom - layout.top)
            ]
            small_count += len(boxes)
            outside_count += int((~layout.contains_boxes(boxes)).sum())
    if outside_count <= MAX_OUTSIDE_FRACTION * small_count:
        return []
    return [
        f"{outside_count} of {small_count} small objects lie outside the model's high-resolution band; "
        "retrain for this camera, or set detect.band=false."
    ]
