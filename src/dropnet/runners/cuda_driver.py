"""The few calls to NVIDIA's driver that the GPU runners need.

These are the driver's calls and not the CUDA runtime's, since the runtime inside `cuda-bindings`
need not be the one that the installed TensorRT uses. All runtimes share the primary context.
"""

import ctypes
import math
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dropnet.errors import DropnetError, needs_extra
from dropnet.runners.tensorrt_library import tensorrt_extra


class Gpu:
    """One GPU, counted among those that `CUDA_VISIBLE_DEVICES` leaves visible."""

    def __init__(self, ordinal: int = 0, extra: str | None = None) -> None:
        self.ordinal = ordinal
        with needs_extra(extra or tensorrt_extra()):
            from cuda.bindings import driver
        self.driver: Any = driver
        try:
            self.call("cuInit", 0)
        except (RuntimeError, DropnetError) as error:  # RuntimeError: there is no driver.
            raise DropnetError(
                f"There is no usable NVIDIA GPU: {str(error).rstrip('.')}. Check nvidia-smi."
            ) from error
        if ordinal >= (count := self.call("cuDeviceGetCount")):
            raise DropnetError(f"There is no GPU {ordinal}: {count} are visible, numbered from 0.")
        device = self.call("cuDeviceGet", ordinal)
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

    @contextmanager
    def resources_of(self, owner: object) -> Iterator[ExitStack]:
        """What the block puts on the stack is freed with `owner`, or at once if the block fails."""
        with self.current(), ExitStack() as owned:
            yield owned
            # At exit, other threads may still be running, and the driver frees all anyway.
            weakref.finalize(owner, self._free, owned.pop_all(), os.getpid()).atexit = False

    def _free(self, owned: ExitStack, process: int) -> None:
        if process == os.getpid():  # A forked child must not call the driver.
            with self.current():
                owned.close()

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike, owner: ExitStack) -> NDArray[Any]:
        """An array in page-locked host memory, from which the GPU copies without the CPU."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        address = self.call("cuMemAllocHost", size)
        owner.callback(self.call, "cuMemFreeHost", address)
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        return memory.view(dtype).reshape(shape)


class Buffer:
    """An array in pinned host memory, and one like it on the GPU. `owner` frees both."""

    def __init__(
        self, gpu: Gpu, shape: tuple[int, ...], owner: ExitStack, dtype: DTypeLike = np.float32
    ) -> None:
        self._gpu = gpu
        self.host = gpu.pinned(shape, dtype, owner)
        self._pinned = self.host.ctypes.data
        self.address = gpu.call("cuMemAlloc", self.host.nbytes)
        owner.callback(gpu.call, "cuMemFree", self.address)

    def upload(self, rows: int, stream: Any) -> None:
        size = self.host[:rows].nbytes
        self._gpu.call("cuMemcpyHtoDAsync", self.address, self._pinned, size, stream)

    def download(self, rows: int, stream: Any) -> None:
        size = self.host[:rows].nbytes
        self._gpu.call("cuMemcpyDtoHAsync", self._pinned, self.address, size, stream)
