"""Cuts a stream of images into batches, and works on several at once, in order."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Done = TypeVar("Done")

BATCH_SIZE = 32
# Large photos go in small batches, so that all threads get some and results keep coming.
BATCH_BYTES = 2**20
_MOST_THREADS = 8  # Each may hold one decoded photo.
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # versions 2, 1


def usual_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, _cpu_quota(), _MOST_THREADS))


def _cpu_quota() -> float:
    """In cores. A container sees all of its host's cores, and is throttled past its quota."""
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # No such cgroup, or the quota is "max".
            quota, period = " ".join((_CGROUP / name).read_text() for name in files).split()
            if int(quota) > 0:
                return int(quota) / int(period)
    return math.inf


def batches(
    items: Iterable[Item], size_of: Callable[[Item], int] = lambda item: 0
) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == BATCH_SIZE or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def map_in_order(
    work: Callable[[Item], Done], items: Iterable[Item], threads: int, ahead: int = 2
) -> Iterator[Done]:
    """Unlike `Executor.map`, reads at most `ahead` items for each thread, so memory stays flat."""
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
