"""Tags files and folders into a result file, and goes on where a killed job stopped."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import Any

from dropnet.files import path_text, sha256
from dropnet.outputs import open_result_file
from dropnet.results import Result
from dropnet.tagger import Tagger
from dropnet.walk import ImageWalk

_COMMIT_SECONDS = 0.5
_COMMIT_ROWS = 2048


@dataclass(frozen=True)
class Tally:
    rows: int
    failed: int
    earlier: int = 0  # of the rows, those that a run before this one wrote


def tag_into_file(
    tagger: Tagger,
    images: ImageWalk,
    output: Path,
    *,
    restart: bool = False,
    on_progress: Callable[[int], None] = lambda rows: None,
) -> Tally:
    settings = _settings(tagger, images)
    with open_result_file(output, tagger.attributes, settings, restart=restart) as file:
        ledger = file.ledger
        earlier = rows = ledger.counts()[0]
        to_tag, paths = tee(path for path in images if not (earlier and ledger.has(path)))
        for results in chunks(tagger.stream(to_tag)):
            done = [(next(paths), result.error is not None) for result in results]
            ledger.add(file.encode(results), done)
            file.flush()
            rows += len(results)
            on_progress(rows)
        return Tally(*ledger.counts(), earlier)


def chunks(results: Iterator[Result]) -> Iterator[list[Result]]:
    """Groups results into the portions that are written together."""
    chunk: list[Result] = []
    due = time.monotonic() + _COMMIT_SECONDS
    for result in results:
        chunk.append(result)
        if len(chunk) == _COMMIT_ROWS or time.monotonic() > due:
            yield chunk
            chunk, due = [], time.monotonic() + _COMMIT_SECONDS
    if chunk:
        yield chunk


def _settings(tagger: Tagger, images: ImageWalk) -> dict[str, Any]:
    """All that decides what a row holds."""
    spec = tagger.model.spec
    # Both forms: the same words name other files in another folder, and rows show the words.
    paths = sorted({(path_text(path), path_text(path.resolve())) for path in images.paths})
    return {
        "model": [[file.sha256 for file in spec.files.values()], list(spec.attributes)],
        "device": tagger.device,
        "precision": tagger.precision,
        "thresholds": [tagger.rule.thresholds, list(tagger.rule.exclusive)],
        "paths": sha256(repr(paths).encode()),
    }
