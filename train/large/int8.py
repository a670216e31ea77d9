"""The INT8 graph of the tower, whose matrix products take nine tenths of its time.

A few tokens hold values a hundred times the others', so one scale for a whole tensor would ruin the
rest. Each token gets its own scale as it runs, which needs no calibration crops.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.transformers.fusion_biasgelu import FusionBiasGelu
from onnxruntime.transformers.fusion_fastgelu import FusionFastGelu
from onnxruntime.transformers.onnx_model import OnnxModel

from dropnet.export.graph_edit import GraphIndex, tidy
from dropnet.model.tower import in_8_bits

ZERO, ZERO_AFTER_GELU = 128, 32  # GELU is hardly ever negative.
LAST_NORM = "backbone.norm.weight"  # The pooling after it is cheap, and sensitive.


def with_int8_products(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes the graph in place."""
    editor = OnnxModel(model)
    FusionFastGelu(editor).apply()
    FusionBiasGelu(editor, is_fastgelu=True).apply()
    tidy(model)
    index, nodes = GraphIndex(model), list(model.graph.node)
    for node in nodes[: nodes.index(index.consumers[LAST_NORM][0])]:
        if node.op_type == "MatMul" and node.input[1] in index.initializers:
            after_gelu = index.producer[node.input[0]].op_type == "FastGelu"
            zero = ZERO_AFTER_GELU if after_gelu else ZERO
            _replace(model.graph, node, index.get(node.input[1]), zero)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    tidy(model)
    del model.graph.value_info[:]
    return model


def _replace(
    graph: onnx.GraphProto, product: onnx.NodeProto, matrix: np.ndarray, zero: int
) -> None:
    def constant(values: np.ndarray | np.generic) -> str:
        name = f"{product.output[0]}.constant.{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def add(kind: str, *inputs: str, domain: str = "") -> str:
        name = f"{product.output[0]}.{kind}.{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [name], name, domain=domain))
        return name

    tokens, channels = product.input[0], constant(np.array([-1]))
    one, zero_point = constant(np.float32(1)), constant(np.uint8(zero))
    above = add("Div", add("ReduceMax", tokens, channels), constant(np.float32(255 - zero)))
    below = add("Div", add("ReduceMin", tokens, channels), constant(np.float32(-zero)))
    scale = add("Max", above, below, constant(np.float32(1e-12)))
    levels = add("QuantizeLinear", add("Div", tokens, scale), one, zero_point)
    weights, scales = map(constant, in_8_bits(matrix))
    operands = levels, weights, one, scales, zero_point
    product.input[:] = add("MatMulIntegerToFloat", *operands, domain="com.microsoft"), scale
    product.op_type = "Mul"
