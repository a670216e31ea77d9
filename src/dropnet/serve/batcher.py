"""Lets concurrent requests share batches. A free thread takes what is waiting, so no timer runs."""

import asyncio
import logging
import threading
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate, chain

import numpy as np

from dropnet.batching import BATCH_SIZE, batches
from dropnet.results import Result
from dropnet.serve.monitor import Monitor
from dropnet.serve.refusal import Refusal, busy
from dropnet.serve.settings import Limits
from dropnet.serve.uploads import Upload
from dropnet.tagger import Prepared, Tagger, failed
from dropnet.thresholds import DecisionRule

# A batch ends at this many pixels. Only the first thread decodes larger images: the allocator keeps
# each thread's peak, and the others stay free for crops.
BATCH_PIXELS = 4_000_000

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    """One request. Its images may go into several batches."""

    tagger: Tagger
    rule: DecisionRule
    uploads: list[Upload]
    answer: "asyncio.Future[list[Result]]"
    taken: int = 0
    results: dict[int, list[Result]] = field(default_factory=dict)

    def next_is_large(self) -> bool:
        return self.uploads[self.taken].pixels > BATCH_PIXELS


@dataclass(frozen=True)
class _Share:
    """A job's images in one batch."""

    job: _Job
    start: int
    uploads: list[Upload]


class Batcher:
    def __init__(self, threads: int, limits: Limits, monitor: Monitor) -> None:
        self._limits = limits
        self._monitor = monitor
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

    def check_room(self, images: int = 1, pixels: int = 0) -> None:
        if self._requests >= self._limits.queue_requests:
            raise busy("requests")
        if self._images + images > self._limits.queue_images:
            raise busy("images")
        if self._pixels + pixels > self._limits.queue_pixels:
            raise busy("pixels")

    async def tag(self, tagger: Tagger, rule: DecisionRule, uploads: list[Upload]) -> list[Result]:
        """If it is cancelled, the images that no thread has taken are dropped."""
        pixels = sum(upload.pixels for upload in uploads)
        # The limit on boxes may be the higher one, and any request must fit an empty queue.
        crops = min(sum(upload.crops for upload in uploads), self._limits.queue_images)
        self.check_room(crops, pixels)
        job = _Job(tagger, rule, uploads, asyncio.get_running_loop().create_future())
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
        self._monitor.queued_images.set(self._images)

    def _work(self, takes_large: bool) -> None:
        while self._work_on(self._next_batch(takes_large)):
            pass

    def _work_on(self, batch: list[_Share]) -> bool:
        """A call of its own, so that an idle thread refers to no image."""
        if not batch:
            return False
        try:
            results = self._run(batch)
        except Exception:  # A fault of the device or of ours. Bad images do not raise.
            logger.exception("A batch failed.")
            results = None
        batch[0].job.answer.get_loop().call_soon_threadsafe(self._deliver, batch, results)
        return True

    def _next_batch(self, takes_large: bool) -> list[_Share]:
        """Empty once the batcher is stopped."""
        with self._changed:
            while not self._stopped:
                if batch := self._take_batch(takes_large):
                    if self._waiting:
                        self._changed.notify_all()
                    return batch
                self._changed.wait()
        return []

    def _take_batch(self, takes_large: bool) -> list[_Share]:
        """Takes jobs in turn. One that is not finished goes to the back, behind shorter ones."""
        batch: list[_Share] = []
        images = pixels = 0
        for job in list(self._waiting):
            if batch and job.tagger is not batch[0].job.tagger:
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
            batch.append(_Share(job, start, job.uploads[start : job.taken]))
            self._waiting.remove(job)
            if job.taken < len(job.uploads):
                self._waiting.append(job)
            if images >= BATCH_SIZE or pixels >= BATCH_PIXELS:
                break
        return batch

    def _run(self, batch: list[_Share]) -> list[list[Result]]:
        """The records of each upload."""
        tagger = batch[0].job.tagger
        by_upload = [_prepare(tagger, upload) for share in batch for upload in share.uploads]
        prepared = list(chain.from_iterable(by_upload))
        parts = [tagger.score([])]
        for crops in batches(prepared):  # One image may have more boxes than fit a batch.
            with self._monitor.watching(tagger.model.name, crops):
                parts.append(tagger.score(crops))
        scores = np.concatenate(parts)
        # Drift is watched under the model's own rule, which no client can move.
        usual = tagger.results(prepared, scores, tagger.rule)
        self._monitor.count_results(tagger.model.name, usual)

        rows = [0, *accumulate(item.crop is not None for item in prepared)]
        results, start = [], 0
        rules = (share.job.rule for share in batch for _ in share.uploads)
        for items, rule in zip(by_upload, rules, strict=True):
            end = start + len(items)
            results.append(
                usual[start:end]
                if rule is tagger.rule
                else tagger.results(prepared[start:end], scores[rows[start] : rows[end]], rule)
            )
            start = end
        return results

    @staticmethod
    def _deliver(batch: list[_Share], results: list[list[Result]] | None) -> None:
        end = 0
        for share in batch:
            job, start, end = share.job, end, end + len(share.uploads)
            if job.answer.done():
                continue
            if results is None:
                message = "The model failed to run. The service's log has the cause."
                job.answer.set_exception(Refusal("internal_error", message))
                continue
            job.results.update(enumerate(results[start:end], share.start))
            if len(job.results) == len(job.uploads):
                job.answer.set_result([r for at in sorted(job.results) for r in job.results[at]])


def _prepare(tagger: Tagger, upload: Upload) -> list[Prepared]:
    if upload.error:
        return failed(upload.source, upload.error, upload.boxes)
    if upload.boxes is None:
        return [tagger.prepare(upload.source, upload.content)]
    return list(tagger.prepare_boxes(upload.source, upload.content, upload.boxes))
