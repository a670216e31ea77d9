"""A tiny network whose values overflow FP16, as a transformer's do."""

import numpy as np
import onnx
import onnx.parser
import pytest
from msgspec.structs import replace
from onnx import TensorProto, numpy_helper

from dropnet.export.tensorrt.build import OWN_BATCHES, build_plan
from dropnet.export.tensorrt.fp16 import in_fp16
from dropnet.export.tensorrt.gate import Gate
from dropnet.export.tensorrt.graphs import derive_graph, on_cpu
from dropnet.export.tensorrt.views import crop_views
from dropnet.files import sha256
from dropnet.model.spec import ModelFile
from dropnet.model_folder import ModelFolder
from dropnet.runners.onnx_runtime import CpuRunner
from dropnet.runners.tensorrt_library import load_library

# Like an exported transformer, it first asks for its input's shape.
NETWORK = """
<ir_version: 10, opset_import: ["" : 18]>
tiny (uint8[N, 32, 16, 3] crops) => (float[N, 6] scores)
<int64[1] rest = {-1}, float three = {3}, float small = {0.001}, float huge = {100000}>
{
    batch = Shape<end = 1>(crops)
    floats = Cast<to = 1>(crops)
    shape = Concat<axis = 0>(batch, rest)
    rows = Reshape(floats, shape)
    hidden = MatMul(rows, first)
    cubes = Pow(hidden, three)
    shrunk = Div(cubes, huge)
    scaled = Mul(shrunk, small)
    normal = LayerNormalization(scaled, ones)
    logits = MatMul(normal, second)
    scores = Sigmoid(logits)
}
"""


def network(text=NETWORK):
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(text)
    weights = {
        "first": rng.normal(0, 0.03, (32 * 16 * 3, 16)),
        "ones": np.ones(16),
        "second": rng.normal(0, 0.3, (16, 6)),
    }
    for name, values in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(values.astype("f4"), name))
    return model


@pytest.fixture
def gate(toy):
    (toy.path / "model.onnx").write_bytes(graph := network().SerializeToString())
    files = {"fp32": ModelFile("model.onnx", sha256(graph))}
    spec = replace(toy.spec, files=files, format_version=3, needs_colour=())
    return Gate(ModelFolder("tiny", toy.path, spec), crop_views([], spec.input_size, 128))


def test_an_overflow_fails_the_gate_though_onnx_runtime_alone_hides_it(gate):
    plain = in_fp16(network(NETWORK.replace("100000", "4000")))
    assert np.isfinite(CpuRunner(plain.SerializeToString(), "fp16")(gate.crops)).all()
    assert "not numbers" in gate.check(on_cpu(plain, "fp16"), "fp16").failure


def test_the_cpu_rounds_as_numpys_halves_do(gate):
    text = """
    <ir_version: 10, opset_import: ["" : 18]>
    tiny (uint8[N, 32, 16, 3] crops) => (float[N, 32, 16, 3] scores) <float seven = {7}> {
        floats = Cast<to = 1>(crops)
        once = Div(floats, seven)
        scores = Div(once, seven)
    }
    """
    found = on_cpu(in_fp16(onnx.parser.parse_model(text)), "fp16")(gate.crops)
    np.testing.assert_array_equal(found, gate.crops.astype("f2") / np.half(7) / np.half(7))


@pytest.mark.parametrize("planar", [False, True])
def test_what_would_overflow_stays_in_fp32_and_the_graph_passes(gate, planar):
    graph = derive_graph(gate.model, "fp16", gate, print, planar=planar)
    onnx.checker.check_model(graph, full_check=True)
    parity = gate.check(on_cpu(graph, "fp16"), "fp16")
    assert parity.passed, parity.failure
    inferred = onnx.shape_inference.infer_shapes(graph).graph
    types = {part.name: part.type.tensor_type.elem_type for part in inferred.value_info}
    found = {(node.op_type, types.get(node.output[0])) for node in graph.graph.node}
    assert {(name, TensorProto.FLOAT) for name in ("Pow", "Div", "LayerNormalization")} <= found
    assert ("MatMul", TensorProto.FLOAT16) in found and ("MatMul", TensorProto.FLOAT) not in found


@pytest.mark.slow
@pytest.mark.parametrize("planar", [False, True])
def test_tensorrt_builds_it_with_the_colour_mask(gate, planar):
    pytest.importorskip("tensorrt_rtx")
    spec = replace(gate.model.spec, needs_colour=("7up",))
    graph = derive_graph(
        ModelFolder("tiny", gate.model.path, spec), "fp16", gate, print, planar=planar
    )
    plan = build_plan(load_library("tensorrt_rtx"), graph.SerializeToString(), "sm86", OWN_BATCHES)
    assert plan[1:4] == b"trt"
