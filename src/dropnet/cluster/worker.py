"""What runs on the cluster's nodes."""

import os
import socket
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from dropnet import __version__
from dropnet.batching import map_in_order
from dropnet.cluster.inputs import download
from dropnet.errors import DropnetError
from dropnet.files import path_text
from dropnet.outputs.parquet import parquet_bytes
from dropnet.outputs.parquet_folder import ParquetFolder, Plan, part_name
from dropnet.results import Reason, Result
from dropnet.stores import is_url
from dropnet.stores.s3 import CONNECTIONS
from dropnet.tagger import Tagger

_DOWNLOADS_PER_CORE = 16


@dataclass(frozen=True)
class Setup:
    """What a worker needs to tag as the driver would. It holds no credentials."""

    version: str
    model_name: str
    model_files: Any  # Ray's reference to their contents by name
    thresholds: str
    overrides: dict[str, float]
    device: str
    precision: str
    threads: int
    start: str  # the driver's current folder
    landmarks: list[str]

    def open_tagger(self) -> Tagger:
        node = f"The node {socket.gethostname()}"
        if self.version != __version__:
            raise DropnetError(f"{node} has dropnet {__version__}. Install {self.version} there.")
        if unseen := [path for path in self.landmarks if not os.path.lexists(path)]:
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
                thresholds=self.thresholds,
                overrides=self.overrides,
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
            results = list(self._results(self._output.paths(self._plan, part)))
            content = parquet_bytes(results, self._tagger.attributes)
            store.write(name, content)
        errors = pq.ParquetFile(pa.BufferReader(content)).read(["error"], use_threads=False)[0]
        return {"name": name, "rows": len(errors), "failed": len(errors) - errors.null_count}

    def _results(self, paths: list[str]) -> Iterator[Result]:
        for is_remote, group in groupby(paths, is_url):
            some = list(group)
            results = self._from_s3(some) if is_remote else self._from_disk(some)
            for path, result in zip(some, results, strict=True):
                yield msgspec.structs.replace(result, source=path_text(path))

    def _from_disk(self, paths: list[str]) -> Iterator[Result]:
        # A Path object would cost a few percent of a crop's time.
        return self._tagger.stream(os.path.join(self._setup.start, p) for p in paths)  # noqa: PTH118

    def _from_s3(self, urls: list[str]) -> Iterator[Result]:
        errors: dict[int, Reason] = {}

        def contents() -> Iterator[bytes]:
            at_once = min(_DOWNLOADS_PER_CORE * self._setup.threads, CONNECTIONS)
            for index, content in enumerate(map_in_order(download, urls, at_once)):
                if isinstance(content, Reason):
                    errors[index], content = content, b""  # It keeps the image's place.
                yield content

        for index, result in enumerate(self._tagger.stream(contents())):
            yield Result(result.source, error=errors[index]) if index in errors else result
