"""The INT8 graph, in the Q/DQ form that ONNX Runtime runs fastest on a CPU."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from dropnet.arrays import Crops, Floats
from dropnet.export.graph_edit import Ranges, tensor_values
from dropnet.export.int8.packing import (
    Stem,
    pack,
    pixel_range,
    pool_by_convolution,
    with_one_pixel_scale,
)

_QUANTISED_OPS = ("Conv", "Relu", "Clip", "Add", "MaxPool", "AveragePool", "GlobalAveragePool")
_BINS = 1024
_CLIPS = np.linspace(0.2, 1, 33)  # The candidate ends of a range, as fractions of the extremes.


def quantised_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """From the first convolution to the pooling. The head is cheap, and stays in float."""
    nodes = list(model.graph.node)
    convolutions = [index for index, node in enumerate(nodes) if node.op_type == "Conv"]
    if not convolutions:
        return []
    end = convolutions[-1] + 1
    while end < len(nodes) and nodes[end].op_type in ("Add", "Relu", "Clip"):
        end += 1
    return [node for node in nodes[convolutions[0] : end] if node.op_type in _QUANTISED_OPS]


def quantised_tensors(model: onnx.ModelProto) -> list[str]:
    constants = {tensor.name for tensor in model.graph.initializer}
    names = (name for node in quantised_nodes(model) for name in (*node.input, *node.output))
    return [name for name in dict.fromkeys(names) if name and name not in constants]


def activation_ranges(model: onnx.ModelProto, tensors: Sequence[str], crops: Crops) -> Ranges:
    """For each tensor, the range with the least squared error from clipping and rounding (MSE)."""
    extremes = dict.fromkeys(tensors, (0.0, 1e-6))
    for batch in tensor_values(model, tensors, crops):
        for name, values in batch.items():
            low, high = extremes[name]
            extremes[name] = (min(low, float(values.min())), max(high, float(values.max())))
    counts = {name: np.zeros(_BINS) for name in tensors}
    for batch in tensor_values(model, tensors, crops):
        for name, values in batch.items():
            # Zero is always exact.
            counts[name] += np.histogram(values[values != 0], _BINS, extremes[name])[0]
    return {name: _least_error(counts[name], *extremes[name]) for name in tensors}


def _least_error(counts: Floats, low: float, high: float) -> tuple[float, float]:
    centres = low + (np.arange(_BINS) + 0.5) * (high - low) / _BINS
    lows, highs = (grid.reshape(-1, 1) for grid in np.meshgrid(low * _CLIPS, high * _CLIPS))
    clipping = np.square(centres - centres.clip(lows, highs))
    rounding = np.square((highs - lows) / 255) / 12
    best = ((clipping + rounding) @ counts).argmin()
    return float(lows[best, 0]), float(highs[best, 0])


def quantise(
    model: onnx.ModelProto, scales: Mapping[str, Floats], ranges: Ranges
) -> onnx.ModelProto:
    """Weights as int8 with these `scales` for their channels, and activations as uint8."""
    model = with_one_pixel_scale(model)
    pool_by_convolution(model, quantised_nodes(model))
    stem = Stem.of(model)
    add_pre_process_metadata(model)
    overrides: dict[str, list[dict[str, Any]]] = {
        name: [{"rmin": np.float32(low), "rmax": np.float32(high)}]
        for name, (low, high) in (ranges | pixel_range(model)).items()
    }
    for name, own in scales.items():
        overrides[name] = [{"axis": 0, "scale": np.array(s), "zero_point": np.int8(0)} for s in own]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantization.quantize_static(
            model,
            path,
            _BlankCrop(model),
            op_types_to_quantize=list(_QUANTISED_OPS),
            nodes_to_quantize=[node.name for node in quantised_nodes(model)],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"TensorQuantOverrides": overrides},
        )
        int8 = onnx.load(path)
    pack(int8, stem)
    return int8


class _BlankCrop:
    """The quantiser insists on measuring ranges, though ours replace them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        crops = model.graph.input[0]
        shape = [side.dim_value or 1 for side in crops.type.tensor_type.shape.dim]
        self._feeds = iter([{crops.name: np.zeros(shape, np.uint8)}])

    def get_next(self) -> Any:
        return next(self._feeds, None)
