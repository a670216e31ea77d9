"""The ONNX graphs that TensorRT builds from.

TensorRT 11 has no precision flags: each layer runs in the type that the graph gives it.
"""

import copy
from collections.abc import Callable
from typing import cast

import numpy as np
import onnx
from onnx import TensorProto, helper

from dropnet.arrays import Crops, Scores
from dropnet.errors import CheckFailed, DropnetError
from dropnet.export.graph_edit import GraphIndex, tidy
from dropnet.export.graph_mask import unmasked_graph, with_mask
from dropnet.export.tensorrt.fp16 import in_fp16, large_tensors, with_fp16_rounding
from dropnet.export.tensorrt.gate import Gate
from dropnet.export.tensorrt.int8 import int8_candidates, with_int8
from dropnet.model_folder import ModelFolder
from dropnet.runners.onnx_runtime import CpuRunner
from dropnet.runners.tensorrt_engine import INPUT

# The early layers add the most error. These shares of them are left in FP16, tried in turn.
_SPARED_SHARES = (0, 1 / 8, 1 / 4, 1 / 2)
# Above the limit, since a GPU rounds differently and the next crops are not these.
_WANTED_AGREEMENT = 99.4
_RANGE_CROPS = 32  # On this many, each tensor is measured against FP16's range.


def derive_graph(
    model: ModelFolder,
    precision: str,
    gate: Gate,
    log: Callable[[str], None],
    *,
    planar: bool = False,
) -> onnx.ModelProto:
    """The graph takes uint8 crops like `model.onnx`, or with `planar` float32 [N, 3, H, W]."""
    fp32 = onnx.load_from_string(unmasked_graph(model, "fp32"))
    _read_input_once(fp32)
    large = large_tensors(fp32, gate.crops[:_RANGE_CROPS]) if precision == "fp16" else set()
    if planar:
        fp32 = with_planar_input(fp32)
    if precision == "int8":
        return _most_int8(model, fp32, gate, log)
    if large:
        log(f"Tensors that come near FP16's limit, and stay in FP32: {len(large)}.")
    return _masked(model, in_fp16(fp32, large) if precision == "fp16" else fp32)


def _read_input_once(model: onnx.ModelProto) -> None:
    """A transformer asks for its input's shape, and TensorRT can only cast uint8."""
    readers = GraphIndex(model).consumers[model.graph.input[0].name]
    casts = [node for node in readers if node.op_type == "Cast"]
    if casts and (shapes := [node for node in readers if node.op_type == "Shape"]):
        for node in shapes:
            node.input[0] = casts[0].output[0]
        tidy(model)


def _masked(model: ModelFolder, graph: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.load_from_string(with_mask(graph.SerializeToString(), model.spec.mask()))


def _most_int8(
    model: ModelFolder, fp32: onnx.ModelProto, gate: Gate, log: Callable[[str], None]
) -> onnx.ModelProto:
    ranges = model.spec.activation_ranges
    candidates = int8_candidates(fp32, ranges)
    if not candidates:
        raise DropnetError(f"{model.name} has no convolutions that INT8 suits. Use fp16.")
    rounded = onnx.load_from_string(model.graph("int8")) if "int8" in model.precisions else None
    for spared in sorted({int(share * len(candidates)) for share in _SPARED_SHARES}):
        layers = candidates[spared:]
        graph = _masked(model, in_fp16(with_int8(fp32, layers, ranges, rounded)))
        parity = gate.check(on_cpu(graph, "int8"), "int8", batch_sizes=(32,))
        if parity.passed and min(parity.agreement.values()) >= _WANTED_AGREEMENT:
            break
    if not parity.passed:
        raise CheckFailed(f"The int8 graph fails already on the CPU: {parity.failure}. Use fp16.")
    convolutions = sum(node.op_type == "Conv" for node in fp32.graph.node)
    log(f"{len(layers)} of {convolutions} convolutions are in INT8, and the rest in FP16.")
    return graph


def with_planar_input(model: onnx.ModelProto) -> onnx.ModelProto:
    """With a Transpose in place of its opening Cast, the graph takes float32 [N, 3, H, W]."""
    model = copy.deepcopy(model)
    graph = model.graph
    first, *others = GraphIndex(model).consumers[graph.input[0].name]
    if others or first.op_type != "Cast":
        raise DropnetError("model.onnx does not begin as dropnet writes it. Export it again.")
    first.CopyFrom(helper.make_node("Transpose", [INPUT], first.output, INPUT, perm=(0, 2, 3, 1)))
    batch, height, width, _ = graph.input[0].type.tensor_type.shape.dim
    shape = [batch.dim_param, 3, height.dim_value, width.dim_value]
    graph.input[0].CopyFrom(helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, shape))
    return model


def on_cpu(graph: onnx.ModelProto, precision: str) -> Callable[[Crops], Scores]:
    """Runs one of these graphs with ONNX Runtime. An FP16 one rounds each of its FP16 tensors."""
    adapted = with_fp16_rounding(graph) if precision == "fp16" else _quantising_in_fp32(graph)
    runner = CpuRunner(adapted.SerializeToString(), precision)
    if graph.graph.input[0].name != INPUT:
        return runner

    def score(crops: Crops) -> Scores:
        return runner(cast(Crops, crops.transpose(0, 3, 1, 2).astype(np.float32, order="C")))

    return score


def _quantising_in_fp32(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime 1.23, the last for JetPack 6, truncates FP16 values where it should round."""
    model = copy.deepcopy(model)
    for node in [node for node in model.graph.node if node.op_type == "QuantizeLinear"]:
        for place, name in enumerate(node.input[:2]):
            node.input[place] = wide = f"{node.name}.{place}.fp32"
            model.graph.node.append(helper.make_node("Cast", [name], [wide], to=TensorProto.FLOAT))
    tidy(model)
    return model
