"""What every back end offers, and the pool with which threads share a GPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

import numpy as np

from dropnet.arrays import Crops, Scores
from dropnet.crop_checks import masked
from dropnet.model.mask import Mask
from dropnet.runners.batching import BATCH_SIZE

Slot = TypeVar("Slot")

GPU_BATCH_SIZE = 256
GPU_SLOTS = 3  # One batch is copied in while a second is computed and a third is read.


class Runner(Protocol):
    """A back end. It takes any number of crops, from any thread."""

    device: str
    precision: str
    batch_size: int  # at which it is fastest

    def __call__(self, crops: Crops) -> Scores: ...


class MaskingRunner:
    """Masks the columns that need colour, after a back end whose graph does not."""

    def __init__(self, runner: Runner, mask: Mask) -> None:
        self._runner, self._mask = runner, mask
        self.device, self.precision = runner.device, runner.precision
        self.batch_size = runner.batch_size

    def __call__(self, crops: Crops) -> Scores:
        return masked(self._mask, crops, self._runner(crops))


def score_in_batches(
    run: Callable[[Crops], Scores], crops: Crops, batch_size: int = BATCH_SIZE
) -> Scores:
    if len(crops) <= batch_size:
        return run(crops)
    starts = range(0, len(crops), batch_size)
    return np.concatenate([run(crops[start : start + batch_size]) for start in starts])


class SlotPool(Generic[Slot]):
    """Lends each thread a stream and buffers of its own. It makes them only as they are needed."""

    def __init__(self, make: Callable[[], Slot]) -> None:
        self._make = make
        self._free: list[Slot] = []
        self._turns = threading.Semaphore(GPU_SLOTS)

    @contextmanager
    def borrow(self) -> Iterator[Slot]:
        with self._turns:
            try:
                slot = self._free.pop()
            except IndexError:
                slot = self._make()
            try:
                yield slot
            finally:
                self._free.append(slot)


def device_name(kind: str, ordinal: int) -> str:
    return f"{kind}:{ordinal}" if ordinal else kind
