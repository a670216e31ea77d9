import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support import DROPNET, FIXED_MODEL, PEOPLE, ROOT

from dropnet.images import load_crop
from dropnet.model.shipped_files import shipped_models
from dropnet.model_folder import ModelFolder
from dropnet.runners.onnx_runtime import fast_int8_saturates
from dropnet.runners.saturation import can_saturate

# ONNX Runtime has one kernel for channels in fours, and another for the rest.
PROBE = f"""
<ir_version: 8, opset_import: ["": 18]>
means (uint8[1, 3, 2, 2] three, uint8[1, 4, 2, 2] four)
    => (uint8[1, 16, 2, 2] of_three, uint8[1, 16, 2, 2] of_four)
    <float one = {{1}}, float by3 = {{381}}, float by4 = {{508}}, uint8 u0 = {{0}}, int8 s0 = {{0}},
     int8[16, 3, 1, 1] w3 = {{{", ".join(["127"] * 48)}}},
     int8[16, 4, 1, 1] w4 = {{{", ".join(["127"] * 64)}}}> {{
    of_three = QLinearConv(three, one, u0, w3, one, s0, by3, u0)
    of_four = QLinearConv(four, one, u0, w4, one, s0, by4, u0)
}}
"""


def test_the_shipped_probe_is_the_graph_above():
    shipped = onnx.load(ROOT / "src/dropnet/runners/saturation_probe.onnx")
    assert shipped == onnx.parser.parse_model(PROBE)


def test_a_cpu_with_either_kind_of_vnni_keeps_the_fast_kernels():
    flags = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else []
    if not {"avx_vnni", "avx512_vnni"} & set(flags):
        pytest.skip("It needs Linux and a CPU with VNNI.")
    assert not fast_int8_saturates()


@pytest.mark.parametrize(
    ("weights", "saturates"),
    [
        ([[[[127]], [[1]], [[127]], [[-127]]]], False),
        ([[[[-127]], [[-2]]]], True),
        ([[[[127, 127]]]], False),  # depthwise
        ([[[[65, 65]], [[0, 0]], [[0, 0]]]], True),  # With three channels, pairs span pixels.
        ([[127, 127], [1, 1]], False),  # a matrix, whose rows are its inputs
        ([[127, 1], [127, 1]], True),
    ],
)
def test_a_pair_of_weights_above_128_can_saturate(weights, saturates):
    model = onnx.ModelProto()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(weights, np.int8)))
    assert can_saturate(model.SerializeToString()) == saturates


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="It needs x86-64 and Debian's qemu-user.",
)
@pytest.mark.parametrize("model", [*shipped_models(), FIXED_MODEL])
def test_int8_does_not_saturate_on_a_cpu_without_vnni(model):
    """The shipped models take the fast kernels there, and an older folder the exact ones."""
    graph = (folder := ModelFolder.open(model)).graph("int8")
    assert can_saturate(graph) == (model == FIXED_MODEL)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    spec, files = folder.spec, PEOPLE[:4]
    crops = np.stack([load_crop(file, spec.input_size, spec.trim_padding) for file in files])
    [exact] = onnxruntime.InferenceSession(graph, options).run(None, {"crops": crops})
    command = ["qemu-x86_64", "-cpu", "Haswell", *DROPNET, "tag", *files, "-m", model]
    emulated = subprocess.check_output([*command, "--device", "cpu", "--precision", "int8"])
    scores = [[*json.loads(line)["scores"].values()] for line in emulated.splitlines()]
    np.testing.assert_allclose(scores, exact, atol=0.005)
