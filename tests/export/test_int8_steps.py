import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from dropnet.export.graph_edit import GraphIndex, tensor_values
from dropnet.export.int8.equalise import equalised
from dropnet.export.int8.rounding import with_rounded_weights
from dropnet.runners.saturation import pair_sums

GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
block (uint8[N, 8, 8, 3] crops) => (float[N, 4, 8, 8] out) {
    floats = Cast<to = 1>(crops)
    pixels = Transpose<perm = [0, 3, 1, 2]>(floats)
    stem = Conv<pads = [1, 1, 1, 1]>(pixels, w0, b0)
    wide = Conv(stem, w1, b1)
    active = Relu(wide)
    mixed = Conv<pads = [1, 1, 1, 1], group = 3>(active, w2, b2)
    branch = Conv<pads = [1, 1, 1, 1]>(mixed, w3, b3)
    sum = Add(branch, stem)
    out = Conv(sum, w4, b4)
}
"""
SHAPES = [(6, 3, 3, 3), (12, 6, 1, 1), (12, 4, 3, 3), (6, 12, 3, 3), (4, 6, 1, 1)]


@pytest.fixture
def model():
    """A residual block whose channels differ in magnitude."""
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(GRAPH)
    for index, shape in enumerate(SHAPES):
        weights = rng.normal(size=shape) * np.geomspace(0.1, 1, shape[0]).reshape(-1, 1, 1, 1)
        for name, values in (("w", weights), ("b", rng.normal(size=shape[0]))):
            tensor = numpy_helper.from_array(values.astype("f4"), f"{name}{index}")
            model.graph.initializer.append(tensor)
    return model


def smooth_crops(seed):
    rng = np.random.default_rng(seed)
    return (rng.uniform(0, 230, (64, 1, 1, 3)) + rng.uniform(0, 25, (64, 8, 8, 3))).astype("u1")


def values(model, name):
    return next(tensor_values(model, [name], smooth_crops(1), batch_size=64))[name]


def unevenness(model):
    peaks = np.abs(values(model, "sum")).max(axis=(0, 2, 3))
    return peaks.max() / peaks.min()


def test_equalising_evens_out_channels_and_keeps_the_result(model):
    even, expected = equalised(model, smooth_crops(0)), values(model, "out")
    assert unevenness(even) < 2 < 5 < unevenness(model)
    np.testing.assert_allclose(values(even, "out"), expected, atol=1e-5 * np.abs(expected).max())


def test_a_small_shortcut_does_not_keep_a_sum_uneven(model):
    """The shortcut is largest in the channels in which the far larger branch is smallest."""
    index = GraphIndex(model)
    index.set("w0", index.get("w0")[::-1])
    index.set("w3", 100 * index.get("w3"))
    assert unevenness(equalised(model, smooth_crops(0))) < 1.5 < 5 < unevenness(model)


def test_rounded_weights_lie_on_the_grid_and_beat_nearest_rounding(model):
    expected, (rounded, scales) = values(model, "out"), with_rounded_weights(model, smooth_crops(0))
    for name in ("w0", "w1", "w2", "w3", "w4"):
        weights, steps = GraphIndex(model).get(name), scales[name].reshape(-1, 1, 1, 1)
        levels = GraphIndex(rounded).get(name) / steps
        np.testing.assert_allclose(levels, levels.round(), atol=1e-3)
        assert 60 < np.abs(levels).max() < 127.5 and pair_sums(levels.round()).max() <= 128
        GraphIndex(model).set(name, (weights / steps).round() * steps)
    ours, nearest = (np.abs(values(m, "out") - expected).mean() for m in (rounded, model))
    assert ours < nearest / 2
