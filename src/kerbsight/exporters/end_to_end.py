"""An ONNX graph of all that `Predictor` does with one image: resizing, the network, thresholds and NMS."""

from typing import NamedTuple

import onnx
import torch
from onnx import TensorProto, helper

from kerbsight.exporters.graph_builder import GraphBuilder
from kerbsight.inference.postprocessing import VOTING_IOU, VOTING_SCORE_RATIO
from kerbsight.inference.predictor import CANDIDATES_PER_DETECTION, get_class_thresholds
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures.boxes import PAD_VALUE, round_up_to_stride
from kerbsight.structures.input_layout import (
    COARSE_SCORE_WEIGHT,
    COMPLETION_IOU,
    MAX_COMPLETION_CANDIDATES,
    MAX_TRUNCATED_HEIGHT_FRACTION,
    TRUNCATED_SCORE_WEIGHT,
    BandLayout,
    InputLayout,
)
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.image_io import compute_resize_steps

INPUT_NAME, OUTPUT_NAME = "image", "detections"
MAX_CANDIDATE_COUNT = 3839
"""The largest K that TensorRT's TopK accepts."""


class _Candidates(NamedTuple):
    """The tensor names of (n, 4) boxes, (n, 1) scores and (n, 1) int64 labels."""

    boxes: str
    scores: str
    labels: str


def build_end_to_end_model(network: onnx.ModelProto, metadata: ModelMetadata) -> onnx.ModelProto:
    """Return a model from one image of `metadata.frame_size` to its detections. `network` is static."""
    graph, (width, height) = GraphBuilder(), metadata.frame_size
    layout = metadata.get_layout(metadata.frame_size, metadata.detect.band)
    boxes, scores = graph.add_subgraph(network, _add_preprocessing(graph, layout))
    box_count = network.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    if not box_count:
        raise KerbsightError("`end_to_end` needs a model whose number of candidates is static")
    max_count = min(CANDIDATES_PER_DETECTION * metadata.detect.max_detections, MAX_CANDIDATE_COUNT)
    count = min(box_count * len(metadata.classes), max_count)
    candidates = _add_top_candidates(graph, boxes, scores, count, metadata)
    candidates = _add_restoration(graph, candidates, count, layout)
    graph.nodes.append(helper.make_node("Identity", [_add_nms(graph, candidates, metadata)], [OUTPUT_NAME]))
    return graph.build_model(
        [helper.make_tensor_value_info(INPUT_NAME, TensorProto.UINT8, [1, height, width, 3])],
        [helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, ["count", 6])],
    )


def _add_preprocessing(graph: GraphBuilder, layout: InputLayout) -> str:
    """The counterpart of `preprocess_image` and `resize_image`, in FP32."""
    add, parts = graph.add_node, []
    image = add("Transpose", add("Cast", INPUT_NAME, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    for region_size, size, top, _ in layout.passes:
        part = add("Slice", image, [top], [top + region_size[1]], [2])
        if size != region_size:
            for width, height in compute_resize_steps(region_size, size):
                part = add("Round", add("Resize", part, None, None, [1, 3, height, width], mode="linear"))
        parts.append(part)
    right, bottom = (round_up_to_stride(length) - length for length in layout.size)
    padded = add("Pad", add("Concat", *parts, axis=3), [0] * 6 + [bottom, right], float(PAD_VALUE))
    return add("Transpose", padded, perm=[0, 2, 3, 1])


def _add_top_candidates(
    graph: GraphBuilder, boxes: str, scores: str, count: int, metadata: ModelMetadata
) -> _Candidates:
    """Select `count` (box, class) pairs. Those too weak to be detected or to vote score 0."""
    add, settings, class_count = graph.add_node, metadata.detect, len(metadata.classes)
    min_scores = get_class_thresholds(metadata, settings) * (VOTING_SCORE_RATIO if settings.vote else 1)
    scores = add("Where", add("Less", scores, min_scores), 0.0, scores)
    scores, indices = graph.add_multi_output_node("TopK", 2, add("Reshape", scores, [-1]), [count], axis=0)
    box_indices = add("Div", indices, [class_count])
    labels = add("Sub", indices, add("Mul", box_indices, [class_count]))
    boxes = add("Gather", add("Reshape", boxes, [-1, 4]), box_indices)
    return _Candidates(boxes, add("Reshape", scores, [-1, 1]), add("Reshape", labels, [-1, 1]))


def _add_restoration(
    graph: GraphBuilder, candidates: _Candidates, count: int, layout: InputLayout
) -> _Candidates:
    """The counterpart of `layout.restore_boxes`. An empty box scores 0."""
    add, restored = graph.add_node, []
    for input_pass in layout.passes:
        boxes = add("Sub", candidates.boxes, [input_pass.left, 0.0] * 2)
        boxes = add("Relu", add("Div", boxes, input_pass.scales.tolist()))
        boxes = add("Min", boxes, [float(length) for length in input_pass.image_size * 2])
        restored.append(add("Add", boxes, [0.0, input_pass.top] * 2))
    boxes, scores = restored[0], candidates.scores
    if isinstance(layout, BandLayout):
        x1, _, x2, _ = _add_columns(graph, candidates.boxes)
        is_band = add("Less", add("Add", x1, x2), 2.0 * layout.band_width)
        boxes, scores = _add_pass_merging(
            graph, add("Where", is_band, *restored), scores, is_band, count, layout
        )
    x1, y1, x2, y2 = _add_columns(graph, boxes)
    scores = add("Where", add("And", add("Less", x1, x2), add("Less", y1, y2)), scores, 0.0)
    return _Candidates(boxes, scores, candidates.labels)


def _add_pass_merging(
    graph: GraphBuilder, boxes: str, scores: str, is_band: str, count: int, layout: BandLayout
) -> tuple[str, str]:
    """Return the boxes with truncated edges completed, and the weighted scores, as `BandLayout` does."""
    add, (min_top, max_bottom) = graph.add_node, layout.inner_limits
    x1, y1, x2, y2 = _add_columns(graph, boxes)
    is_above, is_below = add("Less", y1, min_top), add("Greater", y2, max_bottom)
    is_outside = add("Or", is_above, is_below)
    is_truncated = add("And", is_band, is_outside)
    coarse_scores = add("Reshape", add("Where", is_band, 0.0, add("Where", is_outside, scores, 0.0)), [-1])
    coarse_scores, indices = graph.add_multi_output_node(
        "TopK", 2, coarse_scores, [min(count, MAX_COMPLETION_CANDIDATES)], axis=0
    )
    coarse_boxes = add("Gather", boxes, indices)
    visible_boxes = add("Max", coarse_boxes, [0.0, layout.top] * 2)
    visible_boxes = add("Min", visible_boxes, [float(layout.image_size[0]), layout.bottom] * 2)
    ious = _add_pairwise_iou(graph, boxes, visible_boxes)
    qualities = add("Where", add("Greater", ious, COMPLETION_IOU), add("Mul", ious, coarse_scores), 0.0)
    best_qualities, best_indices = graph.add_multi_output_node("TopK", 2, qualities, [1], axis=1)
    is_completed = add("And", is_truncated, add("Greater", best_qualities, 0.0))
    _, top, _, bottom = _add_columns(graph, add("Gather", coarse_boxes, add("Reshape", best_indices, [-1])))
    top = add("Where", add("And", is_completed, is_above), top, y1)
    bottom = add("Where", add("And", is_completed, is_below), bottom, y2)
    is_small = add("Less", add("Sub", y2, y1), MAX_TRUNCATED_HEIGHT_FRACTION * (layout.bottom - layout.top))
    truncated_scores = add("Where", is_small, add("Mul", scores, TRUNCATED_SCORE_WEIGHT), 0.0)
    band_scores = add("Where", is_outside, add("Where", is_completed, scores, truncated_scores), scores)
    coarse_scores = add("Where", is_outside, scores, add("Mul", scores, COARSE_SCORE_WEIGHT))
    return add("Concat", x1, top, x2, bottom, axis=1), add("Where", is_band, band_scores, coarse_scores)


def _add_nms(graph: GraphBuilder, candidates: _Candidates, metadata: ModelMetadata) -> str:
    """The counterpart of `apply_nms`. Return the (count, 6) boxes, scores and labels."""
    add, settings = graph.add_node, metadata.detect
    thresholds = add("Gather", get_class_thresholds(metadata, settings), candidates.labels)
    scores = add("Where", add("Less", candidates.scores, thresholds), 0.0, candidates.scores)
    # With an offset per class, one NMS suppresses within each class and sorts all of them by score.
    offsets = add("Mul", add("Cast", candidates.labels, to=TensorProto.FLOAT), 1.0 + max(metadata.frame_size))
    separated = add("Add", candidates.boxes, offsets)
    selected = add(
        "NonMaxSuppression",
        add("Reshape", separated, [1, -1, 4]),
        add("Reshape", scores, [1, 1, -1]),
        [settings.max_detections],
        [float(settings.nms_iou)],
        [torch.finfo().tiny],
    )
    # OpenCV cannot compute on empty tensors, so there is an extra first row until the last node.
    indices = add("Concat", [0], add("Gather", selected, 2, axis=1), axis=0)
    detections = _Candidates(*(add("Gather", column, indices) for column in candidates))
    boxes = _add_box_voting(graph, detections, candidates) if settings.vote else detections.boxes
    rows = add(
        "Concat", boxes, detections.scores, add("Cast", detections.labels, to=TensorProto.FLOAT), axis=1
    )
    return add("Slice", rows, [1], [1 + settings.max_detections], [0])


def _add_box_voting(graph: GraphBuilder, detections: _Candidates, candidates: _Candidates) -> str:
    """Return the voted boxes. Matrices have a row per detection and a column per candidate."""
    add = graph.add_node
    voter_scores, voter_labels = (add("Transpose", column, perm=[1, 0]) for column in candidates[1:])
    ious = _add_pairwise_iou(graph, detections.boxes, candidates.boxes)
    is_voter = add(
        "And",
        add("And", add("Greater", ious, VOTING_IOU), add("Equal", detections.labels, voter_labels)),
        add("GreaterOrEqual", voter_scores, add("Mul", detections.scores, VOTING_SCORE_RATIO)),
    )
    weights = add("Where", is_voter, add("Mul", ious, voter_scores), 0.0)
    weights = add("Mul", weights, weights)
    return add("Div", add("MatMul", weights, candidates.boxes), add("ReduceSum", weights, [1]))


def _add_pairwise_iou(graph: GraphBuilder, boxes: str, other_boxes: str) -> str:
    """Return a matrix with a row per box and a column per other box."""
    add = graph.add_node
    x1, y1, x2, y2 = _add_columns(graph, boxes)
    u1, v1, u2, v2 = _add_columns(graph, add("Transpose", other_boxes, perm=[1, 0]), axis=0)
    intersections = add(
        "Mul",
        add("Relu", add("Sub", add("Min", x2, u2), add("Max", x1, u1))),
        add("Relu", add("Sub", add("Min", y2, v2), add("Max", y1, v1))),
    )
    areas = add(
        "Add",
        add("Mul", add("Sub", x2, x1), add("Sub", y2, y1)),
        add("Abs", add("Mul", add("Sub", u2, u1), add("Sub", v2, v1))),
    )
    return add("Div", intersections, add("Sub", areas, intersections))


def _add_columns(graph: GraphBuilder, boxes: str, axis: int = 1) -> list[str]:
    return graph.add_multi_output_node("Split", 4, boxes, [1] * 4, axis=axis)
