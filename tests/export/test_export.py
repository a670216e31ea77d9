import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from export.fine_tunable import network_scores
from onnx import numpy_helper
from safetensors import safe_open
from support import ROOT, figure

from dropnet import DropnetError, Tagger, cli
from dropnet.export import job
from dropnet.export.graph_edit import GraphIndex
from dropnet.runners.saturation import can_saturate
from dropnet.runs.run_folder import read_samples


def export_status(run, out, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["dropnet", "export", str(run), "--out", str(out)])
    with pytest.raises(SystemExit) as ended:
        cli.main()
    return ended.value.code


def first_kernel(model):
    return next(node for node in model.graph.node if node.op_type == "Conv").input[1]


def swap_channels(model):
    index, name = GraphIndex(model), first_kernel(model)
    index.set(name, index.get(name)[:, ::-1])
    return model


def corrupt_one_weight(model):
    tensor = GraphIndex(model).initializers[first_kernel(model)]
    weights = numpy_helper.to_array(tensor).copy()
    weights.flat[np.abs(weights).argmax()] *= 256  # One flipped bit in the exponent.
    tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    return model


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_model_tags_what_it_was_trained_on(tiny_model, precision):
    rng = np.random.default_rng(1)
    labels = [[0, 0], [0, 1], [1, 0], [1, 1]]
    results = Tagger(tiny_model, precision=precision).tag([figure(*row, rng) for row in labels])
    assert [result.vector for result in results] == labels
    assert results[3].tags == ["red_top", "green_bottom"]


def test_the_folder_follows_the_design(tiny_model):
    names = {path.name for path in tiny_model.iterdir()}
    assert names == {
        "spec.json",
        "model.onnx",
        "model.int8.onnx",
        "README.md",
        "weights.safetensors",
    }
    spec = json.loads((tiny_model / "spec.json").read_text())
    assert spec["format_version"] == 3
    assert spec["parity"]["fp32"]["batch_sizes"] == [1, 7, 64]
    model = onnx.load(tiny_model / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    crops = model.graph.input[0].type.tensor_type
    assert crops.elem_type == onnx.TensorProto.UINT8
    assert [side.dim_param or side.dim_value for side in crops.shape.dim] == ["N", 32, 32, 3]


def test_the_weights_to_fine_tune_from_give_the_models_scores(tiny_run, tiny_model):
    crops = read_samples(tiny_run).validation_crops
    expected = Tagger(tiny_model, precision="fp32").pipeline.runner(crops)
    np.testing.assert_allclose(network_scores(tiny_run, tiny_model, crops), expected, atol=0.005)
    with safe_open(tiny_model / "weights.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["attributes"]) == ["red_top", "green_bottom"]
        tensors = [file.get_tensor(name) for name in file.keys()]  # noqa: SIM118
    assert all((values.dtype == np.float16) == (values.ndim > 1) for values in tensors)


def test_no_file_holds_a_path_of_this_machine(tiny_model, tiny_run):
    for file in tiny_model.iterdir():
        for path in (ROOT, tiny_run.parents[1], sys.prefix):
            assert str(path).encode() not in file.read_bytes()


@pytest.mark.parametrize("damage", [swap_channels, corrupt_one_weight])
def test_a_wrong_fp32_graph_writes_nothing(tiny_run, tmp_path, monkeypatch, capsys, damage):
    real = job.to_onnx
    monkeypatch.setattr(job, "to_onnx", lambda *arguments: damage(real(*arguments)))
    assert export_status(tiny_run, tmp_path / "model", monkeypatch) == 1
    assert "FP32 failed parity" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_wrong_int8_graph_is_left_out(tiny_run, tmp_path, monkeypatch, capsys):
    real = job.quantise
    monkeypatch.setattr(job, "quantise", lambda model, *rest: real(swap_channels(model), *rest))
    monkeypatch.chdir(tmp_path)
    assert export_status(tiny_run, ".", monkeypatch) == 0
    assert Path("spec.json").is_file()
    assert "INT8 is left out: under" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("*.onnx")] == ["model.onnx"]
    assert Tagger(tmp_path).precision == "fp32"
    with pytest.raises(DropnetError, match="no int8 file"):
        Tagger(tmp_path, precision="int8")


def test_the_int8_file_suits_every_cpus_fast_kernels(tiny_model):
    assert not can_saturate((tiny_model / "model.int8.onnx").read_bytes())
    assert "VNNI" not in (tiny_model / "README.md").read_text("utf-8")


def test_a_folder_with_files_is_not_overwritten(tiny_run, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(DropnetError, match="not an empty folder"):
        job.export_run(tiny_run, tmp_path, print)


@pytest.mark.parametrize(
    "name", ["run.json", "weights.safetensors", "samples.npz", "fingerprints.npy"]
)
def test_a_damaged_run_is_refused(tiny_run, tmp_path, name):
    file = shutil.copytree(tiny_run, tmp_path / "run") / name
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(DropnetError, match=f"{name} is damaged"):
        job.export_run(tmp_path / "run", tmp_path / "model", print)
