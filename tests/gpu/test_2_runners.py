import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = list((ROOT / "examples").rglob("*.jpg"))
each_model = pytest.mark.parametrize("name", ["pedestrian", "face"])
# In a process of its own, where the engines of the tests before it are in the cache.
SHARED_RUNNER = """
from concurrent.futures import ThreadPoolExecutor
from dropnet import Tagger
from dropnet.export.tensorrt.views import crop_views

tagger = Tagger("pedestrian")
crops = crop_views([], tagger.model.spec.input_size)
expected = Tagger("pedestrian", device="cpu", precision="fp32").pipeline.runner(crops[:400])
limit = {"fp32": 1e-4, "fp16": 0.05, "int8": 0.25}[tagger.precision]
parts = [slice(start, start + size) for start in range(0, 50, 10) for size in (1, 33, 150, 300)]
with ThreadPoolExecutor(4) as pool:
    scored = pool.map(lambda part: tagger.pipeline.runner(crops[part]), parts)
    for part, scores in zip(parts, scored):
        assert abs(scores - expected[part]).max() < limit
print(tagger.device)
"""


def test_pinned_buffers_make_the_round_trip_from_another_thread(gpu):
    from dropnet.runners.cuda_driver import Buffer

    print(gpu.name, gpu.architecture)
    values = np.random.default_rng(0).random((8, 1000), np.float32)

    def round_trip():
        with gpu.current():
            buffer.host[:] = values
            buffer.upload(8, stream)
            gpu.call("cuStreamSynchronize", stream)
            buffer.host[:] = 0
            buffer.download(5, stream)
            gpu.call("cuStreamSynchronize", stream)

    with gpu.current(), ExitStack() as owner, ThreadPoolExecutor() as pool:
        buffer, stream = Buffer(gpu, values.shape, owner), gpu.call("cuStreamCreate", 1)
        owner.callback(gpu.call, "cuStreamDestroy", stream)
        pool.submit(round_trip).result()
        found = buffer.host.copy()
    assert (found[:5] == values[:5]).all() and not found[5:].any()


@each_model
def test_cuda_passes_the_fp32_gate(cuda, name):
    from dropnet.export.tensorrt.gate import Gate
    from dropnet.export.tensorrt.views import crop_views
    from dropnet.model_folder import ModelFolder
    from dropnet.runners import open_runner

    model = ModelFolder.open(name)
    gate = Gate(model, crop_views([], model.spec.input_size))
    parity = gate.check(open_runner(model, "cuda", "fp32"), "fp32", (1, 7, 64, 300))
    print(parity.summary())
    assert parity.passed


def test_cuda_gives_the_cpus_embeddings_and_a_gpu_that_is_not_there_is_an_error(cuda):
    from dropnet import DropnetError, Tagger

    images = sorted((ROOT / "examples/people").glob("*.jpg")) * 6
    on_gpu, on_cpu = (Tagger("pedestrian", device=d, precision="fp32") for d in ("cuda:0", "cpu"))
    np.testing.assert_allclose(on_gpu.embed(images), on_cpu.embed(images), atol=1e-3)
    with pytest.raises(DropnetError):
        Tagger("pedestrian", device="cuda:99")


@each_model
def test_fp16_passes_its_gate_on_cuda_and_then_tags(cuda, gpu, python, name):
    pytest.importorskip("onnx")
    python("-m", "dropnet", "engine", "-m", name, "--device", "cuda")
    options = ["-m", name, "--device", "cuda", "--precision", "fp16"]
    lines = python("-m", "dropnet", "tag", ROOT / "examples", *options).splitlines()
    assert sum("scores" in json.loads(line) for line in lines) == len(EXAMPLES)


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp32"])
@each_model
def test_an_engine_passes_its_gate_and_then_tags(gpu, python, name, precision):
    if not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        pytest.skip("TensorRT is not installed")
    pytest.importorskip("onnx")
    from dropnet.export.tensorrt.build import rtx_architectures
    from dropnet.runners.tensorrt_library import installed_library

    library = installed_library()
    if library.name == "tensorrt_rtx" and gpu.architecture not in rtx_architectures(library):
        pytest.skip(f"TensorRT for RTX does not support {gpu.architecture}")
    model = ["-m", name, "--precision", precision]
    python("-m", "dropnet", "engine", *model)
    examples = ROOT / "examples"
    lines = python("-m", "dropnet", "tag", examples, *model, "--device", "tensorrt").splitlines()
    assert sum("scores" in json.loads(line) for line in lines) == len(EXAMPLES)


def test_threads_share_a_gpu_runner_with_batches_of_any_size(core, python):
    from dropnet.runners.onnx_runtime import has_gpu_package

    if not (has_gpu_package() or any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx")))):
        pytest.skip("neither TensorRT nor onnxruntime-gpu is installed")
    if (device := python("-c", SHARED_RUNNER).strip()) == "cpu":
        pytest.skip("no engine was built, and CUDA does not start")
    print(device)


def test_throughput_is_reported(core, python, request):
    from dropnet.runners.onnx_runtime import has_gpu_package

    if not has_gpu_package():
        request.getfixturevalue("gpu")
    table = python(ROOT / "benchmarks/gpu_speed.py", reserve=0)
    print(table)
    assert "| pedestrian | cpu | fp32 |" in table
    if not any(f"| {device} |" in table for device in ("cuda", "tensorrt")):
        pytest.skip("the installed libraries run nothing on a GPU")
