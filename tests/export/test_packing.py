import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from dropnet.export.int8.quantise import activation_ranges, quantise, quantised_tensors
from dropnet.runners.onnx_runtime import CpuRunner, session_options

GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
net (uint8[N, 13, {width}, 3] crops) => (float[N, 16, H, W] scores) <int64[2] axes = {{2, 3}}> {{
    [cast] floats = Cast<to = 1>(crops)
    [sub] centred = Sub(floats, mean)
    [div] scaled = Div(centred, std)
    [turn] pixels = Transpose<perm = [0, 3, 1, 2]>(scaled)
    [stem] first = Conv<pads = {pads}, strides = [{stride}, {stride}]>(pixels, w0, b0)
    [relu] active = Relu(first)
    [pool] pooled = ReduceMean(active, axes)
    [head] whole = Conv(pooled, w1, b1)
    [mix] scores = Sub(active, whole)
}}
"""
# Far apart, so that a border of any one grey would show.
MEAN, STD = (200, 120, 30), (40, 60, 80)


def network(width, kernel, stride, pads):
    """Its output shows each place of the stem, and the head."""
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(GRAPH.format(width=width, stride=stride, pads=pads))
    constants = {
        "mean": np.tile(MEAN, (width, 1)),
        "std": np.tile(STD, (width, 1)),
        "w0": rng.normal(size=(16, 3, kernel, kernel)) / kernel,
        "w1": rng.normal(size=(16, 16, 1, 1)) / 4,
        "b0": rng.normal(size=16),
        "b1": rng.normal(size=16),
    }
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(values.astype("f4"), name))
    return model


def crops(count, width):
    rng = np.random.default_rng(count)
    shades = rng.uniform(0, 128, (count, 1, 1, 3))
    return (shades + rng.uniform(0, 128, (count, 13, width, 3))).astype(np.uint8)


def in_int8(model, width):
    ranges = activation_ranges(model, quantised_tensors(model), crops(256, width))
    wide = {name: (2 * low, 2 * high) for name, (low, high) in ranges.items()}
    return quantise(model, {}, wide)


@pytest.mark.parametrize(
    ("width", "kernel", "stride", "pads", "channels_read"),
    [
        (16, 3, 2, [1, 1, 1, 1], 12),
        (16, 3, 2, [0, 0, 1, 1], 12),
        (16, 7, 2, [3, 3, 3, 3], 12),
        (16, 3, 1, [1, 1, 1, 1], 12),
        (16, 4, 4, [0, 0, 0, 0], 12),
        (18, 3, 2, [1, 1, 1, 1], 3),
        (16, 3, 2, [0, 0, 0, 0], 3),
    ],
)
def test_int8_gives_the_float_result_at_every_place(width, kernel, stride, pads, channels_read):
    model = network(width, kernel, stride, pads)
    int8 = in_int8(model, width)
    onnx.checker.check_model(int8, full_check=True)
    shapes = {tensor.name: tensor.dims for tensor in int8.graph.initializer}
    assert shapes["w0_quantized"][1] == channels_read
    for count in (1, 7):
        ours, expected = (
            CpuRunner(graph.SerializeToString(), "")(crops(count, width)) for graph in (int8, model)
        )
        assert ours.shape == expected.shape
        assert np.abs(ours - expected).max() < 0.04 * np.abs(expected).max()


@pytest.mark.parametrize(("window", "is_replaced"), [([2, 2], True), ([2, 3], False)])
def test_average_pooling_that_tiles_its_input_runs_as_a_convolution(window, is_replaced):
    model = network(16, 3, 2, [0, 0, 1, 1])  # The stem gives 6 by 8 places.
    relu = next(node for node in model.graph.node if node.op_type == "Relu")
    relu.output[0] = "fine"
    settings = {"kernel_shape": window, "strides": window, "ceil_mode": 1}
    pool = onnx.helper.make_node("AveragePool", ["fine"], ["active"], "average", **settings)
    model.graph.node.insert(list(model.graph.node).index(relu) + 1, pool)
    int8 = in_int8(model, 16)
    assert any(node.op_type == "AveragePool" for node in int8.graph.node) != is_replaced
    ours, expected = (CpuRunner(g.SerializeToString(), "")(crops(7, 16)) for g in (int8, model))
    assert np.abs(ours - expected).max() < 0.04 * np.abs(expected).max()


def test_nothing_is_converted_or_transposed_ahead_of_the_first_convolution(tmp_path):
    options = session_options()
    options.optimized_model_filepath = str(tmp_path / "run.onnx")
    graph = in_int8(network(16, 3, 2, [1, 1, 1, 1]), 16).SerializeToString()
    onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    kinds = [node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node]
    assert set(kinds[: kinds.index("QLinearConv")]) <= {"Shape", "Expand", "Concat", "Reshape"}
