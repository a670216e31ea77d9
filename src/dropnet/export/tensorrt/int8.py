"""TensorRT's form of INT8: symmetric Q/DQ nodes, weights per channel, and biases in float.

Only dense convolutions are quantised. Depthwise ones have little arithmetic to save and lose the
most, and so do the first and the last convolution.
"""

import copy
from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from dropnet.arrays import Floats
from dropnet.export.graph_edit import GraphIndex, Ranges, pads_with_zeros, tidy

_OPSET = 19  # The first in which Q/DQ nodes take FP16. It changes nothing else that we use.


def int8_candidates(model: onnx.ModelProto, ranges: Ranges) -> list[str]:
    """The names of the convolutions that are worth quantising, in order."""
    index = GraphIndex(model)
    inner = [node for node in model.graph.node if node.op_type == "Conv"][1:-1]
    return [
        node.name
        for node in inner
        if index.owns_weights(node)
        and index.initializers[node.input[1]].dims[1] > 1
        and node.input[0] in ranges
    ]


def with_int8(
    model: onnx.ModelProto, layers: Sequence[str], ranges: Ranges, rounded: onnx.ModelProto | None
) -> onnx.ModelProto:
    """Quantises the named convolutions.

    `rounded` is `model.int8.onnx`. Export rounded its weights so that the errors cancel on the
    training crops, which are not at hand here. Without it, each goes to the nearest step.
    """
    model = copy.deepcopy(model)
    index = GraphIndex(model)
    chosen = [node for node in model.graph.node if node.name in layers]
    if rounded is None:
        scales = {layer.name: _scales(index.get(layer.input[1])) for layer in chosen}
    else:
        scales = _take_parameters(index, chosen, rounded)
    added: list[onnx.NodeProto] = []
    for layer in chosen:
        name, own = layer.input[1], scales[layer.name]
        index.set(name, ((index.get(name).T / own).round() * _in_fp16(own)).T)
    for tensor in dict.fromkeys(node.input[0] for node in chosen):
        consumers = [node for node in index.consumers[tensor] if node.name in layers]
        added += _quantise_activation(model.graph, index, tensor, consumers, ranges[tensor])
    for layer in chosen:
        name, layer.input[1] = layer.input[1], f"{layer.input[1]}.rounded"
        added += _q_and_dq(model.graph, name, layer.input[1], _in_fp16(scales[layer.name]), axis=0)
    model.graph.node.extend(added)
    tidy(model)
    next(opset for opset in model.opset_import if not opset.domain).version = _OPSET
    return model


def _take_parameters(
    index: GraphIndex, layers: Sequence[onnx.NodeProto], rounded: onnx.ModelProto
) -> dict[str, Floats]:
    """Also returns the scales of each layer's weights, since any others would round them again."""
    source, twins = GraphIndex(rounded), {node.name: node for node in rounded.graph.node}
    found: dict[str, Floats] = {}
    for layer in layers:
        for ours, theirs in zip(layer.input[1:], twins[layer.name].input[1:], strict=True):
            levels, scales = map(source.get, source.producer[theirs].input[:2])
            index.set(ours, (levels.T * scales).T)
            found.setdefault(layer.name, scales)
    return found


def _quantise_activation(
    graph: onnx.GraphProto,
    index: GraphIndex,
    tensor: str,
    consumers: list[onnx.NodeProto],
    limits: tuple[float, float],
) -> list[onnx.NodeProto]:
    source, scale = tensor, _in_fp16(np.float32(max(-limits[0], limits[1]) / 127))
    if producer := _conv_before_relu(index, tensor, consumers):
        # A ReLU would leave the negative levels unused. With its input lowered by 128 steps, the
        # quantiser's own floor at -128 does its work, and the consumers' biases add the rest back.
        source, scale = producer.output[0], _in_fp16(np.float32(limits[1] / 255))
        index.set(producer.input[2], index.get(producer.input[2]) - 128 * scale)
        for consumer in consumers:
            lost = 128 * scale * index.get(consumer.input[1]).sum(axis=(1, 2, 3))
            index.set(consumer.input[2], index.get(consumer.input[2]) + lost)
    for consumer in consumers:
        consumer.input[0] = f"{tensor}.rounded"
    return _q_and_dq(graph, source, f"{tensor}.rounded", scale)


def _conv_before_relu(
    index: GraphIndex, tensor: str, consumers: list[onnx.NodeProto]
) -> onnx.NodeProto | None:
    """The convolution before the ReLU that gives `tensor`, if nothing would notice a shift."""
    relu = index.producer[tensor]
    producer = index.producer.get(relu.input[0])
    if relu.op_type != "Relu" or producer is None or not index.owns_weights(producer):
        return None
    alone = index.feeds_only_relu(relu.input[0]) and len(consumers) == len(index.consumers[tensor])
    return producer if alone and not any(map(pads_with_zeros, consumers)) else None


def _scales(weights: Floats) -> Floats:
    scales: Floats = np.abs(weights).max(axis=(1, 2, 3)).clip(min=1e-30) / 127
    return scales


def _in_fp16(scales: Floats | np.float32) -> NDArray[np.float32]:
    """The engine holds scales in FP16, so the biases must be worked out from those very values."""
    smallest = np.finfo(np.float16).smallest_subnormal
    return np.asarray(np.maximum(scales, smallest)).astype(np.float16).astype(np.float32)


def _q_and_dq(
    graph: onnx.GraphProto, source: str, result: str, scales: Floats, axis: int | None = None
) -> list[onnx.NodeProto]:
    levels, grid = f"{result}.levels", [f"{result}.step", f"{result}.zero"]
    values = scales, np.zeros(scales.shape, np.int8)
    graph.initializer.extend(map(numpy_helper.from_array, values, grid))
    return [
        helper.make_node("QuantizeLinear", [source, *grid], [levels], levels, axis=axis),
        helper.make_node("DequantizeLinear", [levels, *grid], [result], result, axis=axis),
    ]
