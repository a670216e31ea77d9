"""FP16 graphs: what must stay in FP32, the conversion, and FP16's rounding on a CPU."""

import copy
from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from dropnet.arrays import Crops, Floats
from dropnet.export.graph_edit import GraphIndex, node_settings, tensor_values, tidy

# A sixteenth of FP16's range, since other crops may give larger values than the measured ones.
_SAFE_MAGNITUDE = float(np.finfo(np.float16).max) / 16
# These square their input, which overflows from 256 on, where no tensor shows it.
_SQUARING = ("LayerNormalization", "ReduceL2")


def large_tensors(model: onnx.ModelProto, crops: Crops) -> set[str]:
    """The weights, and the tensors on these crops, that come near FP16's limit."""
    names = [name for node in model.graph.node for name in node.output]
    found = {t.name for t in model.graph.initializer if _is_large(numpy_helper.to_array(t))}
    for tensors in tensor_values(model, names, crops, batch_size=1):
        found.update(name for name, values in tensors.items() if _is_large(values))
    return found


def _is_large(values: Floats) -> bool:
    return values.dtype == np.float32 and bool((np.abs(values) > _SAFE_MAGNITUDE).any())


def in_fp16(model: onnx.ModelProto, large: Collection[str] = ()) -> onnx.ModelProto:
    """The nodes that read or write a `large` tensor stay in FP32, as do norms and both ends."""
    model = copy.deepcopy(model)
    spared = _ends(model) + [
        node
        for node in model.graph.node
        if node.op_type in _SQUARING or any(name in large for name in (*node.input, *node.output))
    ]
    for node in spared:
        node.name = node.name or node.output[0]
    half: onnx.ModelProto = convert_float_to_float16(
        model, keep_io_types=True, node_block_list=[node.name for node in spared]
    )
    # The converter rounds to FP16 even between two spared nodes.
    producer = GraphIndex(half).producer
    for node in half.graph.node:
        if _casts_to(node, TensorProto.FLOAT):
            before = producer.get(node.input[0])
            if before and _casts_to(before, TensorProto.FLOAT16):
                node.CopyFrom(helper.make_node("Identity", before.input, node.output, node.name))
    tidy(half)
    return half


def _ends(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The opening cast, the calibration and the sigmoid. Near 1, FP16 has only three decimals."""
    index, graph = GraphIndex(model), model.graph
    # uint8 input is cast to FP32 first, which is the form that TensorRT is known to take.
    ends = [node for node in index.consumers[graph.input[0].name] if node.op_type == "Cast"]
    pending = [graph.output[0].name]
    while pending:  # Walks back over the nodes that follow the classifiers.
        node = index.producer[pending.pop()]
        if node.op_type in ("Sigmoid", "Add", "Mul", "Concat"):
            ends.append(node)
            pending += [name for name in node.input if name in index.producer]
    return ends


def with_fp16_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """An FP32 graph that rounds, and overflows, at each tensor that `model` holds in FP16.

    On a CPU, ONNX Runtime computes an FP16 graph in FP32 and skips the rounding between nodes.
    """
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    graph = model.graph
    halves = {
        v.name for v in graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT16
    }
    del graph.value_info[:]
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for node in list(graph.node):
        if _casts_to(node, TensorProto.FLOAT16):
            node.CopyFrom(helper.make_node("Cast", node.input, node.output, to=TensorProto.FLOAT))
        for place, name in enumerate(node.output):
            if name in halves:
                node.output[place], half = f"{name}.exact", f"{name}.half"
                down = helper.make_node("Cast", [f"{name}.exact"], [half], to=TensorProto.FLOAT16)
                up = helper.make_node("Cast", [half], [name], to=TensorProto.FLOAT)
                graph.node.extend([down, up])
    tidy(model)
    return model


def _casts_to(node: onnx.NodeProto, element_type: int) -> bool:
    return node.op_type == "Cast" and node_settings(node)["to"] == element_type
