"""Reading the intermediate tensors of an ONNX model."""

from collections.abc import Iterable, Iterator, Sequence

import onnx
import onnxruntime
import torch
from torch import Tensor

from kerbsight.inference.backends.base import INPUT_NAME
from kerbsight.utils.arrays import Array


def compute_activations(
    model: onnx.ModelProto, names: Iterable[str], batches: Sequence[Array]
) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors with these `names` for each batch, using torch's thread count."""
    names, probe = list(dict.fromkeys(names)), onnx.ModelProto()
    if not names:
        return
    probe.CopyFrom(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs between the calls
    session = onnxruntime.InferenceSession(probe.SerializeToString(), options)
    for batch in batches:
        yield dict(zip(names, map(torch.from_numpy, session.run(names, {INPUT_NAME: batch})), strict=True))
