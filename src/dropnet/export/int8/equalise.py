"""Cross-layer equalisation: evens out channels, without changing what the graph computes.

A tensor has one 8-bit scale for all its channels, so a channel of small values beside one of large
values loses most of its bits. Dividing a convolution's output channel by s, and multiplying the
weights that read it by s, changes no result, also across ReLUs, pooling and sums (after Nagel et
al. 2019). In the same way, a channel's mean can move into its consumers' biases.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dropnet.arrays import Crops, Floats
from dropnet.export.graph_edit import GraphIndex, pads_with_zeros, tensor_values

# Each of these gives f(x / s) = f(x) / s, channel by channel.
_SCALE_FREE = ("Relu", "Add", "MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean")
_MIN_SCALE = 0.05  # of the largest channel. A channel that is dead in the sample may yet fire.


@dataclass(frozen=True)
class _Stream:
    """Tensors that share their channels, and the convolutions at their ends."""

    tensors: list[str]
    producers: list[onnx.NodeProto]
    consumers: list[onnx.NodeProto]


def equalised(model: onnx.ModelProto, crops: Crops) -> onnx.ModelProto:
    model = _with_shortcut_scales(model)
    index = GraphIndex(model)
    streams = list(_streams(model, index))

    linear = [stream for stream in streams if _can_shift(index, stream)]
    means = _channel_means(model, linear, crops, lambda values: values)
    for stream in linear:
        _shift(index, stream, means)

    # A channel's magnitude is its 8-norm, which is near its peak, but steadier.
    powers = _channel_means(model, streams, crops, lambda x: np.square(np.square(np.square(x))))
    for stream in streams:
        # What a ReLU is about to cut off is never stored in 8 bits.
        stored = [powers[name] for name in stream.tensors if not index.feeds_only_relu(name)]
        # The errors of a sum and of its terms count alike, and the largest of them has the
        # coarsest steps. So a channel's magnitude is that of the tensor in which it is largest.
        largest = np.max(stored, axis=0)
        shares = largest / largest.max().clip(min=1e-200)
        _rescale(index, stream, (shares ** (1 / 8)).clip(min=_MIN_SCALE))
    return model


def _with_shortcut_scales(model: onnx.ModelProto) -> onnx.ModelProto:
    """Puts an identity convolution on each shortcut, so that each block gets its own scales."""
    result = copy.deepcopy(model)
    del result.graph.node[:]
    index = GraphIndex(model)
    for node in map(copy.deepcopy, model.graph.node):
        shortcuts = [name for name in node.input if len(index.consumers[name]) > 1]
        producers = [index.producer[name] for name in node.input if name in index.producer]
        branch = next(filter(index.owns_weights, producers), None)
        if node.op_type == "Add" and len(producers) == 2 and len(shortcuts) == 1 and branch:
            name, channels = f"{node.output[0]}.shortcut", len(index.get(branch.input[2]))
            weight = numpy_helper.from_array(np.ones((channels, 1, 1, 1), "f4"), f"{name}.weight")
            bias = numpy_helper.from_array(np.zeros(channels, "f4"), f"{name}.bias")
            inputs = [shortcuts[0], weight.name, bias.name]
            result.graph.initializer.extend([weight, bias])
            result.graph.node.append(
                helper.make_node("Conv", inputs, [name], name, group=channels, kernel_shape=(1, 1))
            )
            node.input[list(node.input).index(shortcuts[0])] = name
        result.graph.node.append(node)
    return result


def _streams(model: onnx.ModelProto, index: GraphIndex) -> Iterator[_Stream]:
    seen: set[str] = set()
    for start in (node.output[0] for node in model.graph.node if node.op_type == "Conv"):
        if start in seen:
            continue
        stream = _Stream([start], [], [])
        for tensor in stream.tensors:  # Grows as it goes.
            ends = [(index.producer.get(tensor, onnx.NodeProto()), stream.producers)]
            ends += [(node, stream.consumers) for node in index.consumers[tensor]]
            for node, side in ends:
                if node.op_type in _SCALE_FREE and not index.reduces_channels(node):
                    joined = [*node.input[: 2 if node.op_type == "Add" else 1], node.output[0]]
                    stream.tensors.extend(name for name in joined if name not in stream.tensors)
                else:
                    side.append(node)
        seen.update(stream.tensors)
        if stream.consumers and all(map(index.owns_weights, stream.producers + stream.consumers)):
            yield stream


def _channel_means(
    model: onnx.ModelProto, streams: Sequence[_Stream], crops: Crops, of: Callable[[Floats], Floats]
) -> dict[str, Floats]:
    means: dict[str, Floats] = {}
    for batch in tensor_values(model, [name for s in streams for name in s.tensors], crops):
        for name, values in batch.items():
            by_place = values.astype(np.float64).reshape(*values.shape[:2], -1)
            total = of(by_place).mean(axis=2).sum(axis=0)
            means[name] = means.get(name, 0) + total / len(crops)
    return means


def _can_shift(index: GraphIndex, stream: _Stream) -> bool:
    """A ReLU, or a consumer's padding with zeros, would notice a shift."""
    linear = all(index.producer[name].op_type in ("Conv", "Add") for name in stream.tensors)
    return linear and not any(map(pads_with_zeros, stream.consumers))


def _shift(index: GraphIndex, stream: _Stream, means: dict[str, Floats]) -> None:
    for producer in stream.producers:
        index.set(producer.input[2], index.get(producer.input[2]) - means[producer.output[0]])
    for consumer in stream.consumers:
        lost = _by_input(index.get(consumer.input[1]), means[consumer.input[0]]).sum(axis=(1, 2, 3))
        index.set(consumer.input[2], index.get(consumer.input[2]) + lost)


def _rescale(index: GraphIndex, stream: _Stream, scales: Floats) -> None:
    for consumer in stream.consumers:
        index.set(consumer.input[1], _by_input(index.get(consumer.input[1]), scales))
    for name in (name for producer in stream.producers for name in producer.input[1:]):
        index.set(name, (index.get(name).T / scales).T)


def _by_input(weights: Floats, factors: Floats) -> Floats:
    """Multiplies each weight by the factor of the channel that it reads."""
    groups = len(factors) // weights.shape[1]
    by_group = weights.reshape(groups, -1, weights.shape[1], weights[0, 0].size)
    return (by_group * factors.reshape(groups, 1, -1, 1)).reshape(weights.shape)
