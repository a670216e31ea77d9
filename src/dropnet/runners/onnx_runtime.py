"""Runs an ONNX graph with ONNX Runtime."""

import sys
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnxruntime

from dropnet.arrays import Crops, Scores
from dropnet.batching import BATCH_SIZE
from dropnet.errors import DropnetError

# For programs that imported onnxruntime before dropnet could set its switch.
onnxruntime.disable_telemetry_events()

# tests/test_without_vnni.py has this graph as text.
_PROBE = Path(__file__).with_name("saturation_probe.onnx")
_CUDA = "CUDAExecutionProvider"
_CUDA_OPTIONS = {
    "use_tf32": "0",  # TF32 keeps 10 bits of each mantissa, too few for FP32's gate.
    "cudnn_conv_algo_search": "HEURISTIC",  # The default times every kernel at each batch size.
}
_KEEP_GPU_BUILD = (
    "pip uninstall -y onnxruntime && pip install --force-reinstall --no-deps onnxruntime-gpu"
)


def session_options() -> Any:
    options = _one_thread()
    if fast_int8_saturates():
        options.add_session_config_entry("session.x64quantprecision", "1")  # Exact, but slower.
    return options


@cache
def fast_int8_saturates() -> bool:
    """On x86 without VNNI, the default kernels add pairs of products in 16 bits.

    Trying them is surer than the CPU's flags, which do not tell what ONNX Runtime makes of them.
    """
    probe = onnxruntime.InferenceSession(
        _PROBE.read_bytes(), _one_thread(), providers=["CPUExecutionProvider"]
    )
    brightest = {pixel.name: np.full(pixel.shape, 255, np.uint8) for pixel in probe.get_inputs()}
    # Each output is the mean of its input's channels, with weights of 127.
    return any((means != 255).any() for means in probe.run(None, brightest))


def _one_thread() -> Any:
    options = onnxruntime.SessionOptions()
    # Callers run batches side by side, which scales better than threads within a small network.
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return options


class CpuRunner:
    device = "cpu"

    def __init__(self, graph: bytes, precision: str) -> None:
        self.precision = precision
        try:
            self._session = onnxruntime.InferenceSession(
                graph, session_options(), providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise DropnetError(f"ONNX Runtime cannot load the {precision} file: {error}") from error
        self._input = self._session.get_inputs()[0].name

    def __call__(self, crops: Crops) -> Scores:
        return cast(Scores, self._session.run(None, {self._input: crops})[0])


class CudaRunner:
    device = "cuda"
    precision = "fp32"

    def __init__(self, graph: bytes) -> None:
        if _CUDA not in onnxruntime.get_available_providers():
            raise DropnetError(_why_no_gpu_build())
        try:
            with redirect_stdout(sys.stderr):  # It prints its complaints, and results go there.
                onnxruntime.preload_dlls()
                self._session = onnxruntime.InferenceSession(
                    graph, session_options(), providers=[(_CUDA, _CUDA_OPTIONS)], enable_fallback=0
                )
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise DropnetError(f"ONNX Runtime cannot start on the GPU: {error}") from error
        # A provider whose libraries do not load is left out without an error.
        if self._session.get_providers()[0] != _CUDA:
            raise DropnetError(
                "ONNX Runtime cannot load its CUDA provider: NVIDIA's driver, CUDA or cuDNN is "
                "missing or too old. Check nvidia-smi, and install the 'cuda' extra."
            )
        self._input = self._session.get_inputs()[0].name

    def __call__(self, crops: Crops) -> Scores:
        # Always one shape: ONNX Runtime plans every convolution anew when the shape changes.
        padded = np.pad(crops, ((0, -len(crops) % BATCH_SIZE), (0, 0), (0, 0), (0, 0)))
        batches = padded.reshape(-1, BATCH_SIZE, *crops.shape[1:])
        try:
            scores = [self._session.run(None, {self._input: batch})[0] for batch in batches]
        except Exception as error:
            raise DropnetError(f"ONNX Runtime failed on the GPU: {error}") from error
        return np.concatenate(scores)[: len(crops)]


def has_gpu_package() -> bool:
    """Whether the user has installed a GPU build, even one that has since been overwritten."""
    return _CUDA in onnxruntime.get_available_providers() or _gpu_package_is_installed()


def _gpu_package_is_installed() -> bool:
    # The two clash only within one folder, and importlib.metadata would slow every start.
    return any(Path(onnxruntime.__file__).parents[1].glob("onnxruntime_gpu-*.dist-info"))


def _why_no_gpu_build() -> str:
    if _gpu_package_is_installed():
        return (
            "onnxruntime has overwritten onnxruntime-gpu: the two packages own the same files. "
            f"Run: {_KEEP_GPU_BUILD}"
        )
    return (
        "The device cuda needs onnxruntime-gpu. In your clone of dropnet, run: "
        f'pip install ".[cuda]" && {_KEEP_GPU_BUILD}'
    )
