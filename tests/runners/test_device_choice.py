import json
import os
import subprocess
import sys

import onnxruntime
import pytest
from support import PEOPLE, dropnet

from dropnet import DropnetError, Tagger
from dropnet.runners.tensorrt_library import load_library

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.fixture
def stand_in_cuda(monkeypatch):
    """A stand-in for onnxruntime-gpu, on the CPU. Returns the providers that manage to load."""
    loading = [CUDA, CPU]

    class StandInSession(onnxruntime.InferenceSession):
        def __init__(self, graph, options, providers, enable_fallback=1):
            if providers != [CPU]:
                assert providers[0][1]["use_tf32"] == "0" and not enable_fallback
            super().__init__(graph, options, providers=[CPU])

        def get_providers(self):
            return loading

    monkeypatch.setattr(onnxruntime, "InferenceSession", StandInSession)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load a library"))
    return loading


@pytest.mark.parametrize(
    ("options", "causes"),
    [
        (["--device", "tensorrt"], ["no usable NVIDIA GPU", "'tensorrt' extra"]),
        (["--device", "cuda"], ["needs onnxruntime-gpu", "GPU", "CUDA provider"]),
        (["--device", "cuda", "--precision", "int8"], ["cuda runs only fp32"]),
        (["--precision", "fp16"], ["only as a TensorRT engine"]),
    ],
)
def test_what_was_named_never_falls_back(toy, options, causes):
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = dropnet("tag", PEOPLE[0], "-m", toy.path, *options, env=no_gpu)
    assert (done.returncode, done.stdout) == (2, "")
    assert any(cause in done.stderr for cause in causes), done.stderr


def test_auto_without_a_gpu_imports_nothing_heavy():
    code = (
        "import sys, dropnet; assert dropnet.Tagger('pedestrian').device == 'cpu'; "
        "print(*{'cuda.bindings', 'tensorrt', 'tensorrt_rtx', 'onnx', 'torch'} & set(sys.modules))"
    )
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-c", code], env=no_gpu).split() == []


def test_auto_takes_an_engine_then_cuda_then_the_cpu(
    stand_in_engine, stand_in_gpu, stand_in_cuda, toy, caplog, capsys
):
    on_cpu = [result.tags for result in Tagger(toy.path, device="cpu").tag(PEOPLE)]

    def chosen():
        tagger = Tagger(toy.path)
        assert [result.tags for result in tagger.tag(PEOPLE)] == on_cpu
        return tagger.device

    capsys.readouterr()
    assert chosen() == "tensorrt" and not caplog.text
    stand_in_gpu.failing = {"cuInit"}
    assert chosen() == "cuda" and "Not using tensorrt" in caplog.text
    stand_in_cuda.remove(CUDA)
    assert chosen() == "cpu" and "Not using cuda" in caplog.text
    assert capsys.readouterr().out == ""


def test_a_cuda_provider_that_does_not_load_is_an_error(stand_in_cuda, toy):
    stand_in_cuda.remove(CUDA)
    with pytest.raises(DropnetError, match="cannot load its CUDA provider"):
        Tagger(toy.path, device="cuda")


def test_the_clash_of_the_two_onnx_runtimes_is_named(toy, tmp_path, monkeypatch, caplog):
    (tmp_path / "onnxruntime_gpu-1.23.0.dist-info").mkdir()
    monkeypatch.setattr(onnxruntime, "__file__", str(tmp_path / "onnxruntime/__init__.py"))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    with pytest.raises(DropnetError, match=r"own the same files.*pip uninstall -y onnxruntime"):
        Tagger(toy.path, device="cuda")
    assert Tagger(toy.path).device == "cpu" and "own the same files" in caplog.text


@pytest.mark.parametrize("change", ["gpu", "tensorrt", "thresholds", "precision", "record"])
def test_an_engine_serves_only_what_it_was_verified_for(
    stand_in_engine, stand_in_gpu, toy, cache, change
):
    precision = "int8" if change == "precision" else "auto"
    if change == "gpu":
        stand_in_gpu.name = "Another GPU"
    elif change == "tensorrt":
        stand_in_gpu.tensorrt.__version__ = "10.13.3"
        load_library.cache_clear()
    elif change == "thresholds":
        spec = json.loads((toy.path / "spec.json").read_bytes())
        spec["thresholds"]["f1"]["plain"] = 0.9
        (toy.path / "spec.json").write_text(json.dumps(spec))
    elif change == "record":
        record = next(cache.rglob("*.engine.json"))
        record.write_text(json.dumps({**json.loads(record.read_text()), "verified": "unverified"}))
    with pytest.raises(DropnetError, match="Build one: dropnet engine -m"):
        Tagger(toy.path, device="tensorrt", precision=precision)


def test_engines_are_never_looked_for_in_the_current_folder(
    stand_in_engine, toy, cache, monkeypatch
):
    monkeypatch.chdir(cache.parent)
    monkeypatch.setenv("DROPNET_CACHE", cache.name)
    assert Tagger(toy.path).device == "cpu"
    with pytest.raises(DropnetError, match="absolute path"):
        Tagger(toy.path, device="tensorrt")
