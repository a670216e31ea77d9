"""`dropnet bench`: how fast a pipeline runs on this machine, and where its time goes."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np

from dropnet.images.walk import ImageWalk
from dropnet.pipeline import Pipeline, Prepared
from dropnet.runners.batching import BATCH_SIZE, map_in_order
from dropnet.tagging.folder_tagging import tag_into_file
from dropnet.tagging.jobs import WholeImages
from dropnet.tagging.journal import FileState, file_entries, stamp_of
from dropnet.tagging.layout import ResultLayout
from dropnet.tagging.resuming import open_result_file

Item = TypeVar("Item")

_BATCHES_IN_COMMIT = 64


@dataclass(frozen=True)
class Speed:
    """Rates are in crops a second."""

    device: str
    precision: str
    threads: int
    median_latency_ms: float  # of one file, from its path to its record
    p95_latency_ms: float
    network_on_one_thread: float
    network_on_all_threads: float
    files_to_file: float


class Bench:
    """Each figure takes about `seconds`. `sample` holds readable files, by path."""

    def __init__(
        self, pipeline: Pipeline, sample: dict[str, Prepared], seconds: float, cores: int = 1
    ) -> None:
        self._cores = cores
        self._pipeline, self._paths, self._seconds = pipeline, list(sample), seconds
        self._batch = list(islice(cycle(sample.values()), BATCH_SIZE))

    def speed(self) -> Speed:
        pipeline, paths = self._pipeline, cycle(self._paths)

        def tag_one() -> None:
            pipeline.tag([pipeline.prepare("", next(paths))]).results()

        median, p95 = (1000 * np.percentile(self._durations(tag_one), [50, 95])).tolist()
        rates = self.network_rate(1), self.network_rate(self._cores), self._job_rate()
        return Speed(
            pipeline.runner.device, pipeline.runner.precision, self._cores, median, p95, *rates
        )

    def network_rate(self, threads: int) -> float:
        """On crops that are already decoded."""
        crops = np.stack([item.crop for item in self._batch if item.crop is not None])
        self._pipeline.runner(crops)  # The first call plans its memory.
        started = time.perf_counter()
        scored = map_in_order(self._pipeline.runner, self._for_a_while([crops]), threads)
        return sum(map(len, scored)) / (time.perf_counter() - started)

    def stages(self) -> dict[str, float]:
        """Microseconds for each crop, on one thread."""
        pipeline, batch, paths = self._pipeline, self._batch, cycle(self._paths)
        records = partial(pipeline.decide, batch, *pipeline.score(batch))
        batches, count = [records()] * _BATCHES_IN_COMMIT, BATCH_SIZE * _BATCHES_IN_COMMIT
        layout = ResultLayout.of([pipeline])

        def each(step: Callable[[], object], crops: int) -> float:
            return 1e6 * float(np.mean(self._durations(step))) / crops

        with (
            TemporaryDirectory() as folder,
            open_result_file(Path(folder, "bench.jsonl"), layout, {"job": 0}) as file,
        ):

            def write() -> None:
                files = [(p, stamp_of(p), FileState.DONE) for p in islice(paths, count)]
                file.add(file.encode(batches), files=[file_entries(files)])

            return {
                "read, decode and resize": each(lambda: pipeline.prepare("", next(paths)), 1),
                "network": each(lambda: pipeline.score(batch), BATCH_SIZE),
                "records": each(records, BATCH_SIZE),
                "write": each(write, count),
            }

    def _job_rate(self) -> float:
        job = WholeImages(self._for_a_while(self._paths))
        with TemporaryDirectory() as folder:
            output, started = Path(folder, "bench.jsonl"), time.perf_counter()
            tag_into_file([self._pipeline], ImageWalk([]), output, job=job, cores=self._cores)
            seconds = time.perf_counter() - started
            with output.open("rb") as rows:
                return sum(1 for _ in rows) / seconds

    def _durations(self, step: Callable[[], object]) -> list[float]:
        step()
        durations = []
        for _ in self._for_a_while([None]):
            started = time.perf_counter()
            step()
            durations.append(time.perf_counter() - started)
        return durations

    def _for_a_while(self, items: Sequence[Item]) -> Iterator[Item]:
        """The items over and over, and at least the first."""
        end = time.perf_counter() + self._seconds
        yield items[0]
        yield from takewhile(lambda _: time.perf_counter() < end, cycle(items))
