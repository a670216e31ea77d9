"""Reads the layers of a network back out of its `model.onnx`.

Export folds each batch normalisation into its convolution, gives each shortcut a convolution that
scales its channels, and appends the calibration. Here the last two are folded away as well.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from dropnet.arrays import Crops, Floats
from dropnet.parity import score_in_batches
from dropnet.runners.onnx_runtime import CpuRunner

_PREFIX = "scorer.network."  # What export puts before the names of the network's parameters.
_SHORTCUT = ".shortcut"


@dataclass
class Layer:
    """Outputs are the first axis of both."""

    weight: Floats
    bias: Floats

    def scale_outputs(self, factors: Floats, shifts: Floats | float = 0) -> None:
        self.weight = (self.weight.T * factors).T
        self.bias = self.bias * factors + shifts

    def expect_scaled_inputs(self, factors: Floats) -> None:
        by_group = factors.reshape(-1, self.weight.shape[1])
        by_weight = by_group.repeat(len(self.weight) // len(by_group), axis=0)
        self.weight = (self.weight.T / by_weight.T).T


@dataclass(frozen=True)
class GraphLayers:
    convolutions: dict[str, Layer]  # by the name of the module
    classifier: Layer  # It gives the calibrated logits.
    parameters: dict[str, Floats]  # The others, such as a layer normalisation's.


def read_layers(graph: bytes) -> GraphLayers:
    """Raises a `LookupError` or a `ValueError` for a graph of another form."""
    model = onnx.load_from_string(graph)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    producers = {node.output[0]: node for node in model.graph.node}
    layers = {
        node.output[0]: _layer(node, constants)
        for node in model.graph.node
        if node.op_type in ("Conv", "Gemm")
    }
    _fold_shortcuts(model.graph, layers)

    tail = [producers[producers[model.graph.output[0].name].input[0]]]
    while tail[0].op_type in ("Mul", "Add"):
        tail.insert(0, producers[tail[0].input[0]])
    classifier = layers.pop(tail[0].output[0])
    for node in tail[1:]:
        values = constants[node.input[1]]
        if node.op_type == "Mul":
            classifier.scale_outputs(values)
        else:
            classifier.bias = classifier.bias + values

    convolutions = {
        producers[tensor].input[1].removeprefix(_PREFIX).removesuffix(".weight"): layer
        for tensor, layer in layers.items()
    }
    taken = {name for node in (tail[0], *map(producers.__getitem__, layers)) for name in node.input}
    parameters = {
        name.removeprefix(_PREFIX): values
        for name, values in constants.items()
        if name.startswith(_PREFIX) and name not in taken
    }
    return GraphLayers(convolutions, classifier, parameters)


def calibrated_logits(graph: bytes, crops: Crops) -> Floats:
    """The scores before their sigmoid."""
    model = onnx.load_from_string(graph)
    [sigmoid] = (node for node in model.graph.node if model.graph.output[0].name in node.output)
    sigmoid.op_type = "Identity"
    return score_in_batches(CpuRunner(model.SerializeToString(), "fp32"), crops)


def _layer(node: onnx.NodeProto, constants: dict[str, Floats]) -> Layer:
    weight = constants[node.input[1]].astype(np.float64)
    bias = constants.get(node.input[2]) if node.input[2:] else None
    return Layer(weight, np.zeros(len(weight)) if bias is None else bias.astype(np.float64))


def _fold_shortcuts(graph: onnx.GraphProto, layers: dict[str, Layer]) -> None:
    """Makes each shortcut a plain identity, by scaling the block's sum and undoing that after it."""
    factors: dict[str, Floats] = {}  # The network's tensor is the graph's times these, by channel.
    for node in graph.node:
        if not node.input:
            continue
        source, result = node.input[0], node.output[0]
        if result in layers:
            if source in factors:
                layers[result].expect_scaled_inputs(factors[source])
        elif (name := result + _SHORTCUT) in layers:
            shortcut = layers.pop(name)
            [branch] = (layers[tensor] for tensor in node.input if tensor != name)
            factors[result] = 1 / shortcut.weight.ravel()
            branch.scale_outputs(factors[result], shortcut.bias * factors[result])
        elif source in factors:  # A ReLU or a pooling, which passes a factor on.
            factors[result] = factors[source]
