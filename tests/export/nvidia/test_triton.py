import json
import re
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from msgspec.structs import replace
from support import FIXED_MODEL, dropnet

from dropnet import DropnetError
from dropnet.export.deploy.triton import write_triton_models
from dropnet.model_folder import ModelFolder
from dropnet.runners.onnx_runtime import CpuRunner


@pytest.mark.slow
def test_the_command_adds_to_a_repository_and_overwrites_nothing(toy, tmp_path):
    repository = tmp_path / "repository"
    for model in (FIXED_MODEL, toy.path):
        assert dropnet("triton", "-m", model, "--out", repository).returncode == 0
    assert (repository / "toy/1/model.onnx").read_bytes() == toy.graph("fp32")
    labels = (repository / "toy/labels.txt").read_text(encoding="utf-8")
    assert tuple(labels.splitlines()) == toy.spec.attributes

    (repository / "toy/config.pbtxt").write_text("edited")
    again = dropnet("triton", "-m", toy.path, "--out", repository)
    assert again.returncode == 2 and "not an empty folder" in again.stderr
    assert (repository / "toy/config.pbtxt").read_text() == "edited"


def test_nothing_is_written_if_one_of_the_folders_is_taken(toy, tmp_path):
    (taken := tmp_path / "repository/toy-with-unknown/1").mkdir(parents=True)
    with pytest.raises(DropnetError, match="not an empty folder"):
        write_triton_models(toy, tmp_path / "repository", None)
    assert list((tmp_path / "repository").iterdir()) == [taken.parent]


def test_the_step_gives_taggers_unknown(masked, tmp_path, monkeypatch):
    network, step, _ = write_triton_models(masked.model, tmp_path / "repository", None)
    backend = SimpleNamespace(
        get_input_tensor_by_name=lambda given, name: SimpleNamespace(as_numpy=lambda: given[name]),
        Tensor=lambda name, values: (name, values),
        InferenceResponse=dict,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", backend)
    config = (step / "config.pbtxt").read_text()
    pairs = re.findall(r'key: "(\w+)" value { string_value: "(.*)" }', config)
    parameters = {key: {"string_value": value} for key, value in pairs}
    model = runpy.run_path(step / "1/model.py")["TritonPythonModel"]()
    model.initialize({"model_config": json.dumps({"parameters": parameters})})

    scores = CpuRunner((network / "1/model.onnx").read_bytes(), "fp32")(masked.crops)
    [answer], names = model.execute([{"scores": scores}]), np.array(masked.model.spec.attributes)
    expected = [record.unknown or [] for record in masked.records]
    assert [names[row].tolist() for row in answer["unknown"]] == expected


def test_a_client_is_told_which_pictures_are_no_crops_and_which_tags_to_hide(toy, tmp_path):
    spec = replace(toy.spec, crop_attribute="7up", marks={"plain": ("unusable",)})
    folder, *_ = write_triton_models(
        ModelFolder("toy", toy.path, spec), tmp_path / "repository", None
    )
    config = (folder / "config.pbtxt").read_text()
    assert r'key: "crop_attribute" value { string_value: "\"7up\"" }' in config
    assert r'key: "hidden" value { string_value: "[\"plain\",\"7up\"]" }' in config


def test_the_onnx_file_runs_in_true_fp32_on_a_gpu(toy, tmp_path):
    config = (
        write_triton_models(toy, tmp_path / "repository", None)[0] / "config.pbtxt"
    ).read_text()
    assert 'name: "cuda" parameters { key: "use_tf32" value: "0" }' in config


def test_a_name_of_two_lines_is_refused(toy, tmp_path):
    spec = toy.path / "spec.json"
    spec.write_bytes(spec.read_bytes().replace(b'"plain"', rb'"two\nlines"'))
    with pytest.raises(DropnetError, match="not one line"):
        write_triton_models(ModelFolder.open(toy.path), tmp_path / "repository", None)


@pytest.mark.parametrize(
    ("backend", "file"), [("onnxruntime", "model.onnx"), ("tensorrt", "model.plan")]
)
def test_the_config_fits_tritons_schema_and_the_file_beside_it(
    nvidia_packages, stand_in_engine, toy, tmp_path, backend, file
):
    schema = runpy.run_path(nvidia_packages / "triton/tritonclient/grpc/model_config_pb2.py")
    engine = stand_in_engine if backend == "tensorrt" else None
    folder, *_ = write_triton_models(toy, tmp_path / "repository", engine)
    config = text_format.Parse((folder / "config.pbtxt").read_text(), schema["ModelConfig"]())

    assert (config.backend, config.max_batch_size) == (backend, 64)
    assert config.HasField("optimization") == (backend == "onnxruntime")
    graph = onnx.load_from_string((folder / "1" / file).read_bytes()).graph
    types = {onnx.TensorProto.UINT8: "TYPE_UINT8", onnx.TensorProto.FLOAT: "TYPE_FP32"}
    for (said,), (real,) in ((config.input, graph.input), (config.output, graph.output)):
        tensor = real.type.tensor_type
        assert (said.name, said.data_type) == (real.name, schema[types[tensor.elem_type]])
        assert list(said.dims) == [side.dim_value for side in tensor.shape.dim[1:]]
    assert (folder / config.output[0].label_filename).is_file()

    carried = {key: json.loads(value.string_value) for key, value in config.parameters.items()}
    spec = json.loads((toy.path / "spec.json").read_bytes())
    for key in ("attributes", "groups", "thresholds", "terms"):
        assert carried[key] == spec[key]
    sides = {"H": 32, "W": 16, "C": 3}
    assert [sides[axis] for axis in carried["preprocessing"]["layout"]] == config.input[0].dims
