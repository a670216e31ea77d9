"""The shipped models' graphs under ONNX Runtime, and real engines from TensorRT for RTX."""

import json
import subprocess
import sys
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from dropnet.export.tensorrt.build import OWN_BATCHES, build_plan
from dropnet.export.tensorrt.gate import Gate
from dropnet.export.tensorrt.graphs import derive_graph, on_cpu, with_planar_input
from dropnet.export.tensorrt.int8 import with_int8
from dropnet.export.tensorrt.views import crop_views
from dropnet.model.shipped_files import shipped_models
from dropnet.model_folder import ModelFolder
from dropnet.runners.tensorrt_library import load_library

pytestmark = pytest.mark.slow
each_model = pytest.mark.parametrize("name", ["pedestrian", "face"])
each_precision = pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])


@cache
def gate(name):
    model = ModelFolder.open(name)
    return Gate(model, crop_views([], model.spec.input_size))


@cache
def derived(name, precision):
    return derive_graph(gate(name).model, precision, gate(name), print)


def engine_without_pytorch(*arguments, cwd):
    pytest.importorskip("tensorrt_rtx")
    code = "import sys; sys.modules['torch'] = None; from dropnet.cli import main; main()"
    command = [sys.executable, "-c", code, "engine", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


@pytest.mark.parametrize("name", shipped_models())
@each_precision
def test_each_derived_graph_passes_its_gate(name, precision):
    graph = derived(name, precision)
    onnx.checker.check_model(graph, full_check=True)
    parity = gate(name).check(on_cpu(graph, precision), precision, batch_sizes=[7])
    assert parity.passed, parity.failure


@each_model
def test_fp16_holds_the_network_in_halves_and_the_sigmoid_and_mask_in_floats(name):
    graph = onnx.shape_inference.infer_shapes(derived(name, "fp16")).graph
    types = {part.name: part.type.tensor_type.elem_type for part in graph.value_info}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    assert {types[node.input[0]] for node in convolutions} == {TensorProto.FLOAT16}
    sigmoid = [node.op_type for node in graph.node].index("Sigmoid")
    tail = {
        types[name] for node in graph.node[sigmoid - 2 :] for name in node.input if name in types
    }
    assert tail == {TensorProto.FLOAT, TensorProto.BOOL}


@each_model
def test_int8_is_symmetric_and_per_channel_with_float_biases(name):
    graph = derived(name, "int8").graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    writers = {node.output[0]: node for node in graph.node}
    layers = [node for node in graph.node if node.op_type == "Conv" and node.input[1] in writers]
    assert len(layers) >= 10
    for layer in layers:
        bias = constants[layer.input[2]]
        assert bias.dtype == np.float16
        for tensor, shape in zip(layer.input, [(), bias.shape], strict=False):
            assert writers[tensor].op_type == "DequantizeLinear"
            step, zero = (constants[name] for name in writers[tensor].input[1:])
            assert step.shape == shape and (step > 0).all()
            assert zero.dtype == np.int8 and not zero.any()


def test_int8_keeps_the_rounding_that_export_found():
    model = gate("pedestrian").model
    fp32, rounded = (onnx.load_from_string(model.graph(name)) for name in ("fp32", "int8"))
    layer = [node for node in fp32.graph.node if node.op_type == "Conv"][1]
    graph = with_int8(with_planar_input(fp32), [layer.name], model.spec.activation_ranges, rounded)
    ours, theirs = (
        {tensor.name: numpy_helper.to_array(tensor) for tensor in part.graph.initializer}
        for part in (graph, rounded)
    )
    name = layer.input[1]
    levels = (ours[name].T / ours[f"{name}.rounded.step"]).T.round()
    np.testing.assert_array_equal(levels, theirs[f"{name}_quantized"])


@each_model
@each_precision
def test_target_builds_a_real_engine_and_marks_it_unverified(name, precision, tmp_path, cache):
    options = ["-m", name, "--precision", precision, "--target", "sm86"]
    done = engine_without_pytorch(*options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    engine = tmp_path / f"{name}.{precision}.sm86.engine"
    assert engine.read_bytes()[1:4] == b"trt" and engine.stat().st_size > 2**20  # no header
    record = json.loads(engine.with_suffix(".engine.json").read_text())
    assert (record["verified"], record["precision"]) == ("unverified", precision)
    assert not cache.exists()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tensorrt_builds_the_mask_on_uint8_crops(precision):
    pytest.importorskip("tensorrt_rtx")
    graph = derived("pedestrian-fast", precision).SerializeToString()
    assert b"colour_mask" in graph
    assert build_plan(load_library("tensorrt_rtx"), graph, "sm86", OWN_BATCHES)[1:4] == b"trt"


def test_a_target_that_rtx_lacks_is_named(tmp_path):
    done = engine_without_pytorch("-m", "face", "--target", "sm87", cwd=tmp_path)
    assert done.returncode == 2 and "sm86" in done.stderr and "not for sm87" in done.stderr
    assert not list(tmp_path.iterdir())


@each_precision
def test_a_fresh_export_builds_too(tiny_model, figures, precision, tmp_path):
    options = ["-m", tiny_model, "--precision", precision, "--crops", figures.parent]
    done = engine_without_pytorch(*options, "--target", "sm86", "--out", "tiny", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "tiny").read_bytes()[1:4] == b"trt"
