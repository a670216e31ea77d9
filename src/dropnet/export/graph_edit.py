"""Reads and edits an ONNX graph: its weights, its edges, and its tensors on real crops."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dropnet.arrays import Floats, Rows
from dropnet.errors import DropnetError
from dropnet.runners.onnx_runtime import open_session
from dropnet.scoring.calibration import Calibration

Ranges = dict[str, tuple[float, float]]  # The lowest and highest 8-bit value, by tensor.


class GraphIndex:
    """Finds a graph's initializers, and each tensor's producer and consumers, by name."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producer = {name: node for node in model.graph.node for name in node.output}
        self.consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self.consumers[name].append(node)

    def get(self, name: str) -> Floats:
        return numpy_helper.to_array(self.initializers[name])

    def set(self, name: str, values: Floats) -> None:
        self.initializers[name].CopyFrom(numpy_helper.from_array(values.astype(np.float32), name))

    def feeds_only_relu(self, tensor: str) -> bool:
        return [node.op_type for node in self.consumers[tensor]] == ["Relu"]

    def reduces_channels(self, node: onnx.NodeProto) -> bool:
        """Whether it is a mean over anything but height and width."""
        if node.op_type != "ReduceMean":
            return False
        axes = node.input[1] if len(node.input) > 1 else ""
        return axes not in self.initializers or set((self.get(axes) % 4).tolist()) != {2, 3}

    def owns_weights(self, node: onnx.NodeProto) -> bool:
        """Whether it is a convolution with a weight and a bias that no other node uses."""
        parameters = node.input[1:]
        return (node.op_type, len(parameters)) == ("Conv", 2) and all(
            name in self.initializers and len(self.consumers[name]) == 1 for name in parameters
        )


def node_settings(node: onnx.NodeProto) -> dict[str, Any]:
    return {setting.name: helper.get_attribute_value(setting) for setting in node.attribute}


def pads_with_zeros(node: onnx.NodeProto) -> bool:
    return any(node_settings(node).get("pads", ()))


def tidy(model: onnx.ModelProto) -> None:
    """Drops the nodes and weights that no output needs, and sorts the rest topologically."""
    from onnxruntime.transformers.onnx_model import OnnxModel  # Here, since it imports slowly.

    editor = OnnxModel(model)
    editor.prune_graph(allow_remove_graph_inputs=False)
    editor.graph_topological_sort(model.graph)


def final_sigmoid(model: onnx.ModelProto) -> onnx.NodeProto:
    """The node that turns calibrated logits into scores."""
    last: onnx.NodeProto = GraphIndex(model).producer[model.graph.output[0].name]
    if last.op_type != "Sigmoid":
        raise DropnetError("The model's graph does not end as dropnet writes it. Export it again.")
    return last


def widen_weights(model: onnx.ModelProto) -> None:
    """Folds the casts with which a shipped graph opens, so that its kernels are constants."""
    halves = {t.name: t for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT16}
    while (cast := model.graph.node[0]).op_type == "Cast" and cast.input[0] in halves:
        tensor = halves[cast.input[0]]
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, cast.output[0]))
        del model.graph.node[0]


def graph_logits(graph: bytes, crops: Rows) -> Floats:
    """The scores before their sigmoid, which would round the surest ones to 0 or 1."""
    model = onnx.load_from_string(graph)
    name = final_sigmoid(model).input[0]
    return np.concatenate([batch[name] for batch in tensor_values(model, [name], crops)])


def recalibrated(graph: bytes, calibration: Calibration) -> bytes:
    """Inserts a calibration ahead of the sigmoid. All other tensors keep their 8-bit ranges."""
    model = onnx.load_from_string(graph)
    sigmoid = final_sigmoid(model)
    for operation, values in (("Mul", calibration.slopes), ("Add", calibration.offsets)):
        name = f"{sigmoid.input[0]}.{operation.lower()}"
        constant = numpy_helper.from_array(np.array(values, np.float32), f"{name}.values")
        model.graph.initializer.append(constant)
        node = helper.make_node(operation, [sigmoid.input[0], constant.name], [name], name)
        model.graph.node.insert(list(model.graph.node).index(sigmoid), node)
        sigmoid.input[0] = name
    content: bytes = model.SerializeToString()
    return content


def tensor_values(
    model: onnx.ModelProto, names: Sequence[str], crops: Rows, batch_size: int = 16
) -> Iterator[dict[str, Floats]]:
    """The named tensors, batch by batch."""
    if not names:
        return
    probed = copy.deepcopy(model)
    outputs = {output.name for output in probed.graph.output}
    probed.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in outputs)
    session = open_session(probed.SerializeToString())
    for start in range(0, len(crops), batch_size):
        feed = {model.graph.input[0].name: crops[start : start + batch_size]}
        yield dict(zip(names, session.run(list(names), feed), strict=True))
