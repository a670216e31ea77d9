"""Loads TensorRT or TensorRT for RTX, and keeps what it says about failures."""

import ctypes.util
import importlib
import importlib.util
from collections import deque
from functools import cache
from typing import Any, Literal

from dropnet.errors import DropnetError, needs_extra

LibraryName = Literal["tensorrt", "tensorrt_rtx"]


class Library:
    def __init__(self, name: LibraryName) -> None:
        if (
            name == "tensorrt"
            and not importlib.util.find_spec(name)
            and (system := _system_library())
        ):
            raise DropnetError(
                f"This system has its own TensorRT ({system}), but not its Python bindings. An "
                "engine loads only in the version that built it, so install the bindings of that "
                "very version (NVIDIA's package python3-libnvinfer), "
                'and in your clone run: pip install ".[jetson]"'
            )
        try:
            with needs_extra(name.replace("_", "-")):
                self.api: Any = importlib.import_module(name)
        except (ImportError, OSError) as error:
            raise DropnetError(f"{name} is installed, but does not load: {error}") from error
        self.name = name
        self.version: str = self.api.__version__
        if name == "tensorrt" and tuple(map(int, self.version.split(".")[:2])) < (10, 3):
            raise DropnetError(f"This is TensorRT {self.version}, and dropnet needs 10.3 or later.")
        self._errors: deque[str] = deque(maxlen=4)
        self.logger = _logger(self.api, self._errors)

    def start(self, part: Literal["Builder", "Runtime"]) -> Any:
        try:
            return getattr(self.api, part)(self.logger)
        except TypeError as error:  # What the bindings make of a constructor that gave nothing.
            advice = "Its CUDA may be newer than the driver's: see nvidia-smi and docs/guide/gpu.md"
            raise self.failure(f"start. {advice}") from error

    def failure(self, what: str) -> DropnetError:
        """TensorRT returns None or False where it fails, and gives the cause to its logger."""
        causes = " ".join(self._errors.copy())
        self._errors.clear()
        return DropnetError(f"{self.name} {self.version} cannot {what}. {causes}".strip())


def tensorrt_extra() -> str:
    """Where TensorRT came with the system, as on a Jetson, pip must not add a second one."""
    return "jetson" if importlib.util.find_spec("tensorrt") or _system_library() else "tensorrt"


def _system_library() -> str | None:
    return ctypes.util.find_library("nvinfer")


def installed_library() -> Library:
    """TensorRT itself where both are installed: it supports more GPUs."""
    only_rtx = importlib.util.find_spec("tensorrt_rtx") and not importlib.util.find_spec("tensorrt")
    return load_library("tensorrt_rtx" if only_rtx else "tensorrt")


@cache  # TensorRT keeps the first logger that it is given for the life of the process.
def load_library(name: LibraryName) -> Library:
    return Library(name)


def _logger(api: Any, errors: deque[str]) -> Any:
    class Logger(api.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.Severity.ERROR):
                errors.append(message)

    return Logger()
