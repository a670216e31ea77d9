"""Runs a TensorRT engine."""

import threading
import weakref
from contextlib import ExitStack

import numpy as np

from dropnet.arrays import Crops, Scores
from dropnet.errors import DropnetError
from dropnet.runners.cuda_driver import Buffer, Gpu
from dropnet.runners.tensorrt_library import Library

INPUT = "pixels"  # float32 [N, 3, H, W], RGB from 0 to 255: DeepStream can feed only floats.
OUTPUT = "scores"  # float32 [N, A]
MAX_BATCH = 64


class TensorRtRunner:
    """Threads take turns on one stream and one pair of buffers."""

    device = "tensorrt"

    def __init__(self, library: Library, gpu: Gpu, plan: bytes, precision: str) -> None:
        self.precision = precision
        self._library, self._gpu = library, gpu
        self._turn = threading.Lock()
        with gpu.current(), ExitStack() as owned:
            self._runtime = library.start("Runtime")
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            if self._engine is None:
                raise library.failure("load the engine")
            self._context = self._engine.create_execution_context()
            if self._context is None:
                raise library.failure("start the engine")
            largest = tuple(self._engine.get_tensor_profile_shape(INPUT, 0)[2])
            attributes = self._engine.get_tensor_shape(OUTPUT)[1]
            self._pixels = Buffer(gpu, largest, owned)
            self._scores = Buffer(gpu, (largest[0], attributes), owned)
            for name, buffer in ((INPUT, self._pixels), (OUTPUT, self._scores)):
                if not self._context.set_tensor_address(name, int(buffer.address)):
                    raise library.failure(f"bind the tensor {name}")
            flags = gpu.driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._stream = gpu.call("cuStreamCreate", int(flags))
            owned.callback(gpu.call, "cuStreamDestroy", self._stream)
            # At exit, other threads may still be running, and the driver frees all anyway.
            weakref.finalize(self, _release, gpu, owned.pop_all()).atexit = False

    def __call__(self, crops: Crops) -> Scores:
        most, _, height, width = self._pixels.host.shape
        if crops.dtype != np.uint8 or crops.shape[1:] != (height, width, 3):
            raise DropnetError(
                f"The engine takes uint8 crops [N, {height}, {width}, 3], "
                f"not {crops.dtype} {list(crops.shape)}."
            )
        scores = np.empty((len(crops), self._scores.host.shape[1]), np.float32)
        for start in range(0, len(crops), most):
            with self._turn, self._gpu.current():
                scores[start : start + most] = self._run(crops[start : start + most])
        return scores

    def _run(self, crops: Crops) -> Scores:
        """Returns a view of the pinned buffer, which the next turn overwrites."""
        rows = len(crops)
        pixels = self._pixels.host[:rows]
        pixels[:] = crops.transpose(0, 3, 1, 2)
        if not self._context.set_input_shape(INPUT, pixels.shape):
            raise self._library.failure(f"take a batch of {rows}")
        try:
            self._pixels.upload(rows, self._stream)
            if not self._context.execute_async_v3(int(self._stream)):
                raise self._library.failure("run the engine")
            self._scores.download(rows, self._stream)
        finally:  # No copy may be under way when the next turn fills the buffer.
            self._gpu.call("cuStreamSynchronize", self._stream)
        return self._scores.host[:rows]


def _release(gpu: Gpu, owned: ExitStack) -> None:
    with gpu.current():
        owned.close()
