"""What runs on the cluster's nodes."""

import multiprocessing
import os
import socket
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from dropnet import __version__
from dropnet.arrays import Floats, InputSize
from dropnet.cluster.inputs import download
from dropnet.errors import DropnetError, ImageError
from dropnet.files import path_text
from dropnet.images import load_crop
from dropnet.results import Reason, Result
from dropnet.runners.batching import map_in_order
from dropnet.tagger import Prepared, Tagger
from dropnet.tagging.jobs import tag_and_embed
from dropnet.tagging.layout import Layout
from dropnet.tagging.parquet import parquet_bytes
from dropnet.tagging.parquet_folder import ParquetFolder, Plan, part_name
from dropnet.tagging.s3 import CONNECTIONS
from dropnet.tagging.storage import WORK_FOLDER, is_url

_DOWNLOADS_PER_CORE = 16
_MOST_DEATHS = 4  # on one part
_CRASH = Reason("decoder_crashed", "It crashes the decoder, or takes all of the node's memory.")

Fetched = str | bytes | Reason  # An image's path, its content, or why there is neither.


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

    def open_tagger(self) -> Tagger:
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
            return Tagger(
                folder,
                **self.decisions,
                device=self.device,
                precision=self.precision,
                threads=self.threads,
            )


def chosen_runner(setup: Setup) -> tuple[str, str]:
    """The device and precision that a node takes."""
    tagger = setup.open_tagger()
    return tagger.device, tagger.precision


class PartTagger:
    """An actor: takes numbers of parts, and writes those that are not there yet."""

    def __init__(self, setup: Setup, output: ParquetFolder, plan: Plan) -> None:
        warnings.filterwarnings("ignore", module=r"PIL\.")
        self._setup, self._output, self._plan = setup, output, plan

    @cached_property
    def _tagger(self) -> Tagger:
        return self._setup.open_tagger()  # Ray would hide an error in `__init__` in its own.

    def __call__(self, batch: Any) -> Any:
        try:
            reports = [self._finish(part) for part in batch["item"].to_pylist()]
        except (DropnetError, OSError) as error:  # Ray Data would bury it in a traceback.
            reports = [{"problem": f"The job stopped on {socket.gethostname()}. {error}"}]
        return pa.Table.from_pylist(reports)

    def _finish(self, part: int) -> dict[str, Any]:
        store, name = self._output.store, part_name(part)
        content = store.read(name)
        if content is None:
            paths = self._output.paths(self._plan, part)
            deaths = self._count_start(part)
            if deaths >= _MOST_DEATHS:
                raise DropnetError(
                    f"{deaths} workers have died on {name}, which begins with "
                    f"{path_text(paths[0])}. Check the nodes' memory, and Ray's logs."
                )
            results, embeddings = zip(*self._rows(paths, screen=deaths > 0), strict=True)
            content = parquet_bytes(list(results), embeddings, self._layout())
            store.write(name, content)
        errors = pq.ParquetFile(pa.BufferReader(content)).read(["error"], use_threads=False)[0]
        return {"name": name, "rows": len(errors), "failed": len(errors) - errors.null_count}

    def _layout(self) -> Layout:
        layout = Layout.of([self._tagger], has_embeddings=self._setup.embeddings)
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

    def _rows(self, paths: list[str], screen: bool) -> Iterator[tuple[Result, Floats | None]]:
        errors: dict[int, Reason] = {}

        def images() -> Iterator[str | bytes]:
            fetched = self._fetched(paths)
            if screen:
                fetched = _screened(fetched, self._tagger.model.spec.input_size)
            for index, image in enumerate(fetched):
                if isinstance(image, Reason):
                    errors[index], image = image, b""  # It keeps the image's place.
                yield image

        rows = chain.from_iterable(self._tagger.map_prepared(self._tag, images()))
        for index, (result, embedding) in enumerate(rows):
            source = path_text(paths[index])
            if index in errors:
                yield Result(source, error=errors[index]), None
            else:
                yield msgspec.structs.replace(result, source=source), embedding

    def _tag(self, prepared: list[Prepared]) -> Sequence[tuple[Result, Floats | None]]:
        if self._setup.embeddings:
            return tag_and_embed(self._tagger, prepared)
        return [(result, None) for result in self._tagger.tag_prepared(prepared)]

    def _fetched(self, paths: list[str]) -> Iterator[Fetched]:
        at_once = min(_DOWNLOADS_PER_CORE * self._setup.threads, CONNECTIONS)
        for is_remote, some in groupby(paths, is_url):
            if is_remote:
                yield from map_in_order(download, some, at_once)
            else:  # A Path object would cost a few percent of a crop's time.
                yield from (os.path.join(self._setup.start, path) for path in some)  # noqa: PTH118


def _screened(images: Iterable[Fetched], size: InputSize) -> Iterator[Fetched]:
    """Has a spare process decode each image first, and puts a reason in place of a fatal one."""
    rest = iter(images)
    while True:
        with _spare_reader(size) as reader:
            for image in rest:
                if not isinstance(image, Reason) and not _survives(reader, image):
                    yield _CRASH
                    break
                yield image
            else:
                return


@contextmanager
def _spare_reader(size: InputSize) -> Iterator[Connection]:
    """On a bare pipe, since a pool's process would outlive a worker that is killed."""
    ours, theirs = multiprocessing.Pipe()
    spawning = multiprocessing.get_context("spawn")
    process = spawning.Process(target=_read_all, args=(theirs, size), daemon=True)
    with ours:
        with theirs:
            process.start()
        if not _survives(ours, b""):  # Else every image would get the blame.
            raise DropnetError("A process that checks the images does not start.")
        yield ours
    process.join()


def _survives(reader: Connection, image: str | bytes) -> bool:
    try:
        reader.send(image)
        reader.recv()
    except (EOFError, ConnectionError):
        return False
    return True


def _read_all(worker: Connection, size: InputSize) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            with suppress(ImageError):
                load_crop(worker.recv(), size)
            worker.send(None)
