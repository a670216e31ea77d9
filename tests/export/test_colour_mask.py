import io

import numpy as np
import onnx
import pytest
from PIL import Image
from support import FACES, FIXED_MODEL, PEOPLE, changed

from dropnet.crop_checks import lacks_colour, mask_colours, masked
from dropnet.export.graph_mask import unmasked_graph, with_mask
from dropnet.export.tensorrt.gate import Gate
from dropnet.export.tensorrt.graphs import derive_graph, on_cpu
from dropnet.files import sha256
from dropnet.images import decode, load_crop
from dropnet.model.mask import Mask
from dropnet.model_folder import ModelFolder
from dropnet.runners.onnx_runtime import CpuRunner

FIXED = ModelFolder.open(FIXED_MODEL)
COLOURS = FIXED.spec.groups["upper"]
COLUMNS = FIXED.spec.columns_of(COLOURS)
MASK = Mask(COLUMNS)


def faded(path, saturation, tint):
    pixels = decode(path)
    grey = pixels.mean(axis=2, keepdims=True)
    pixels = (grey + saturation * (pixels - grey)) * (1 - tint, 1, 1 - tint)
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=85)
    return load_crop(file.getvalue(), FIXED.spec.input_size)


@pytest.fixture(scope="module")
def crops():
    """Real crops, which fade to grey and take on a tint across both of the rule's limits."""
    fades = [(1, 0), (0.3, 0), (0.2, 0), (0.1, 0), (0, 0), (0, 0.2), (0.3, 0.3), (0, 0.5), (0, 1)]
    crops = np.stack([faded(path, *fade) for path in (*PEOPLE, *FACES) for fade in fades])
    assert 0.3 < lacks_colour(crops).mean() < 0.7
    return crops


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_graph_gives_what_numpy_gives(crops, precision):
    plain = CpuRunner(FIXED.graph(precision), precision, features=True)(crops)
    graph = with_mask(FIXED.graph(precision), MASK)
    onnx.checker.check_model(graph)
    assert [output.name for output in onnx.load_from_string(graph).graph.output] == ["scores"]
    found = CpuRunner(graph, precision, features=True)(crops)
    np.testing.assert_array_equal(found, masked(MASK, crops, plain))


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_tensorrts_graphs_are_masked_too(crops, model_copy, precision, planar):
    model = ModelFolder.open(changed(model_copy, needs_colour=COLOURS))
    graph = derive_graph(model, precision, Gate(model, crops), print, planar=planar)
    onnx.checker.check_model(graph, full_check=True)
    unknown = on_cpu(graph, precision)(crops)[:, COLUMNS] == 0
    assert (unknown == lacks_colour(crops)[:, None]).all()


@pytest.mark.parametrize("logit", [-200, np.nan])
def test_a_sure_no_is_not_unknown_and_an_overflow_stays_visible(crops, model_copy, logit):
    model = onnx.load_from_string(FIXED.graph("fp32"))
    offsets = next(t for t in model.graph.initializer if t.name == model.graph.node[-2].input[1])
    offsets.CopyFrom(onnx.numpy_helper.from_array(np.full(30, logit, np.float32), offsets.name))
    spec = ModelFolder.open(changed(model_copy, needs_colour=COLOURS)).spec
    graph, coloured = model.SerializeToString(), crops[:1]
    for scores in (
        CpuRunner(with_mask(graph, MASK), "fp32")(coloured),
        mask_colours(spec, coloured, CpuRunner(graph, "fp32")(coloured)),
    ):
        np.testing.assert_allclose(scores[:, COLUMNS], 1e-6 if logit < 0 else np.nan, rtol=1e-6)


def test_the_mask_comes_off_again_without_a_trace(model_copy):
    (model_copy / "model.onnx").write_bytes(graph := with_mask(FIXED.graph("fp32"), MASK))
    changed(model_copy, files={"fp32": {"name": "model.onnx", "sha256": sha256(graph)}})
    assert unmasked_graph(ModelFolder.open(model_copy), "fp32") == FIXED.graph("fp32")
