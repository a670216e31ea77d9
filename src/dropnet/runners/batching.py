"""Cuts a stream of images into batches, and works on several at once, in order."""

import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from itertools import chain, islice
from pathlib import Path
from typing import Generic, TypeVar

Item = TypeVar("Item")
Done = TypeVar("Done")

BATCH_SIZE = 32
# Large photos go in small batches, so that all threads get some and results keep coming.
BATCH_BYTES = 2**20
_ITEMS_AHEAD = 384  # Keeps a thread busy while the reader of the results waits for the disk.
_PATIENCE = 0.02  # Seconds that live input is given to fill a batch.
_MOST_THREADS = 8  # Each may hold one decoded photo.
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # versions 2, 1


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, _cpu_quota()))


def default_threads() -> int:
    """The default number of threads. More would only wait for the GIL."""
    return min(usable_cores(), _MOST_THREADS)


def _cpu_quota() -> float:
    """In cores. A container sees all of its host's cores, and is throttled past its quota."""
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # No such cgroup, or the quota is "max".
            quota, period = " ".join((_CGROUP / name).read_text() for name in files).split()
            if int(quota) > 0:
                return int(quota) / int(period)
    return math.inf


def batches(
    items: Iterable[Item], size_of: Callable[[Item], int] = lambda item: 0, length: int = BATCH_SIZE
) -> Iterator[list[Item]]:
    """Lists of `length` items, or fewer where their sizes add up to a megabyte for each 32."""
    room = BATCH_BYTES * max(length // BATCH_SIZE, 1)
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == length or size >= room:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def map_in_order(
    work: Callable[[Item], Done], items: Iterable[Item], threads: int, ahead: int = 2
) -> Iterator[Done]:
    """Unlike `Executor.map`, reads at most `ahead` items for each thread, so memory stays flat."""
    if threads == 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="dropnet")
    running: deque[Future[Done]] = deque()
    try:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > ahead * threads or running[0].done():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_batches(
    work: Callable[[list[Item]], Done],
    items: Iterable[Item],
    cut_up: Callable[[Iterable[Item]], Iterator[list[Item]]],
    threads: int,
    *,
    live: bool = False,
) -> Iterator[Done]:
    """Yields `work` of each batch in order. If `live` input pauses, all that came is finished."""
    for burst in _LiveInput(items).bursts() if live else [items]:
        batched = cut_up(burst)
        first = list(islice(batched, min(threads, 2)))
        if len(first) < 2:  # A thread would cost a single crop as much as the network does.
            yield from map(work, chain(first, batched))
        else:
            ahead = max(_ITEMS_AHEAD // max(len(first[0]), BATCH_SIZE), 2)
            yield from map_in_order(work, chain(first, batched), threads, ahead)


class _LiveInput(Generic[Item]):
    """Reads an iterator in a thread of its own, so that its pauses can be noticed."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items = items
        self._arrived: queue.SimpleQueue[tuple[Item] | None] = queue.SimpleQueue()  # None ends it.
        self._room = threading.Semaphore(2)  # in batches
        self._taken = 0
        self._ended = False
        self._error: BaseException | None = None

    def bursts(self) -> Iterator[Iterator[Item]]:
        """The runs of items between pauses. Each must be read to its end before the next."""
        context = copy_context()
        threading.Thread(target=context.run, args=[self._read], name="dropnet", daemon=True).start()
        try:
            while not self._ended:
                yield self._burst()
        finally:
            self._ended = True
            self._room.release()
        if self._error:
            raise self._error

    def _burst(self) -> Iterator[Item]:
        arrived = self._arrived.get()
        due = time.monotonic() + _PATIENCE
        while arrived:
            yield arrived[0]
            self._taken += 1
            if self._taken % BATCH_SIZE == 0:
                self._room.release()
                due = time.monotonic() + _PATIENCE
            try:
                arrived = self._arrived.get(timeout=max(due - time.monotonic(), 0))
            except queue.Empty:
                return
        self._ended = True

    def _read(self) -> None:
        try:
            for count, item in enumerate(self._items, 1):
                self._arrived.put((item,))
                if count % BATCH_SIZE == 0:
                    self._room.acquire()
                if self._ended:
                    break
        except BaseException as error:  # The consumer raises it, after the results before it.
            self._error = error
        self._arrived.put(None)
