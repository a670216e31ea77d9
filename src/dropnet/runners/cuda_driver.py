"""The few calls to NVIDIA's driver that TensorRT needs around it.

These are the driver's calls and not the CUDA runtime's, since the runtime inside `cuda-bindings`
need not be the one that the installed TensorRT uses. All runtimes share the primary context.
"""

import ctypes
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from dropnet.errors import DropnetError
from dropnet.extras import needs_extra
from dropnet.runners.tensorrt_library import tensorrt_extra


class Gpu:
    """The first GPU that `CUDA_VISIBLE_DEVICES` leaves visible."""

    def __init__(self) -> None:
        with needs_extra(tensorrt_extra()):
            from cuda.bindings import driver
        self.driver: Any = driver
        try:
            self.call("cuInit", 0)
        except (RuntimeError, DropnetError) as error:  # RuntimeError: there is no driver.
            raise DropnetError(
                f"There is no usable NVIDIA GPU: {str(error).rstrip('.')}. Check nvidia-smi."
            ) from error
        device = self.call("cuDeviceGet", 0)
        attributes = self.driver.CUdevice_attribute
        major = attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        minor = attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        digits = (self.call("cuDeviceGetAttribute", part, device) for part in (major, minor))
        self.architecture = "sm{}{}".format(*digits)
        self.name: str = self.call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        self._context = self.call("cuDevicePrimaryCtxRetain", device)

    def call(self, function: str, *arguments: object) -> Any:
        status, *results = getattr(self.driver, function)(*arguments)
        if status != self.driver.CUresult.CUDA_SUCCESS:
            raise DropnetError(f"CUDA's {function} failed with {status.name}.")
        return results[0] if results else None

    @contextmanager
    def current(self) -> Iterator[None]:
        """A context is current in one thread only. The caller's own is put back afterwards."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")


class Buffer:
    """Floats in pinned host memory, and as many on the GPU. `owner` frees both."""

    def __init__(self, gpu: Gpu, shape: tuple[int, ...], owner: ExitStack) -> None:
        self._gpu = gpu
        memory = ctypes.c_float * math.prod(shape)
        self._pinned = gpu.call("cuMemAllocHost", ctypes.sizeof(memory))
        owner.callback(gpu.call, "cuMemFreeHost", self._pinned)
        self.address = gpu.call("cuMemAlloc", ctypes.sizeof(memory))
        owner.callback(gpu.call, "cuMemFree", self.address)
        self.host = np.ctypeslib.as_array(memory.from_address(self._pinned)).reshape(shape)

    def upload(self, rows: int, stream: Any) -> None:
        size = self.host[:rows].nbytes
        self._gpu.call("cuMemcpyHtoDAsync", self.address, self._pinned, size, stream)

    def download(self, rows: int, stream: Any) -> None:
        size = self.host[:rows].nbytes
        self._gpu.call("cuMemcpyDtoHAsync", self._pinned, self.address, size, stream)
