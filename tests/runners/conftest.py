import importlib.machinery
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper
from support import FIXED_MODEL, ROOT

from dropnet.arrays import InputSize
from dropnet.files import sha256
from dropnet.model.spec import THRESHOLD_SETS, ModelFile, document_bytes
from dropnet.model_folder import ModelFolder
from dropnet.runners.tensorrt_library import load_library

# Each of these breaks a config that takes names for syntax.
NAMES = ('say "hi" \\', "a;b,c {d} #e", "帽子 ??/", "%s $(x) */", "plain", "7up")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DROPNET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def stand_in_gpu(monkeypatch):
    bindings = pytest.importorskip("cuda.bindings")
    from runners.stand_in import StandInGpu

    gpu = StandInGpu()
    gpu.tensorrt.__spec__ = importlib.machinery.ModuleSpec("tensorrt", None)
    monkeypatch.setattr(bindings, "driver", gpu.driver)
    monkeypatch.setitem(sys.modules, "tensorrt", gpu.tensorrt)
    load_library.cache_clear()
    yield gpu
    load_library.cache_clear()


@pytest.fixture
def nvidia_packages():
    if not (ROOT / ".venv-bindings/.complete").exists():
        pytest.skip("make bindings-check fetches NVIDIA's packages, and runs this")
    return ROOT / ".venv-bindings"


@pytest.fixture
def toy(tmp_path):
    """A model folder that runs in no time. Its scores depend on every part of a crop."""
    folder = Path(tmp_path, "toy")
    folder.mkdir()
    graph = _toy_graph()
    (folder / "model.onnx").write_bytes(graph)
    fixed = ModelFolder.open(FIXED_MODEL).spec
    spec = replace(
        fixed,
        attributes=NAMES,
        groups={"first three": NAMES[:3]},
        input_size=InputSize(32, 16),
        thresholds={
            name: {attribute: 0.3 + 0.1 * index + 0.02 * a for a, attribute in enumerate(NAMES)}
            for index, name in enumerate(THRESHOLD_SETS)
        },
        marks={},
        files={"fp32": ModelFile("model.onnx", sha256(graph))},
        parity={"fp32": fixed.parity["fp32"]},
        activation_ranges={"relu0": (0, 1.5), "relu1": (0, 1.5)},
    )
    (folder / "spec.json").write_bytes(document_bytes(spec))
    return ModelFolder.open(folder)


def _toy_graph():
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("Cast", ["crops"], ["floats"], "cast", to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], "planes", perm=[0, 3, 1, 2]),
        helper.make_node("Div", ["planes", "white"], ["relu-1"], "scale"),
    ]
    weights = {"white": np.array(255)}
    for i, shape in enumerate([(8, 3, 1, 1), (8, 8, 1, 1), (8, 8, 1, 1), (len(NAMES), 8, 32, 16)]):
        weights[f"w{i}"] = rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        weights[f"b{i}"] = rng.normal(0, 0.1, shape[0])
        inputs = [f"relu{i - 1}", f"w{i}", f"b{i}"]
        nodes.append(helper.make_node("Conv", inputs, [f"conv{i}"], f"conv{i}"))
        nodes.append(helper.make_node("Relu", [f"conv{i}"], [f"relu{i}"], f"relu{i}"))
    nodes[-1] = helper.make_node("Flatten", ["conv3"], ["logits"], "flatten")
    nodes.append(helper.make_node("Sigmoid", ["logits"], ["scores"], "sigmoid"))
    graph = helper.make_graph(
        nodes,
        "toy",
        [helper.make_tensor_value_info("crops", TensorProto.UINT8, ["N", 32, 16, 3])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["N", len(NAMES)])],
        [numpy_helper.from_array(values.astype("f4"), name) for name, values in weights.items()],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    onnx.checker.check_model(model)
    return model.SerializeToString()


@pytest.fixture
def job(toy):
    from dropnet.export.tensorrt.job import EngineJob

    return EngineJob(toy, [], print)


@pytest.fixture
def stand_in_engine(stand_in_gpu, job, tmp_path):
    """The toy's FP32 engine, verified and cached, as a file."""
    job.build_here("fp32", tmp_path / "toy.engine")
    stand_in_gpu.batches.clear()
    return tmp_path / "toy.engine"
