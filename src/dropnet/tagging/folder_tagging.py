"""Runs a job over files and folders, and resumes it where a killed run stopped."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dropnet.arrays import Floats
from dropnet.files import path_text
from dropnet.images.walk import ImageWalk
from dropnet.results import Reason, Result
from dropnet.tagger import Tagger
from dropnet.tagging.fingerprint import Settings, model_settings, path_settings
from dropnet.tagging.jobs import Job, Portion, WholeImages
from dropnet.tagging.journal import FileState, file_entries, stamp_of
from dropnet.tagging.layout import Layout
from dropnet.tagging.result_file import RowEmbeddings, open_result_file
from dropnet.tagging.workers import CAN_FORK, Workers

_COMMIT_SECONDS = 0.5
COMMIT_ROWS = 32_768  # They wait in memory. Only dozens of cores reach this between two commits.
_BATCH_ROWS = 512
_STATE_BY_ERROR = {
    **dict.fromkeys(("unreadable_image", "file_not_found", "image_too_large"), FileState.UNREAD),
    **dict.fromkeys(("unreadable_video", "missing_extra"), FileState.UNREAD),
    "out_of_memory": FileState.RETRY,
}

Encoder = Callable[[list[Result], RowEmbeddings], bytes]


@dataclass(frozen=True)
class Tally:
    """Counts files. Where each is a crop, they are the rows."""

    rows: int
    failed: int  # those with an error record
    earlier: int = 0  # those that a run before this one finished


class Batch(NamedTuple):
    """Encoded records, ready to be written."""

    rows: bytes
    files: bytes  # the journal's entries for the files that the rows are from
    records: int
    finished: int  # files
    failed: int
    begun: float  # the progress within a file that is not finished


def tag_into_file(
    tagger: Tagger | Sequence[Tagger],
    images: ImageWalk,
    output: Path,
    *,
    job: Job | None = None,
    restart: bool = False,
    cores: int = 1,
    on_progress: Callable[[float], None] = lambda files: None,
) -> Tally:
    """Tags what the output does not hold yet. With several `cores`, worker processes do it."""
    taggers = [tagger] if isinstance(tagger, Tagger) else list(tagger)
    job = job or WholeImages(taggers[0], images)
    has_embeddings = getattr(job, "has_embeddings", False)
    layout = Layout.of(taggers, has_boxes=job.has_boxes, has_embeddings=has_embeddings)
    with open_result_file(output, layout, _settings(taggers, images, job), restart=restart) as file:
        earlier, failed = file.journal.counts()
        done = earlier
        paths = (path for path in job.files if not file.journal.has(path)) if earlier else job.files
        with closing(run_job(taggers, job, paths, file.encode, cores)) as batches:
            for group in _commits(batches):
                file.add(*(batch.rows for batch in group), files=[batch.files for batch in group])
                done += sum(batch.finished for batch in group)
                failed += sum(batch.failed for batch in group)
                on_progress(done + group[-1].begun)
        return Tally(done, failed, earlier)


def run_job(
    taggers: list[Tagger], job: Job, paths: Iterable[str], encode: Encoder, cores: int
) -> Generator[Batch, None, None]:
    """Yields the records of `paths` in order. Closing it ends its worker processes."""

    def work(some: Iterable[str]) -> Iterator[Batch]:
        return _batches(job.portions, some, encode)

    def lost(path: str, reason: Reason) -> Iterator[Batch]:
        portion = Portion(path, [Result(path_text(path), error=reason)], 1, [None])
        return _batches(lambda paths: (portion for _ in paths), [path], encode)

    if cores > 1 and CAN_FORK and getattr(job, "independent_files", False):
        yield from Workers(taggers, work, lost, cores).map(paths)
    else:
        yield from work(paths)


def _batches(
    portions_of: Callable[[Iterable[str]], Iterator[Portion]], paths: Iterable[str], encode: Encoder
) -> Iterator[Batch]:
    stamps: dict[str, str | None] = {}

    def stamped() -> Iterator[str]:
        """A stamp is taken before the read, so a file that is replaced meanwhile differs later."""
        for path in paths:
            stamps[path] = stamp_of(path)
            yield path

    portions, state = portions_of(stamped()), FileState.DONE
    while True:
        results: list[Result] = []
        embeddings: list[Floats | None] = []
        files, failed, finished, begun = [], 0, 0, 0.0
        due, most = time.monotonic() + _COMMIT_SECONDS, min(_BATCH_ROWS, COMMIT_ROWS)
        for path, some, progress, their_embeddings in portions:
            results += some
            embeddings += their_embeddings
            for result in some:
                if result.error:
                    state = _STATE_BY_ERROR.get(result.error.code, FileState.FLAWED)
            if progress < 1:
                files.append((path, stamps.get(path), FileState.UNFINISHED))
                begun = progress
            else:
                files.append((path, stamps.pop(path, None), state))
                finished, failed = finished + 1, failed + bool(state)
                begun, state = 0, FileState.DONE
            if len(results) >= most or time.monotonic() > due:
                break
        if not files:
            return
        rows = encode(results, embeddings)
        yield Batch(rows, file_entries(files), len(results), finished, failed, begun)


def _commits(batches: Iterator[Batch]) -> Iterator[list[Batch]]:
    """Groups batches, since each commit waits for the disk."""
    group: list[Batch] = []
    records, due = 0, time.monotonic() + _COMMIT_SECONDS
    for batch in batches:
        group.append(batch)
        records += batch.records
        if records >= COMMIT_ROWS or time.monotonic() > due:
            yield group
            group.clear()  # The caller's loop would hold the rows until the next group is full.
            records, due = 0, time.monotonic() + _COMMIT_SECONDS
    if group:
        yield group


def _settings(taggers: list[Tagger], images: ImageWalk, job: Job) -> Settings:
    first, *others = (model_settings(t.model.spec, t.rule, t.device, t.precision) for t in taggers)
    several = {"other models": others} if others else {}
    return {**first, **several, **path_settings(images.paths), **job.settings}
