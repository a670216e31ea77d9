"""Dynamic batching across requests. A free thread takes what is waiting, so no timer runs."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from prometheus_client import Gauge

from dropnet.runners.batching import BATCH_SIZE
from dropnet.serve.schemas import busy, internal_error
from dropnet.serve.settings import Limits
from dropnet.serve.uploads import Upload

# A batch ends at this many pixels. Only the first thread decodes larger images: the allocator keeps
# each thread's peak, and the others stay free for crops.
BATCH_PIXELS = 4_000_000

Options = TypeVar("Options")
Output = TypeVar("Output")
# Takes some uploads of each of several requests, with that request's options, and returns a list
# of outputs for each request.
RunBatch: TypeAlias = Callable[[Sequence[tuple[Options, list[Upload]]]], list[list[Output]]]

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    """One request. Its images may go into several batches."""

    run: RunBatch[Any, Any]
    options: Any
    uploads: list[Upload]
    answer: "asyncio.Future[list[Any]]"
    taken: int = 0  # uploads that a thread has taken
    done: int = 0  # uploads whose outputs have come back
    outputs: dict[int, list[Any]] = field(default_factory=dict)  # by the slice's start

    def next_is_large(self) -> bool:
        return self.uploads[self.taken].pixels > BATCH_PIXELS


@dataclass(frozen=True)
class _Slice:
    """A job's images in one batch."""

    job: _Job
    start: int
    uploads: list[Upload]


class Batcher:
    """A bounded queue of requests, and the threads that run them in batches."""

    def __init__(self, threads: int, limits: Limits, queued_images: Gauge) -> None:
        self._limits = limits
        self._queued_images = queued_images
        self._threads = [
            threading.Thread(target=self._work, args=[index == 0], name="dropnet", daemon=True)
            for index in range(threads)
        ]
        self._requests = self._images = self._pixels = 0  # Only the event loop touches these.
        self._changed = threading.Condition()  # Guards the rest.
        self._waiting: deque[_Job] = deque()
        self._stopped = False

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def check_capacity(self, images: int = 1, pixels: int = 0) -> None:
        """Raises `ApiError` unless the queue can take one more request of this size."""
        if self._requests >= self._limits.queue_requests:
            raise busy("requests")
        if self._images + images > self._limits.queue_images:
            raise busy("images")
        if self._pixels + pixels > self._limits.queue_pixels:
            raise busy("pixels")

    async def submit(
        self, run: RunBatch[Options, Output], options: Options, uploads: list[Upload]
    ) -> list[Output]:
        """Returns the uploads' outputs in order. Requests with the same `run` share batches.

        If it is cancelled, the images that no thread has taken are dropped.
        """
        pixels = sum(upload.pixels for upload in uploads)
        # The limit on boxes may be the higher one, and any request must fit an empty queue.
        crops = min(sum(upload.crops for upload in uploads), self._limits.queue_images)
        self.check_capacity(crops, pixels)
        job = _Job(run, options, uploads, asyncio.get_running_loop().create_future())
        self._count(1, crops, pixels)
        with self._changed:
            self._waiting.append(job)
            self._changed.notify_all()
        try:
            return await job.answer
        finally:
            self._count(-1, -crops, -pixels)
            with self._changed:
                if job.taken < len(uploads):
                    self._waiting.remove(job)

    def _count(self, requests: int, images: int, pixels: int) -> None:
        self._requests += requests
        self._images += images
        self._pixels += pixels
        self._queued_images.set(self._images)

    def _work(self, takes_large: bool) -> None:
        while self._run(self._next_batch(takes_large)):
            pass

    def _run(self, batch: list[_Slice]) -> bool:
        """Runs one batch. It is a call of its own, so that an idle thread refers to no image."""
        if not batch:
            return False
        first = batch[0].job
        try:
            outputs = first.run([(part.job.options, part.uploads) for part in batch])
        except Exception:  # A fault of the device or of ours. Bad images do not raise.
            logger.exception("A batch failed.")
            outputs = None
        first.answer.get_loop().call_soon_threadsafe(_deliver, batch, outputs)
        return True

    def _next_batch(self, takes_large: bool) -> list[_Slice]:
        """Waits for a batch. It is empty once the batcher is stopped."""
        with self._changed:
            while not self._stopped:
                if batch := self._take_batch(takes_large):
                    if self._waiting:
                        self._changed.notify_all()
                    return batch
                self._changed.wait()
        return []

    def _take_batch(self, takes_large: bool) -> list[_Slice]:
        """Takes jobs round-robin. One that is not finished goes to the back of the queue."""
        batch: list[_Slice] = []
        images = pixels = 0
        for job in list(self._waiting):
            if batch and job.run != batch[0].job.run:
                continue
            if job.next_is_large() and (batch or not takes_large):
                continue
            start = job.taken
            while images < BATCH_SIZE and pixels < BATCH_PIXELS:
                images += job.uploads[job.taken].crops
                pixels += job.uploads[job.taken].pixels
                job.taken += 1
                if job.taken == len(job.uploads) or job.next_is_large():
                    break
            batch.append(_Slice(job, start, job.uploads[start : job.taken]))
            self._waiting.remove(job)
            if job.taken < len(job.uploads):
                self._waiting.append(job)
            if images >= BATCH_SIZE or pixels >= BATCH_PIXELS:
                break
        return batch


def _deliver(batch: list[_Slice], outputs: list[list[Any]] | None) -> None:
    """Hands a batch's outputs to its jobs, on the event loop. None means that it failed."""
    for index, part in enumerate(batch):
        job = part.job
        if job.answer.done():
            continue
        if outputs is None:
            job.answer.set_exception(internal_error())
            continue
        job.outputs[part.start] = outputs[index]
        job.done += len(part.uploads)
        if job.done == len(job.uploads):
            job.answer.set_result([each for at in sorted(job.outputs) for each in job.outputs[at]])
