"""`dropnet label`: from folders of crops and prompts to a label table and a review page."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from rich.progress import Progress
from scipy.special import expit

from dropnet.arrays import Labels
from dropnet.data import LabelledCrops
from dropnet.data.table.write import table_rows
from dropnet.errors import DropnetError, no_images
from dropnet.files import exclusive, path_text, sha256, write_atomically
from dropnet.images.walk import ImageWalk
from dropnet.labelling.classifier import decide, texts_of, zero_shot
from dropnet.labelling.corrections import Memory
from dropnet.labelling.embeddings import Encoder
from dropnet.labelling.prompts import Prompts
from dropnet.labelling.review import Sheet, check_size, review_page
from dropnet.model.spec import DataSource
from dropnet.reports.offline_page import is_generated
from dropnet.reports.review import csv_line

MOST_CROPS = 200_000  # Their embeddings stay in memory, at 9 kB each.


@dataclass(frozen=True)
class Settings:
    corrections: Sequence[Path] = ()
    questions: int = 50  # for each attribute
    terms: str = ""  # of the crops
    encoder: Path | None = None
    device: str = "auto"


@dataclass(frozen=True)
class Outputs:
    """The table, and the files in the folder beside it."""

    table: Path

    @property
    def folder(self) -> Path:
        return self.table.with_name(f"{self.table.stem}-review")

    @property
    def page(self) -> Path:
        return self.folder / "review.html"

    @property
    def memory(self) -> Path:
        return self.folder / "corrections.json"

    @property
    def cache(self) -> Path:
        return self.folder / "embeddings.sqlite"


@dataclass(frozen=True)
class Labelling:
    crops: LabelledCrops
    parts: list[str]  # where in a crop each attribute was looked for
    corrections: Labels
    failed: dict[Path, str]
    notes: list[str]


def label(
    places: Sequence[Path], prompts: Prompts, out: Outputs, settings: Settings, progress: Progress
) -> Labelling:
    """Labels the images under `places`, and writes the table and its review page."""
    if out.table.suffix.lower() != ".csv":
        raise DropnetError(f"The label table is a CSV file, and {out.table} does not end in .csv.")
    check_size(len(prompts.by_attribute), settings.questions)
    paths, misnamed = _find_images(places)
    encoder = Encoder(out.cache, progress, settings.encoder, settings.device)
    _check_nothing_is_lost(out)
    out.folder.mkdir(parents=True, exist_ok=True)
    with exclusive(out.folder / ".lock", out.table):
        vocabulary, memory = prompts.vocabulary, Memory.read(out.memory)
        notes = [note for table in settings.corrections for note in memory.add(table, vocabulary)]
        encoder.embed_texts(texts_of(prompts))
        embedded = encoder.embed_crops(paths)
        corrections = memory.labels(embedded.hashes, prompts)
        if unused := len(memory.corrections.keys() - embedded.hashes):
            notes.append(
                f"Corrected images that are not among these crops, and unused: {unused:,}."
            )

        classifiers = zero_shot(prompts, embedded, encoder.embed_texts)
        logits, questions = np.empty_like(corrections), []
        for column, classifier in enumerate(progress.track(classifiers, description="Fitting")):
            known = corrections[:, column]
            logits[:, column] = classifier.refit(known)
            questions.append(
                classifier.most_informative(logits[:, column], known, settings.questions)
            )
        scores = expit(logits)
        source = DataSource(
            path_text(out.table.name), "The model's trainer", settings.terms, encoder.name
        )
        labels = decide(scores, corrections, vocabulary, prompts.exhaustive)
        crops = LabelledCrops(vocabulary, embedded.paths, labels, [""] * len(labels), (source,))
        _write_table(crops, out, memory)
        answers = {key: memory.answers(key, prompts) for key in memory.corrections}
        sheet = Sheet(crops, embedded.hashes, scores, corrections, answers)
        page = review_page(out.table, memory.id, sheet, questions, progress)
        write_atomically(out.page, page)
    parts: list[str] = [classifier.part for classifier in classifiers]
    return Labelling(crops, parts, corrections, misnamed | embedded.failed, notes)


def _find_images(places: Sequence[Path]) -> tuple[list[Path], dict[Path, str]]:
    """Returns the images' absolute paths, and those that a table cannot hold."""
    walk = ImageWalk(places)
    found = [Path(name).absolute() for name in islice(walk, MOST_CROPS + 1)]
    if len(found) > MOST_CROPS:
        raise DropnetError(
            f"One job labels at most {MOST_CROPS:,} images, and there are more. Label them in "
            "parts, and give each table to dropnet train with its own --data."
        )
    reason = "Its name is not UTF-8, so a label table cannot hold it. Rename it."
    misnamed = {path: reason for path in found if path_text(path) != str(path)}
    if not (paths := [path for path in found if path not in misnamed]):
        raise no_images(places, walk.skipped + len(misnamed))
    return paths, misnamed


def _check_nothing_is_lost(out: Outputs) -> None:
    """Refuses to replace a table or a page that the user may have written or edited."""
    advice = "Move it away, or choose another -o."
    written = Memory.read(out.memory).table_hashes
    if out.table.exists() and sha256(out.table.read_bytes()) not in written:
        raise DropnetError(f"{out.table} exists, and is not as dropnet label wrote it. {advice}")
    if out.page.exists() and not is_generated(out.page):
        raise DropnetError(f"{out.page} exists, and dropnet did not write it. {advice}")


def _write_table(crops: LabelledCrops, out: Outputs, memory: Memory) -> None:
    table = "".join(f"{csv_line(cells)}\r\n" for cells in table_rows(crops)).encode("utf-8-sig")
    _check_nothing_is_lost(out)  # Again, since embedding may have taken hours.
    # Both versions count as ours, in case the job is killed between the two writes.
    earlier = [sha256(out.table.read_bytes())] if out.table.exists() else []
    memory.table_hashes = [*earlier, sha256(table)]
    memory.write(out.memory)
    write_atomically(out.table, table)
