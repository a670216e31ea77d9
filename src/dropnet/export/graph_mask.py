"""The last step of every graph: an attribute scores 0 if it lacks its colour, or its gate is shut.

It is `crop_checks.masked` in ONNX. Whatever edits a graph works on one without the mask.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from dropnet import crop_checks
from dropnet.export.graph_edit import GraphIndex, node_settings, widen_weights
from dropnet.model.mask import GATE_THRESHOLD, Mask
from dropnet.model_folder import ModelFolder

_PREFIX = "colour_mask."  # Stored graphs hold this name, so it cannot change.
_UNMASKED = f"{_PREFIX}unmasked"


def with_mask(graph: bytes, mask: Mask) -> bytes:
    """Masks the scores, in FP32. The graph's input may be uint8 or planar."""
    if not mask.columns:
        return graph
    model = onnx.load_from_string(graph)
    [scores] = model.graph.output
    columns = np.arange(scores.type.tensor_type.shape.dim[1].dim_value)
    _rename_output(model, scores.name, _UNMASKED)
    add = _NodeWriter(model.graph)
    # Booleans [N, 1] that say when some columns are unknown, and those columns.
    causes = [(_lacks_colour(add, *_sample(add, model)), mask.colours)] if mask.colours else []

    # Max and Min might turn a NaN into a number, and hide an overflow. The scores come first in
    # each node, since the classifier is found along that path.
    floors = add.floats(np.isin(columns, mask.columns) * crop_checks.LEAST_KNOWN_SCORE)
    kept = add("Where", add("Less", _UNMASKED, floors), floors, _UNMASKED)
    for gate, behind in mask.gates.items():
        score = add("Gather", _UNMASKED, add.integers(gate), axis=1)
        causes.append((add("Less", score, add.floats(GATE_THRESHOLD)), behind))
    for cause, own in causes:
        flags = add("Cast", cause, to=TensorProto.FLOAT)
        unknown = add("Mul", flags, add.floats(np.isin(columns, own)))
        kept = add("Mul", kept, add("Sub", add.floats(1), unknown))
    model.graph.node[-1].output[0] = scores.name
    content: bytes = model.SerializeToString()
    return content


def unmasked_graph(folder: ModelFolder, precision: str) -> bytes:
    """The folder's graph up to its sigmoid, with no weights that are stored in FP16."""
    model = onnx.load_from_string(folder.graph(precision))
    widen_weights(model)
    for parts in (model.graph.node, model.graph.initializer):
        while parts[-1].name.startswith(_PREFIX):
            del parts[-1]
    _rename_output(model, _UNMASKED, model.graph.output[0].name)
    content: bytes = model.SerializeToString()
    return content


class _NodeWriter:
    """Appends nodes and constants to a graph. Each call returns the name of the new tensor."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph

    def __call__(self, operation: str, *inputs: str, **settings: Any) -> str:
        name = f"{_PREFIX}{operation}.{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operation, inputs, [name], name, **settings))
        return name

    def floats(self, values: Any) -> str:
        return self._constant(np.asarray(values, np.float32))

    def integers(self, *values: int) -> str:
        return self._constant(np.asarray(values, np.int64))

    def _constant(self, values: Any) -> str:
        name = f"{_PREFIX}constant.{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name


def _sample(add: _NodeWriter, model: onnx.ModelProto) -> tuple[str, int]:
    """The K pixels that the rule looks at, as floats [N, 3, K], and K."""
    [crops] = model.graph.input
    planar = crops.type.tensor_type.elem_type == TensorProto.FLOAT
    axes = (2, 3) if planar else (1, 2)
    sides = [crops.type.tensor_type.shape.dim[axis].dim_value for axis in axes]
    rows, columns = map(crop_checks.sampled, sides)
    # TensorRT can do nothing with uint8 but cast it, so its graphs open with a cast to read from.
    first = GraphIndex(model).consumers[crops.name][0]
    is_cast = first.op_type == "Cast" and node_settings(first)["to"] == TensorProto.FLOAT
    sample = add(
        "Slice",
        first.output[0] if is_cast else crops.name,
        add.integers(rows.start, columns.start),
        add.integers(*sides),
        add.integers(*axes),
        add.integers(rows.step, columns.step),
    )
    sample, count = add("Cast", sample, to=TensorProto.FLOAT), len(rows) * len(columns)
    if not planar:
        sample = add("Transpose", sample, perm=(0, 3, 1, 2))
    return add("Reshape", sample, add.integers(-1, 3, count)), count


def _lacks_colour(add: _NodeWriter, sample: str, count: int) -> str:
    """Booleans [N, 1], as `crop_checks.lacks_colour` gives them."""
    channels, pixels, both = add.integers(1), add.integers(2), add.integers(1, 2)
    # With this scale, sums of products over the pixels are means.
    to_points = crop_checks.TO_LUMA_AND_CHROMA.T / np.sqrt(count)
    luma, chroma = (add("MatMul", add.floats(part), sample) for part in np.split(to_points, [1]))
    tint = add("ReduceMean", chroma, pixels)
    luma, chroma = add("Sub", luma, add("ReduceMean", luma, pixels)), add("Sub", chroma, tint)
    with_luma = add("ReduceSum", add("Mul", chroma, luma), pixels)
    slope = add("Div", with_luma, add("Add", add("ReduceSumSquare", luma, pixels), add.floats(1)))
    residual = add("Sub", chroma, add("Mul", slope, luma))
    tint = add("Mul", tint, add.floats(np.sqrt(count)))
    strength = add("ReduceSumSquare", tint, channels)
    along = add("MatMul", add("Transpose", tint, perm=(0, 2, 1)), residual)
    noises = np.square([crop_checks.SATURATION_NOISE, crop_checks.HUE_NOISE])
    least = add.floats(crop_checks.LEAST_COLOUR**2)
    long, short = (add("Add", least, add("Mul", add.floats(noise), strength)) for noise in noises)
    along = add("Mul", add.floats(noises[0] - noises[1]), add("ReduceSumSquare", along, pixels))
    beyond = add("Sub", add("ReduceSumSquare", residual, both), add("Div", along, long))
    is_tint = add("LessOrEqual", strength, add.floats(crop_checks.MOST_TINT**2))
    return add("Flatten", add("And", add("Less", beyond, short), is_tint))


def _rename_output(model: onnx.ModelProto, old: str, new: str) -> None:
    for node in model.graph.node:
        node.output[:] = [new if name == old else name for name in node.output]
