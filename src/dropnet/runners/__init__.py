"""Back ends: crops in, scores out."""

import logging
import re

from dropnet.errors import DropnetError, unknown_name
from dropnet.model.migration import graphs_lack_mask
from dropnet.model_folder import ModelFolder
from dropnet.runners.base import MaskingRunner, Runner
from dropnet.runners.engine_cache import PRECISIONS, CudaGraphCache, EngineCache, has_engines
from dropnet.runners.onnx_runtime import CpuRunner, CudaRunner, has_gpu_package
from dropnet.runners.tensorrt_engine import TensorRtRunner

__all__ = ["Runner", "open_feature_runner", "open_runner", "set_up_back_ends"]

DEVICES = ("auto", "cpu", "cuda", "tensorrt")


def open_runner(model: ModelFolder, device: str, precision: str) -> Runner:
    """Opens a back end. A device or a precision that is named is the one that runs, or it fails.

    A GPU's number may follow its device, as in `cuda:1`. An attribute in the spec's `needs_colour`,
    or behind one of its `gates`, is unknown if and only if the runner scores it exactly 0.
    """
    return _masking(model, _open(model, device, precision))


def open_feature_runner(model: ModelFolder, device: str, precision: str) -> Runner:
    """A runner whose rows hold the scores, and after them the features that the classifier reads.

    An engine has no such output, so ONNX Runtime stands in for TensorRT, in FP32.
    """
    kind, ordinal = parse_device(device)
    if kind not in ("cpu", "cuda"):
        kind, precision = "cuda" if has_gpu_package() else "cpu", "fp32"
    if kind == "cuda":
        return _masking(model, _cuda(model, precision, ordinal, features=True))
    return _masking(model, CpuRunner(model.graph(precision), precision, features=True))


def set_up_back_ends(model: ModelFolder) -> list[tuple[str, str]]:
    """Each device and precision that the user has what it takes for."""
    cuda = ["fp32", *(["fp16"] if has_engines(model, "fp16", CudaGraphCache.SUFFIX) else [])]
    return [
        *(("cpu", precision) for precision in model.precisions),
        *(("cuda", precision) for precision in cuda if has_gpu_package()),
        *(("tensorrt", precision) for precision in PRECISIONS if has_engines(model, precision)),
    ]


def parse_device(device: str) -> tuple[str, int]:
    if numbered := re.fullmatch(r"(cuda|tensorrt):([0-9]{1,3})", device):
        return numbered[1], int(numbered[2])
    if device not in DEVICES:
        raise unknown_name("device", device, (*DEVICES, "cuda:N", "tensorrt:N"))
    return device, 0


def _masking(model: ModelFolder, runner: Runner) -> Runner:
    spec = model.spec
    return MaskingRunner(runner, spec.mask()) if graphs_lack_mask(spec) else runner


def _open(model: ModelFolder, device: str, precision: str) -> Runner:
    kind, ordinal = parse_device(device)
    if precision not in ("auto", *PRECISIONS):
        raise unknown_name("precision", precision, ("auto", *PRECISIONS))
    if kind in ("auto", "cpu"):
        return (_best if kind == "auto" else _cpu)(model, precision)
    return (_cuda if kind == "cuda" else _tensorrt)(model, precision, ordinal)


def _best(model: ModelFolder, precision: str) -> Runner:
    """Tries only what the user has set up, and says why if that does not work."""
    set_up = {device for device, has in set_up_back_ends(model) if precision in ("auto", has)}
    for device in ("tensorrt", "cuda"):
        try:
            if device in set_up:
                return _open(model, device, precision)
        except (DropnetError, OSError) as error:
            logging.getLogger("dropnet").warning("Not using %s. %s", device, error)
    return _cpu(model, precision)


def _cpu(model: ModelFolder, precision: str) -> Runner:
    if precision == "fp16":
        raise DropnetError(
            f"{model.name} has no fp16 file: fp16 runs only on an NVIDIA GPU, once it has passed "
            f"its check there: dropnet engine -m {model.path} --precision fp16"
        )
    if precision == "auto":
        precision = "int8" if "int8" in model.precisions else "fp32"
    return CpuRunner(model.graph(precision), precision)


def _cuda(model: ModelFolder, precision: str, ordinal: int, *, features: bool = False) -> Runner:
    if precision == "int8":
        raise DropnetError("The device cuda runs only fp32 and fp16. For int8, use tensorrt.")
    checked = None
    if precision == "fp16":
        checked = CudaGraphCache(model, ordinal).choose("fp16")
    elif precision == "auto" and has_engines(model, "fp16", CudaGraphCache.SUFFIX):
        checked = CudaGraphCache(model, ordinal).find("fp16")
    graph, precision = (checked.plan, "fp16") if checked else (model.graph("fp32"), "fp32")
    return CudaRunner(graph, precision, ordinal, features=features)


def _tensorrt(model: ModelFolder, precision: str, ordinal: int) -> Runner:
    cache = EngineCache(model, ordinal)
    engine = cache.choose(precision)
    return TensorRtRunner(cache.library, cache.gpu, engine.plan, engine.record.precision)
