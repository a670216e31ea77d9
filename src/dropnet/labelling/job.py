"""`dropnet label`: from pictures and prompts to a label table and a review page."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from rich.progress import Progress
from scipy.special import expit

from dropnet.arrays import Labels
from dropnet.data import LabelledCrops
from dropnet.data.table.write import table_bytes
from dropnet.errors import DropnetError, no_images
from dropnet.files import exclusive, path_text, sha256, write_atomically
from dropnet.images import is_video
from dropnet.images.walk import ImageWalk
from dropnet.labelling.classifier import decide, scene_share, texts_of, zero_shot
from dropnet.labelling.corrections import Memory
from dropnet.labelling.cutting import Cut, cut_out
from dropnet.labelling.embeddings import Encoder
from dropnet.labelling.prompts import Prompts
from dropnet.labelling.review import Sheet, check_size, review_page
from dropnet.model.spec import DataSource
from dropnet.reports.offline_page import is_generated
from dropnet.results import Result

MOST_CROPS = 200_000  # Their embeddings stay in memory, at 9 kB each.
_SAMPLE = 32  # of the images, which tells whether they are crops


@dataclass(frozen=True)
class Settings:
    corrections: Sequence[Path] = ()
    questions: int = 50  # for each attribute
    terms: str = ""  # of the crops
    encoder: Path | None = None
    device: str = "auto"
    find: Callable[[ImageWalk], Iterable[Result]] | None = None  # the boxes in whole pictures
    are_crops: bool = False  # The user says so, whatever they look like.


@dataclass(frozen=True)
class Outputs:
    """The table, and the files in the folder beside it."""

    table: Path

    @property
    def folder(self) -> Path:
        return self.table.with_name(f"{self.table.stem}-review")

    @property
    def crops(self) -> Path:
        return self.table.with_name(f"{self.table.stem}-crops")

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
    cut = None if settings.find else _given_crops(places)
    encoder = Encoder(out.cache, progress, settings.encoder, settings.device)
    _check_nothing_is_lost(out)
    out.folder.mkdir(parents=True, exist_ok=True)
    with exclusive(out.folder / ".lock", out.table):
        vocabulary, memory = prompts.vocabulary, Memory.read(out.memory)
        answerable = vocabulary.with_crop_attribute()
        notes = [note for table in settings.corrections for note in memory.add(table, answerable)]
        encoder.embed_texts(texts_of(prompts))
        if cut is None:
            cut = _cut_crops(places, settings, out, progress)
        elif not settings.are_crops:
            _refuse_scenes([*cut.identities], encoder)
        embedded = encoder.embed_crops([*cut.identities])
        corrections = memory.labels(embedded.hashes, prompts)
        is_crop = np.array([not memory.is_no_crop(key) for key in embedded.hashes])
        corrections[~is_crop] = np.nan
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
                classifier.most_informative(logits[:, column], known, settings.questions, is_crop)
            )
        scores = expit(logits)
        source = DataSource(
            path_text(out.table.name), "The model's trainer", settings.terms, encoder.name
        )
        labels = decide(scores, corrections, vocabulary, prompts.exhaustive)
        labels[~is_crop] = np.nan
        identities = [cut.identities[path] for path in embedded.paths]
        crops = LabelledCrops(vocabulary, embedded.paths, labels, identities, (source,))
        whole = replace(crops, vocabulary=answerable, labels=np.column_stack([labels, is_crop]))
        _write_table(crops if is_crop.all() else whole, out, memory)
        if not is_crop.all():
            notes.append(f"Pictures that you called no crop, for `is_crop`: {(~is_crop).sum():,}.")
        answers = {key: memory.answers(key, prompts) for key in memory.corrections}
        sheet = Sheet(crops, embedded.hashes, scores, corrections, answers)
        page = review_page(out.table, memory.id, sheet, questions, progress)
        write_atomically(out.page, page)
    parts: list[str] = [classifier.part for classifier in classifiers]
    return Labelling(crops, parts, corrections, cut.failed | embedded.failed, notes)


def _cut_crops(places: Sequence[Path], settings: Settings, out: Outputs, progress: Progress) -> Cut:
    assert settings.find
    if (walk := ImageWalk(places, videos=True)).is_empty():
        raise no_images(places, walk.skipped)
    records = (r for r in settings.find(walk) if not _holds_our_crops(Path(r.source).parent))
    cut = cut_out(records, out.crops, MOST_CROPS, progress.track)
    if not cut.identities:
        cause = next((f" {path}: {why}" for path, why in cut.failed.items()), "")
        raise DropnetError(f"Nobody was found, so there is nothing to label.{cause}")
    return cut


def _holds_our_crops(folder: Path) -> bool:
    """A table's crops may lie among the photographs, and must not be cut again."""
    out = Outputs(folder.parent / f"{folder.name.removesuffix('-crops')}.csv")
    return folder == out.crops and out.folder.is_dir()


def _refuse_scenes(paths: Sequence[Path], encoder: Encoder) -> None:
    sample = paths[:: -(-len(paths) // _SAMPLE)]
    if scene_share(encoder.embed_crops(sample), encoder.embed_texts) > 0.5:
        raise DropnetError(
            "Most of these pictures look like whole scenes, and not like crops of one person or "
            "face. Add --detect or --boxes to cut the people out, or --crops if they are crops."
        )


def _given_crops(places: Sequence[Path]) -> Cut:
    """Takes each image for a crop, under its absolute path."""
    walk = ImageWalk(places)
    found = [Path(name).absolute() for name in islice(walk, MOST_CROPS + 1)]
    if all(is_video(p.name) for p in found) and not ImageWalk(places, videos=True).is_empty():
        raise DropnetError("A video needs --detect or --boxes.")
    if len(found) > MOST_CROPS:
        raise DropnetError(
            f"One job labels at most {MOST_CROPS:,} images, and there are more. Label them in "
            "parts, and give each table to dropnet train with its own --data."
        )
    reason = "Its name is not UTF-8, so a label table cannot hold it. Rename it."
    misnamed = {path: reason for path in found if path_text(path) != str(path)}
    if not (paths := [path for path in found if path not in misnamed]):
        raise no_images(places, walk.skipped + len(misnamed))
    return Cut(dict.fromkeys(paths, ""), misnamed)


def _check_nothing_is_lost(out: Outputs) -> None:
    """Refuses to replace a table or a page that the user may have written or edited."""
    advice = "Move it away, or choose another -o."
    written = Memory.read(out.memory).table_hashes
    if out.table.exists() and sha256(out.table.read_bytes()) not in written:
        raise DropnetError(f"{out.table} exists, and is not as dropnet label wrote it. {advice}")
    if out.page.exists() and not is_generated(out.page):
        raise DropnetError(f"{out.page} exists, and dropnet did not write it. {advice}")


def _write_table(crops: LabelledCrops, out: Outputs, memory: Memory) -> None:
    table = table_bytes(crops)
    _check_nothing_is_lost(out)  # Again, since embedding may have taken hours.
    # Both versions count as ours, in case the job is killed between the two writes.
    earlier = [sha256(out.table.read_bytes())] if out.table.exists() else []
    memory.table_hashes = [*earlier, sha256(table)]
    memory.write(out.memory)
    write_atomically(out.table, table)
