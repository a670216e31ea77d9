"""Runs an ONNX graph with ONNX Runtime."""

import sys
from contextlib import redirect_stdout, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnxruntime

from dropnet.arrays import Crops, Scores
from dropnet.errors import DropnetError
from dropnet.runners.base import GPU_BATCH_SIZE, SlotPool, device_name, score_in_batches
from dropnet.runners.batching import BATCH_SIZE
from dropnet.runners.cuda_driver import Gpu

# For programs that imported onnxruntime before dropnet could set its switch.
onnxruntime.disable_telemetry_events()

# tests/runners/test_without_vnni.py has this graph as text.
_PROBE = Path(__file__).with_name("saturation_probe.onnx")
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ERROR, _FATAL = 3, 4  # ONNX Runtime's log severities
_CUDA_OPTIONS = {
    "use_tf32": "0",  # TF32 keeps 10 bits of each mantissa, too few for FP32's gate.
    "cudnn_conv_algo_search": "HEURISTIC",  # The default times every kernel at each batch size.
}


def session_options(*, may_saturate: bool = True) -> Any:
    options = _one_thread()
    if may_saturate and fast_int8_saturates():
        options.add_session_config_entry("session.x64quantprecision", "1")  # Exact, but slower.
    return options


@cache
def fast_int8_saturates() -> bool:
    """On x86 without VNNI, the default kernels add pairs of products in 16 bits.

    Trying them is surer than the CPU's flags, which do not tell what ONNX Runtime makes of them.
    """
    probe = onnxruntime.InferenceSession(_PROBE.read_bytes(), _one_thread(), providers=[_CPU])
    brightest = {pixel.name: np.full(pixel.shape, 255, np.uint8) for pixel in probe.get_inputs()}
    # Each output is the mean of its input's channels, with weights of 127.
    return any((means != 255).any() for means in probe.run(None, brightest))


def _one_thread() -> Any:
    options = onnxruntime.SessionOptions()
    # Callers run batches side by side, which scales better than threads within a small network.
    options.intra_op_num_threads = 1
    options.log_severity_level = _ERROR
    return options


def open_session(graph: bytes | Path, device: str = "cpu", *, may_saturate: bool = True) -> Any:
    """An `InferenceSession` on a Tagger's device.

    Under `tensorrt`, it is on the same GPU if onnxruntime-gpu is installed, and else on the CPU.
    """
    kind, _, ordinal = device.partition(":")
    has_cuda = _CUDA in onnxruntime.get_available_providers()
    if kind == "cpu" or (kind == "tensorrt" and not has_cuda):
        options = session_options(may_saturate=may_saturate)
        return onnxruntime.InferenceSession(graph, options, providers=[_CPU])
    if not has_cuda:
        raise DropnetError(_why_no_gpu_build())
    provider = _CUDA, {**_CUDA_OPTIONS, "device_id": ordinal or "0"}
    try:
        _load_cuda_libraries()
        session = onnxruntime.InferenceSession(
            graph, session_options(), providers=[provider], enable_fallback=0
        )
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise DropnetError(f"ONNX Runtime cannot start on the GPU: {error}") from error
    # A provider whose libraries do not load is left out without an error.
    if session.get_providers()[0] != _CUDA:
        raise DropnetError(
            "ONNX Runtime cannot load its CUDA provider: NVIDIA's driver, CUDA or cuDNN is "
            "missing or too old. Check nvidia-smi, and install the 'cuda' extra."
        )
    # CUDA works. cuDNN logs each plan that it rejects as an error, and real failures are raised.
    onnxruntime.set_default_logger_severity(_FATAL)
    return session


@cache  # Later sessions open while other threads write, so they must leave stdout alone.
def _load_cuda_libraries() -> None:
    # Errors name a library that does not load. A warning comes even when all is well.
    onnxruntime.set_default_logger_severity(_ERROR)
    with redirect_stdout(sys.stderr):  # It prints its complaints, and results go there.
        onnxruntime.preload_dlls()


class _Session:
    """Runs a model's graph. With `features`, the classifier's input follows each row's scores."""

    def __init__(
        self, graph: bytes, device: str, features: bool, *, may_saturate: bool = True
    ) -> None:
        if features:
            from dropnet.runners.features import with_features  # Here, since protobuf is slow.

            graph = with_features(graph)
        self._session = open_session(graph, device, may_saturate=may_saturate)
        self._features = features
        self._input = self._session.get_inputs()[0].name

    def __call__(self, crops: Crops) -> Scores:
        outputs = self._session.run(None, {self._input: crops})
        if not self._features:
            return cast(Scores, outputs[0])
        return np.hstack([outputs[0], outputs[-1].reshape(len(crops), -1)], dtype=np.float32)


class CpuRunner(_Session):
    device = "cpu"
    batch_size = BATCH_SIZE

    def __init__(self, graph: bytes, precision: str, *, features: bool = False) -> None:
        self.precision = precision
        try:
            may_saturate = True
            if precision == "int8" and fast_int8_saturates():
                from dropnet.runners.saturation import can_saturate  # Here, since protobuf is slow.

                may_saturate = can_saturate(graph)
            super().__init__(graph, "cpu", features, may_saturate=may_saturate)
        except DropnetError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise DropnetError(f"ONNX Runtime cannot load the {precision} file: {error}") from error


class CudaRunner:
    """Each thread borrows a session, so that one batch's copies overlap another's computing.

    ONNX Runtime plans every convolution anew when the shape changes. So a session only ever gets
    batches of one size, small or large, and shorter ones are padded.
    """

    batch_size = GPU_BATCH_SIZE

    def __init__(
        self, graph: bytes, precision: str = "fp32", ordinal: int = 0, *, features: bool = False
    ) -> None:
        self.device, self.precision = device_name("cuda", ordinal), precision
        self._small, self._large = (
            SlotPool(partial(_CudaSlot, graph, ordinal, features, rows))
            for rows in (BATCH_SIZE, GPU_BATCH_SIZE)
        )
        with self._small.borrow():  # Fails now if CUDA does not start.
            pass

    def __call__(self, crops: Crops) -> Scores:
        return score_in_batches(self._run, crops, GPU_BATCH_SIZE)

    def _run(self, batch: Crops) -> Scores:
        with (self._small if len(batch) <= BATCH_SIZE else self._large).borrow() as slot:
            return slot(batch)


class _CudaSlot(_Session):
    """A session with its own input buffer, which is pinned where cuda-bindings is installed."""

    def __init__(self, graph: bytes, ordinal: int, features: bool, rows: int) -> None:
        super().__init__(graph, device_name("cuda", ordinal), features)
        shape = (rows, *self._session.get_inputs()[0].shape[1:])
        self._crops = np.zeros(shape, np.uint8)
        with suppress(DropnetError):  # Ordinary memory gives the same scores, a little later.
            gpu = Gpu(ordinal, extra="cuda")
            with gpu.resources_of(self) as owned:
                self._crops = gpu.pinned(shape, np.uint8, owned)

    def __call__(self, crops: Crops) -> Scores:
        try:
            np.copyto(self._crops[: len(crops)], crops, casting="no")
            return super().__call__(self._crops)[: len(crops)]
        except Exception as error:
            raise DropnetError(f"ONNX Runtime failed on the GPU: {error}") from error


def has_gpu_package() -> bool:
    """Whether the user has installed a GPU build, even one that has since been overwritten."""
    return _CUDA in onnxruntime.get_available_providers() or _gpu_package_version() is not None


def _gpu_package_version() -> str | None:
    # The two clash only within one folder, and importlib.metadata would slow every start.
    found = Path(onnxruntime.__file__).parents[1].glob("onnxruntime_gpu-*.dist-info")
    return next((record.stem.partition("-")[2] for record in found), None)


def _why_no_gpu_build() -> str:
    if version := _gpu_package_version():
        # The same version, since a newer one may need another CUDA than the one that is there.
        return (
            "onnxruntime has overwritten onnxruntime-gpu: the two packages own the same files. "
            "Run: pip uninstall -y onnxruntime && "
            f"pip install --force-reinstall --no-deps onnxruntime-gpu=={version}"
        )
    return (
        "The device cuda needs onnxruntime-gpu. In your clone of dropnet, run: "
        'pip install ".[cuda]", and then the two lines after it in docs/guide/gpu.md'
    )
