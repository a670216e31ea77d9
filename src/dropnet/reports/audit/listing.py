"""`dropnet audit`: from a run folder to a list of likely label errors and a page to review them."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from rich.progress import Progress

from dropnet.arrays import Indices
from dropnet.data import LabelledCrops
from dropnet.data.labelled import vocabulary_of
from dropnet.errors import DropnetError
from dropnet.files import path_text, write_atomically
from dropnet.formats.image_search import AmbiguousName, find_images
from dropnet.formats.tables import as_text
from dropnet.reports.audit.corrected_table import corrected_table, read_sets
from dropnet.reports.audit.estimates import (
    Noise,
    disputed,
    noise_estimates,
    noise_summary,
    too_early,
)
from dropnet.reports.audit.review import past_the_limits, review_page
from dropnet.reports.offline_page import is_generated
from dropnet.runs.run_folder import ScoredLabels, read_finished_run, read_scored_labels

SUSPECTS_FILE = "suspects.csv"
REVIEW_FILE = "review.html"
MOVED_ADVICE = "If the data has moved, give its new place with --data."
_HEADER = ("image", "identity", "split", "attribute", "given", "proposed", "doubt", "score")


@dataclass(frozen=True)
class Audit:
    by_attribute: dict[str, Noise]
    overall: Noise
    summary: str
    too_early: bool
    disputed: int
    missing: list[Path]  # images that are no longer there
    whole_table: bool  # whether the corrected table also holds what training left unused


def audit(folder: Path, out: Path, data: Sequence[Path], limit: int, progress: Progress) -> Audit:
    """Writes the list, and a page with its first `limit` labels. `data` is where the data moved."""
    run = read_finished_run(folder)
    scored = read_scored_labels(folder, run)
    vocabulary = vocabulary_of(run.labelled, run.vocabulary.groups)
    crops = LabelledCrops(
        vocabulary, scored.paths, scored.labels, scored.identities, run.label_sources
    )
    for place in data:
        crops = replace(crops, paths=relocate(crops.paths, place))
    missing = [path for path in crops.paths if not path.is_file()]
    if len(missing) == len(crops):
        raise DropnetError(f"The run's images are gone, such as {missing[0]}. {MOVED_ADVICE}")

    listed = disputed(scored)
    ranked = np.argwhere(listed)[np.argsort(-scored.doubts[listed], kind="stable")]
    listing = _suspects_csv(crops, scored, ranked)
    _check_nothing_is_lost(out, listing)
    out.mkdir(parents=True, exist_ok=True)
    write_atomically(out / SUSPECTS_FILE, listing)
    if reason := past_the_limits(scored, ranked[:limit]):
        raise DropnetError(f"Wrote {out / SUSPECTS_FILE}, but no page. {reason}")
    sets = read_sets(crops, [*map(Path, run.data_paths)], data)
    table = corrected_table(crops, scored.held_out, sets)
    page = review_page(folder.resolve().name, crops, scored, table, ranked[:limit], progress)
    write_atomically(out / REVIEW_FILE, page)
    *each, overall = noise_estimates(scored)
    by_attribute = dict(zip(run.labelled, each, strict=True))
    summary, whole = noise_summary(scored), len(sets) >= max(len(run.data_paths), 1)
    return Audit(by_attribute, overall, summary, too_early(scored), len(ranked), missing, whole)


def relocate(paths: Sequence[Path], place: Path) -> list[Path]:
    """Finds moved images under `place`, which is a folder above them or a table in that folder."""
    if not place.exists():
        raise DropnetError(f"There is no file or folder {place}.")
    folder = (place.parent if place.is_file() else place).resolve()
    lost = [path for path in paths if not path.is_file()] or paths  # If none is, it is a copy.
    try:
        found = find_images([str(path.relative_to(path.anchor)) for path in lost], folder)
    except AmbiguousName as error:
        raise DropnetError(
            f"In {folder}, {error}. Give the images' own folder, or keep the moved folder's old "
            "name and give the folder above it."
        ) from error
    if not any(found):
        raise DropnetError(
            f"{place} holds none of the run's images, such as the one that was {lost[0]}. "
            "Give the folder that has moved."
        )
    moved = dict(zip(lost, found, strict=True))
    return [moved.get(path) or path for path in paths]


def _suspects_csv(crops: LabelledCrops, scored: ScoredLabels, ranked: Indices) -> bytes:
    """Lists the disputed labels. ranked: [S, 2], their rows and columns."""
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(_HEADER)
    for row, column in ranked:
        given = int(crops.labels[row, column])
        split = "val" if scored.held_out[row] else "train"
        attribute = crops.vocabulary.attributes[column]
        names = path_text(crops.paths[row]), crops.identities[row], split, attribute
        figures = (f"{each[row, column]:.5f}" for each in (scored.doubts, scored.scores))
        table.writerow([*map(as_text, names), given, 1 - given, *figures])
    return text.getvalue().encode("utf-8-sig")  # Excel needs the byte order mark.


def _check_nothing_is_lost(out: Path, listing: bytes) -> None:
    """Refuses to replace a list or a page that the user may have written or edited."""
    if out.exists() and not out.is_dir():
        raise DropnetError(f"{out} is a file, and --out takes a folder.")
    earlier_list, earlier_page = out / SUSPECTS_FILE, out / REVIEW_FILE
    advice = "Move it away, or choose another --out."
    if earlier_list.exists() and earlier_list.read_bytes() != listing:
        raise DropnetError(f"{earlier_list} exists, and differs from this audit's. {advice}")
    if earlier_page.exists() and not is_generated(earlier_page):
        raise DropnetError(f"{earlier_page} exists, and dropnet did not write it. {advice}")
