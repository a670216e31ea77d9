"""The engines that passed their check on this machine.

An engine is code. So it is only ever looked for here, in the user's own cache, and never in a
model folder, which may come from anyone.
"""

import re
from pathlib import Path

import onnxruntime

from dropnet.errors import DropnetError
from dropnet.files import cache_folder, exclusive
from dropnet.model_folder import ModelFolder
from dropnet.runners.cuda_driver import Gpu
from dropnet.runners.engine_file import (
    Engine,
    Precision,
    Target,
    Verification,
    model_hash,
    record_path,
)
from dropnet.runners.tensorrt_library import installed_library

PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "int8")


class _Cache:
    """What has passed its check with one model, on one kind of GPU and with one library."""

    SUFFIX = ".engine"
    _OPTION = ""  # of `dropnet engine`

    def __init__(self, model: ModelFolder, gpu: Gpu, target: Target) -> None:
        self.model, self.gpu, self.target = model, gpu, target
        self._folder = _model_cache(model) / re.sub(r"[^\w.]+", "-", f"{gpu.name} {target}")

    def path(self, precision: str) -> Path:
        return self._folder / f"{precision}{self.SUFFIX}"

    def find(self, precision: str) -> Engine | None:
        path = self.path(precision)
        if not (path.is_file() and record_path(path).is_file()):
            return None
        engine = Engine.read(path, self.model)
        record, check = engine.record, engine.record.verified
        passed = isinstance(check, Verification) and check.gpu == self.gpu.name
        fits = (record.target, record.precision) == (self.target, precision)
        return engine if passed and fits else None

    def choose(self, precision: str) -> Engine:
        """Under `auto`, the one that was the fastest when it was checked."""
        wanted = PRECISIONS if precision == "auto" else (precision,)
        if engines := [engine for name in wanted if (engine := self.find(name))]:
            return max(engines, key=measured_speed)
        raise DropnetError(
            f"{self.model.name} has no {' or '.join(wanted)} engine verified on this "
            f"{self.gpu.name} with {self.target}. Build one: "
            f"dropnet engine -m {self.model.path}{self._OPTION} --precision {precision}"
        )

    def add(self, engine: Engine) -> None:
        path = self.path(engine.record.precision)
        path.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(path.with_suffix(".lock"), path):
            engine.write(path)

    def discard(self, precision: str) -> None:
        record_path(self.path(precision)).unlink(missing_ok=True)
        self.path(precision).unlink(missing_ok=True)


class EngineCache(_Cache):
    """One model's engines for a GPU of this machine and its TensorRT."""

    def __init__(self, model: ModelFolder, ordinal: int = 0) -> None:
        gpu = Gpu(ordinal)  # First, since TensorRT may crash where there is no driver.
        self.library = library = installed_library()
        super().__init__(model, gpu, Target(library.name, library.version, gpu.architecture))


class CudaGraphCache(_Cache):
    """One model's FP16 graph for the device `cuda`. Its engine's plan is an ONNX file."""

    SUFFIX = ".onnx"
    _OPTION = " --device cuda"

    def __init__(self, model: ModelFolder, ordinal: int = 0) -> None:
        gpu = Gpu(ordinal, extra="cuda")
        target = Target("onnxruntime", onnxruntime.__version__, gpu.architecture)
        super().__init__(model, gpu, target)


def measured_speed(engine: Engine) -> float:
    check = engine.record.verified
    return check.crops_per_second if isinstance(check, Verification) else 0


def has_engines(model: ModelFolder, precision: str, suffix: str = EngineCache.SUFFIX) -> bool:
    """For any GPU. It loads no driver, so asking costs a machine without a GPU nothing."""
    pattern = f"*/{'*' if precision == 'auto' else precision}{suffix}"
    try:
        return any(_model_cache(model).glob(pattern))
    except (DropnetError, OSError):  # A service's user may have no home, or a closed one.
        return False


def _model_cache(model: ModelFolder) -> Path:
    if not (root := cache_folder()).is_absolute():
        # A relative path would load engines from whichever folder the command is run in.
        raise DropnetError(f"Set DROPNET_CACHE to an absolute path. The cache is now {root}.")
    return root / "engines" / model_hash(model)[:16]
