"""Back ends: crops in, scores out."""

from dropnet.errors import DropnetError, unknown_name
from dropnet.model_folder import ModelFolder
from dropnet.runners.base import Runner
from dropnet.runners.onnx_runtime import CpuRunner

__all__ = ["Runner", "open_runner"]

DEVICES = ("auto", "cpu", "cuda", "tensorrt")
PRECISIONS = ("auto", "fp32", "fp16", "int8")


def open_runner(model: ModelFolder, device: str, precision: str) -> Runner:
    """A device or a precision that is named is the one that runs, or the call fails."""
    if device not in DEVICES:
        raise unknown_name("device", device, DEVICES)
    if precision not in PRECISIONS:
        raise unknown_name("precision", precision, PRECISIONS)
    if device not in ("auto", "cpu"):
        raise DropnetError(f"This version of dropnet has no {device} runner. Use the device cpu.")
    if precision == "auto":
        precision = "int8" if "int8" in model.precisions else "fp32"
    return CpuRunner(model.graph(precision), precision)
