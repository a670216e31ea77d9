"""Runs a job over files and folders, and resumes it where a killed run stopped."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dropnet.files import path_text
from dropnet.images.walk import ImageWalk
from dropnet.pipeline import Pipeline, failed
from dropnet.results import Batch, Reason
from dropnet.tagging.fingerprint import Settings, model_settings, path_settings
from dropnet.tagging.jobs import Job, Tagged, WholeImages
from dropnet.tagging.journal import STATE_BY_ERROR, FileState, file_entries, stamp_of
from dropnet.tagging.layout import ResultLayout
from dropnet.tagging.migration import pipelines_for
from dropnet.tagging.resuming import open_result_file
from dropnet.tagging.workers import CAN_FORK, Workers

_COMMIT_SECONDS = 0.5
COMMIT_ROWS = 32_768  # They wait in memory. Only dozens of cores reach this between two commits.
_CHUNK_ROWS = 512

Encoder = Callable[[list[Batch]], bytes]


@dataclass(frozen=True)
class FileCounts:
    done: int
    failed: int  # those with an error record
    earlier: int = 0  # those that a run before this one finished


class Chunk(NamedTuple):
    """Encoded records, ready to be written."""

    rows: bytes
    files: bytes  # the journal's entries for the files that the rows are from
    records: int
    finished: int  # files
    failed: int
    begun: float  # the progress within a file that is not finished


def tag_into_file(
    pipelines: Sequence[Pipeline],
    images: ImageWalk,
    output: Path,
    *,
    job: Job | None = None,
    restart: bool = False,
    cores: int = 1,
    on_progress: Callable[[float], None] = lambda files: None,
) -> FileCounts:
    """Tags what the output does not hold yet. With several `cores`, worker processes do it."""
    job = job or WholeImages(images)
    layout = ResultLayout.of(
        pipelines,
        has_boxes=job.has_boxes,
        has_crossings="lines" in job.settings,
        further=tuple(name for name in ("rotate", "recording") if name in job.settings),
    )
    settings = _settings(pipelines, images, job)
    with open_result_file(output, layout, settings, restart=restart) as file:
        earlier, failures = file.journal.counts()
        done, pipelines = earlier, pipelines_for(file.layout, pipelines)
        paths = (path for path in job.files if not file.journal.has(path)) if earlier else job.files
        with closing(run_job(pipelines, job, paths, file.encode, cores)) as chunks:
            for group in _commits(chunks):
                file.add(*(chunk.rows for chunk in group), files=[chunk.files for chunk in group])
                done += sum(chunk.finished for chunk in group)
                failures += sum(chunk.failed for chunk in group)
                on_progress(done + group[-1].begun)
        return FileCounts(done, failures, earlier)


def run_job(
    pipelines: Sequence[Pipeline], job: Job, paths: Iterable[str], encode: Encoder, cores: int
) -> Generator[Chunk, None, None]:
    """Yields the records of `paths` in order. Closing it ends its worker processes."""

    def work(own: Sequence[Pipeline], some: Iterable[str]) -> Iterator[Chunk]:
        return _chunks(partial(job.run, own), some, encode)

    def lost(path: str, reason: Reason) -> Iterator[Chunk]:
        tagged = Tagged([path], [pipelines[0].tag(failed(path_text(path), reason))])
        return _chunks(lambda paths: (tagged for _ in paths), [path], encode)

    if cores > 1 and CAN_FORK and job.independent_files:
        yield from Workers(pipelines, work, lost, cores).map(paths)
    else:
        yield from work(pipelines, paths)


def _chunks(
    run: Callable[[Iterable[str]], Iterator[Tagged]], paths: Iterable[str], encode: Encoder
) -> Iterator[Chunk]:
    stamps: dict[str, str | None] = {}
    states: dict[str, FileState] = {}  # of the sources that have had an error

    def stamped() -> Iterator[str]:
        """A stamp is taken before the read, so a file that is replaced meanwhile differs later."""
        for path in paths:
            stamps[path] = stamp_of(path)
            yield path

    parts = run(stamped())
    while True:
        batches: list[Batch] = []
        files, records, failures, finished, begun = [], 0, 0, 0, 0.0
        due, most = time.monotonic() + _COMMIT_SECONDS, min(_CHUNK_ROWS, COMMIT_ROWS)
        for part in parts:
            batches += part.batches
            records, begun = records + sum(map(len, part.batches)), part.progress % 1
            states |= _error_states(part.batches)
            for path in part.paths:
                if part.progress < 1:
                    files.append((path, stamps.get(path), FileState.UNFINISHED))
                    continue
                state = states.pop(path_text(path), FileState.DONE) if states else FileState.DONE
                files.append((path, stamps.pop(path, None), state))
                finished, failures = finished + 1, failures + bool(state)
            if records >= most or time.monotonic() > due:
                break
        if not files:
            return
        yield Chunk(encode(batches), file_entries(files), records, finished, failures, begun)


def _error_states(batches: Iterable[Batch]) -> dict[str, FileState]:
    return {
        source: STATE_BY_ERROR.get(error.code, FileState.FLAWED)
        for batch in batches
        for source, error in zip(batch.sources, batch.errors, strict=True)
        if error
    }


def _commits(chunks: Iterator[Chunk]) -> Iterator[list[Chunk]]:
    """Groups chunks, since each commit waits for the disk."""
    group: list[Chunk] = []
    records, due = 0, time.monotonic() + _COMMIT_SECONDS
    for chunk in chunks:
        group.append(chunk)
        records += chunk.records
        if records >= COMMIT_ROWS or time.monotonic() > due:
            yield group
            group.clear()  # The caller's loop would hold the rows until the next group is full.
            records, due = 0, time.monotonic() + _COMMIT_SECONDS
    if group:
        yield group


def _settings(pipelines: Sequence[Pipeline], images: ImageWalk, job: Job) -> Settings:
    first, *others = (
        model_settings(each.model.spec, each.rule, each.runner.device, each.runner.precision)
        for each in pipelines
    )
    several = {"other models": others} if others else {}
    embeddings = {"embeddings": True} if pipelines[0].feature_runner else {}
    return {**first, **several, **path_settings(images.paths), **job.settings, **embeddings}
