"""Back ends: crops in, scores out."""

import logging

from dropnet.errors import DropnetError, unknown_name
from dropnet.model_folder import ModelFolder
from dropnet.runners.base import Runner
from dropnet.runners.engine_cache import PRECISIONS, EngineCache, has_engines
from dropnet.runners.onnx_runtime import CpuRunner, CudaRunner, has_gpu_package
from dropnet.runners.tensorrt_engine import TensorRtRunner

__all__ = ["Runner", "open_runner", "set_up_back_ends"]

DEVICES = ("auto", "cpu", "cuda", "tensorrt")


def open_runner(model: ModelFolder, device: str, precision: str) -> Runner:
    """A device or a precision that is named is the one that runs, or the call fails."""
    if device not in DEVICES:
        raise unknown_name("device", device, DEVICES)
    if precision not in ("auto", *PRECISIONS):
        raise unknown_name("precision", precision, ("auto", *PRECISIONS))
    openers = {"auto": _best, "cpu": _cpu, "cuda": _cuda, "tensorrt": _tensorrt}
    return openers[device](model, precision)


def set_up_back_ends(model: ModelFolder) -> list[tuple[str, str]]:
    """Each device and precision that the user has what it takes for."""
    return [
        *(("cpu", precision) for precision in model.precisions),
        *([("cuda", "fp32")] if has_gpu_package() else []),
        *(("tensorrt", precision) for precision in PRECISIONS if has_engines(model, precision)),
    ]


def _best(model: ModelFolder, precision: str) -> Runner:
    """Tries only what the user has set up, and says why if that does not work."""
    set_up = {
        "tensorrt": has_engines(model, precision),
        "cuda": precision in ("auto", "fp32") and has_gpu_package(),
    }
    for device in filter(set_up.get, set_up):
        try:
            return open_runner(model, device, precision)
        except (DropnetError, OSError) as error:
            logging.getLogger("dropnet").warning("Not using %s. %s", device, error)
    return _cpu(model, precision)


def _cpu(model: ModelFolder, precision: str) -> Runner:
    if precision == "fp16":
        raise DropnetError(
            f"{model.name} has no fp16 file: fp16 runs only as a TensorRT engine. On an NVIDIA "
            f"GPU, build one: dropnet engine -m {model.path} --precision fp16"
        )
    if precision == "auto":
        precision = "int8" if "int8" in model.precisions else "fp32"
    return CpuRunner(model.graph(precision), precision)


def _cuda(model: ModelFolder, precision: str) -> Runner:
    if precision not in ("auto", "fp32"):
        raise DropnetError(f"The device cuda runs only fp32. For {precision}, use tensorrt.")
    return CudaRunner(model.graph("fp32"))


def _tensorrt(model: ModelFolder, precision: str) -> Runner:
    cache = EngineCache(model)
    engine = cache.choose(precision)
    return TensorRtRunner(cache.library, cache.gpu, engine.plan, engine.record.precision)
