"""What runs on the cluster's nodes."""

import os
import socket
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from dropnet import __version__
from dropnet.cluster.inputs import download
from dropnet.errors import DropnetError
from dropnet.files import path_text
from dropnet.pipeline import Pending, Pipeline, Prepared, failed
from dropnet.results import Batch, Reason
from dropnet.runners.batching import map_in_order
from dropnet.tagger import Tagger
from dropnet.tagging.journal import STATE_BY_ERROR
from dropnet.tagging.layout import ResultLayout
from dropnet.tagging.parquet import parquet_bytes, with_rows_replaced
from dropnet.tagging.parquet_folder import ParquetFolder, Plan, part_name
from dropnet.tagging.s3 import CONNECTIONS
from dropnet.tagging.storage import WORK_FOLDER, is_url
from dropnet.tagging.workers import CAN_FORK, Workers

_DOWNLOADS_PER_CORE = 16
_MOST_DEATHS = 4  # on one part


@dataclass(frozen=True)
class Setup:
    """What a worker needs to tag as the driver would. It holds no credentials."""

    version: str
    model_name: str
    model_path: str  # on the driver
    model_files: Any  # Ray's reference to their contents by name
    decisions: dict[str, Any]
    device: str
    precision: str
    threads: int
    start: str  # the driver's current folder
    sentinel_paths: list[str]
    embeddings: bool = False
    run: str = field(default_factory=lambda: uuid4().hex)

    def open_pipeline(self) -> Pipeline:
        node = f"The node {socket.gethostname()}"
        if self.version != __version__:
            raise DropnetError(f"{node} has dropnet {__version__}. Install {self.version} there.")
        if unseen := [path for path in self.sentinel_paths if not os.path.lexists(path)]:
            raise DropnetError(
                f"{node} has no {unseen[0]}. "
                "Images must be on S3, or on a disk that every node has at the same path."
            )
        with TemporaryDirectory() as scratch:
            folder = Path(scratch, self.model_name)
            folder.mkdir()
            for name, content in ray.get(self.model_files).items():
                (folder / name).write_bytes(content)
            pipeline = Tagger(
                folder,
                **self.decisions,
                device=self.device,
                precision=self.precision,
                threads=self.threads,
            ).pipeline
            return pipeline.with_embeddings() if self.embeddings else pipeline


def chosen_runner(setup: Setup) -> tuple[str, str]:
    """The device and precision that a node takes."""
    runner = setup.open_pipeline().runner
    return runner.device, runner.precision


class PartTagger:
    """An actor: takes numbers of parts, and tags their images that have no good row yet."""

    def __init__(self, setup: Setup, output: ParquetFolder, plan: Plan) -> None:
        warnings.filterwarnings("ignore", module=r"PIL\.")
        self._setup, self._output, self._plan = setup, output, plan

    @cached_property
    def _pipeline(self) -> Pipeline:
        return self._setup.open_pipeline()  # Ray would hide an error in `__init__` in its own.

    def __call__(self, batch: Any) -> Any:
        try:
            reports = [self._finish(part) for part in batch["item"].to_pylist()]
        except (DropnetError, OSError) as error:  # Ray Data would bury it in a traceback.
            reports = [{"problem": f"The job stopped on {socket.gethostname()}. {error}"}]
        return pa.Table.from_pylist(reports)

    def _finish(self, part: int) -> dict[str, Any]:
        store, name = self._output.store, part_name(part)
        earlier = store.read(name)
        codes = _error_codes(earlier) if earlier else []
        again = [row for row, code in enumerate(codes) if code in STATE_BY_ERROR]
        if earlier is None or again:
            paths = self._output.paths(self._plan, part)
            deaths = self._count_start(part)
            if deaths >= _MOST_DEATHS:
                raise DropnetError(
                    f"{deaths} workers have died on {name}, which begins with "
                    f"{path_text(paths[0])}. Check the nodes' memory, and Ray's logs."
                )
            batches = self._tag([paths[row] for row in again] or paths, isolate=deaths > 0)
            content = parquet_bytes(batches, self._layout())
            if earlier:
                content = with_rows_replaced(earlier, again, content)
            if codes != (now := _error_codes(content)):
                store.write(name, content)
            codes = now
        return {"name": name, "rows": len(codes), "failed": len(codes) - codes.count(None)}

    def _layout(self) -> ResultLayout:
        layout = ResultLayout.of([self._pipeline])
        model = msgspec.structs.replace(layout.models[0], path=self._setup.model_path)
        return replace(layout, models=(model,))

    def _count_start(self, part: int) -> int:
        """How many workers of this run began the part before.

        Ray Data retries without end. Its own limit would also count a part that only waited for
        the worker that died, and each call to a node that cannot be reached.
        """
        name = f"{WORK_FOLDER}/{self._setup.run}/{part}"
        earlier = int(self._output.store.read(name) or 0)
        self._output.store.write(name, b"%d" % (earlier + 1))
        return earlier

    def _tag(self, paths: list[str], isolate: bool) -> Iterator[Batch]:
        """`isolate` leaves the decoding to a child process, so that a fatal image fails alone."""
        pipeline = self._pipeline

        def work(own: Sequence[Pipeline], images: Iterable[Pending]) -> Iterator[Batch]:
            return own[0].tag_all(images)

        def lost(image: Pending, reason: Reason) -> list[Batch]:
            return [
                pipeline.tag([image] if isinstance(image, Prepared) else failed(image[0], reason))
            ]

        if isolate and CAN_FORK:
            return Workers([pipeline], work, lost, self._setup.threads).map(self._fetched(paths))
        return work([pipeline], self._fetched(paths))

    def _fetched(self, paths: list[str]) -> Iterator[Pending]:
        at_once = min(_DOWNLOADS_PER_CORE * self._setup.threads, CONNECTIONS)
        for is_remote, some in groupby(paths, is_url):
            if is_remote:
                yield from map_in_order(_downloaded, some, at_once)
            else:  # A Path object would cost a few percent of a crop's time.
                start = self._setup.start
                yield from ((path_text(p), os.path.join(start, p)) for p in some)  # noqa: PTH118


def _error_codes(part: bytes) -> list[str | None]:
    errors = pq.ParquetFile(pa.BufferReader(part)).read(["error"], use_threads=False)[0]
    return [error and error["code"] for error in errors.to_pylist()]


def _downloaded(url: str) -> Pending:
    source, content = path_text(url), download(url)
    return Prepared(source, error=content) if isinstance(content, Reason) else (source, content)
