"""Rearranges parts of the INT8 graph into the shapes that CPU kernels run fastest.

The first convolution reads the crops' own bytes, four pixels at a time: with three channels it
would miss the fast kernel, and with the normalisation it would take a third of the graph's time.
A convolution after the pooling takes the batch as one picture, and so reads its weights once.
Average pooling becomes a depthwise convolution, whose kernel is ten times as fast.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from dropnet.export.graph_edit import GraphIndex, Ranges, node_settings, pads_with_zeros, tidy

_OPENING = ["Cast", "Sub", "Div", "Transpose", "Conv"]
_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_ZERO = 128  # the byte that stands for 0


@dataclass(frozen=True)
class Stem:
    """A first convolution that can be packed, and the normalisation ahead of it."""

    layer: onnx.NodeProto
    mean: str
    std: str
    height: int
    width: int
    strides: Sequence[int]
    pads: Sequence[int]  # top, left, bottom, right

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Stem | None":
        index, crops = GraphIndex(model), model.graph.input[0]
        opening, tensor = [], crops.name
        for kind in _OPENING:
            if [node.op_type for node in index.consumers[tensor]] != [kind]:
                return None
            opening.append(index.consumers[tensor][0])
            tensor = opening[-1].output[0]
        _, subtract, divide, _, layer = opening
        settings = node_settings(layer)
        if not index.owns_weights(layer) or max(settings.get("dilations", [1])) > 1:
            return None
        _, height, width, _ = (side.dim_value for side in crops.type.tensor_type.shape.dim)
        strides, pads = settings.get("strides", (1, 1)), settings.get("pads", (0, 0, 0, 0))
        stem = cls(layer, subtract.input[1], divide.input[1], height, width, strides, pads)
        _, colours, _, kernel_width = index.initializers[layer.input[1]].dims
        overhang = kernel_width - strides[1]
        keeps_width = pads[1] <= overhang <= pads[1] + pads[3] < kernel_width
        return stem if colours == 3 and keeps_width and width % stem.block == 0 else None

    @property
    def block(self) -> int:
        """How many pixels become one."""
        return math.lcm(4, self.strides[1])


def with_one_pixel_scale(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that divides all three colours by one number, so that a byte can stay one level."""
    model = copy.deepcopy(model)
    if stem := Stem.of(model):
        index, weights = GraphIndex(model), stem.layer.input[1]
        std = index.get(stem.std)
        index.set(weights, index.get(weights) * (std.max() / std[0]).reshape(3, 1, 1))
        index.set(stem.std, np.full_like(std, std.max()))
    return model


def pixel_range(model: onnx.ModelProto) -> Ranges:
    """The range of the stem's input in which one level is one step of a byte."""
    if not (stem := Stem.of(model)):
        return {}
    std = float(GraphIndex(model).get(stem.std).max())
    return {stem.layer.input[0]: (-_ZERO / std, (255 - _ZERO) / std)}


def pool_by_convolution(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """Replaces each average pooling among `nodes` whose windows tile its input."""
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    shapes = {
        each.name: [s.dim_value for s in each.type.tensor_type.shape.dim] for each in inferred
    }
    for node in nodes:
        if node.op_type != "AveragePool" or len(shapes.get(node.input[0], ())) != 4:
            continue
        (_, channels, *sides), settings = shapes[node.input[0]], node_settings(node)
        window = settings["kernel_shape"]
        if settings.get("strides") != window or pads_with_zeros(node) or any(np.mod(sides, window)):
            continue
        kernel = np.full((channels, 1, *window), 1 / math.prod(window), np.float32)
        model.graph.initializer.append(numpy_helper.from_array(kernel, f"{node.name}.weight"))
        inputs = node.input[0], f"{node.name}.weight"
        node.CopyFrom(
            helper.make_node("Conv", inputs, node.output, node.name, group=channels, strides=window)
        )


def pack(int8: onnx.ModelProto, stem: Stem | None) -> None:
    """`stem` is that of the graph that was quantised, over its `pixel_range`."""
    editor = _Editor(int8)
    for layer in [node for node in int8.graph.node if node.op_type == "Conv"]:
        if stem and layer.name == stem.layer.name:
            _pack_stem(editor, layer, stem)
        elif editor.follows_pooling(layer):
            outputs, inputs, _, _ = editor.quantised(layer.input[1]).shape
            editor.regroup(editor.index.producer[layer.input[0]], (1, -1, 1, inputs))
            editor.regroup_output(layer, (-1, 1, 1, outputs))
    tidy(int8)
    del int8.graph.value_info[:]  # Some of these shapes have changed.


def _pack_stem(editor: "_Editor", layer: onnx.NodeProto, stem: Stem) -> None:
    pixels, weights, bias = (editor.index.producer[name] for name in layer.input)
    quantised, mean = editor.quantised(layer.input[1]), editor.index.get(stem.mean)[0]
    channels, _, kernel_height, kernel_width = quantised.shape
    (down, across), block = stem.strides, stem.block
    top, left, bottom, _ = stem.pads
    places = block // across  # output pixels for each block
    blocks = math.ceil((block - across + kernel_width) / block)

    wide = np.zeros((places, channels, kernel_height, blocks * block, 3), np.int8)
    for place in range(places):
        wide[place, :, :, place * across :][:, :, :kernel_width] = quantised.transpose(0, 2, 3, 1)
    wide = wide.reshape(places * channels, kernel_height, blocks, 3 * block).transpose(0, 3, 1, 2)
    shifted = editor.quantised(layer.input[2]) + quantised.sum(axis=(2, 3)) @ (
        _ZERO - mean.astype("f8")
    )
    editor.set(weights.input[0], wide)
    editor.set(bias.input[0], np.tile(shifted.round().clip(-(2**31), 2**31 - 1), places))
    for name in {*weights.input[1:], *bias.input[1:]}:
        editor.set(name, np.tile(editor.index.get(name), places))
    del layer.attribute[:]
    layer.attribute.append(helper.make_attribute("strides", (down, 1)))

    # Padding is the mean colour, which no single zero point can stand for.
    rows = (stem.height + top + bottom - kernel_height) // down + 1
    bottom = max((rows - 1) * down + kernel_height - stem.height - top, 0)
    columns = stem.width // block + blocks - 1
    crops, colour = editor.graph.input[0].name, mean.round().astype(np.uint8)
    count = editor.add("Shape", crops, end=1)
    each = editor.add("Concat", count, editor.constant(np.ones(3, np.int64)), axis=0)

    def border(height: int, width: int) -> list[str]:
        strip = np.tile(colour, (1, height, width, 1))
        return [editor.add("Expand", editor.constant(strip), each)] if strip.size else []

    full = columns * block
    sides = border(stem.height, left), border(stem.height, full - stem.width - left)
    padded = editor.add("Concat", *sides[0], crops, *sides[1], axis=2)
    padded = editor.add("Concat", *border(top, full), padded, *border(bottom, full), axis=1)
    shape = (-1, top + stem.height + bottom, columns, 3 * block)
    pixels.input[0] = editor.reshaped(padded, shape)
    editor.regroup_output(layer, (-1, rows, stem.width // across, channels))


class _Editor:
    """Changes a Q/DQ graph. `index` keeps showing the nodes that it had at the start."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph, self.index = model.graph, GraphIndex(model)

    def quantised(self, dequantised: str) -> NDArray[Any]:
        return self.index.get(self.index.producer[dequantised].input[0])

    def set(self, name: str, values: NDArray[Any]) -> None:
        kept_type = values.astype(self.index.get(name).dtype)
        self.index.initializers[name].CopyFrom(numpy_helper.from_array(kept_type, name))

    def constant(self, values: NDArray[Any]) -> str:
        name = f"packing.constant.{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def add(self, kind: str, *inputs: str, **settings: Any) -> str:
        name = f"packing.{kind}.{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(kind, inputs, [name], name, **settings))
        return name

    def reshaped(self, channels_last: str, shape: Sequence[int]) -> str:
        reshaped = self.add("Reshape", channels_last, self.constant(np.array(shape, np.int64)))
        return self.add("Transpose", reshaped, perm=_TO_CHANNELS_FIRST)

    def regroup(self, reader: onnx.NodeProto, shape: Sequence[int]) -> None:
        """Free at run time: ONNX Runtime keeps channels last, so the transposes cancel."""
        channels_last = self.add("Transpose", reader.input[0], perm=_TO_CHANNELS_LAST)
        reader.input[0] = self.reshaped(channels_last, shape)

    def regroup_output(self, layer: onnx.NodeProto, shape: Sequence[int]) -> None:
        (quantiser,) = self.index.consumers[layer.output[0]]
        for reader in self.index.consumers[quantiser.output[0]]:
            self.regroup(reader, shape)

    def follows_pooling(self, layer: onnx.NodeProto) -> bool:
        """Whether it is a dense 1 x 1 convolution that alone reads a mean over the picture."""
        if len(self.index.consumers[layer.input[0]]) > 1:
            return False
        source = layer
        for kind in ("DequantizeLinear", "QuantizeLinear", "ReduceMean"):
            source = self.index.producer.get(source.input[0], onnx.NodeProto())
            if source.op_type != kind:
                return False
        settings = node_settings(layer)
        is_plain = settings.get("group", 1) == 1 and set(settings.get("strides", [1])) == {1}
        is_pointwise = self.quantised(layer.input[1]).shape[2:] == (1, 1)
        return is_plain and is_pointwise and not self.index.reduces_channels(source)
