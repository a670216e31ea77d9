"""What `dropnet label` remembers between runs: the user's answers, and which table it wrote.

Answers come from the review page and from label tables, in any order and more than once. So each
has the time at which it was given, and the newer one wins.
"""

import secrets
import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from dropnet.arrays import Labels
from dropnet.data import read_data_set
from dropnet.data.labelled import merge
from dropnet.errors import DropnetError
from dropnet.files import write_atomically
from dropnet.formats.tables import read_rows
from dropnet.labelling.embeddings import content_hash
from dropnet.labelling.prompts import Prompts
from dropnet.model.spec import CROP_ATTRIBUTE, Vocabulary, document_bytes, read_document

FORMAT_VERSION = 2  # Version 1 has no times and no withdrawn answers, and reads as it is.
PAGE_COLUMNS = ["image", "attribute", "answer", "answered", "image_sha256"]  # of the saved file
_PAGE_ANSWERS = {"yes": True, "no": False, "withdrawn": None}


class Answer(NamedTuple):
    value: bool | None  # None if it was withdrawn
    time: int  # milliseconds since 1970


_NO_ANSWER = Answer(None, 0)
_Given = tuple[str, str, Answer]  # an image's content hash, an attribute, and its answer


class Memory(Struct):
    format_version: int = FORMAT_VERSION
    table_hashes: list[str] = []  # A table with another hash has been edited, and must stay.
    corrections: dict[str, dict[str, bool | None]] = {}  # by the image's hash, then attribute
    times: dict[str, dict[str, int]] = {}  # of the corrections
    id: str = ""  # The browser keeps its answers under it, so they end with this file.

    @classmethod
    def read(cls, path: Path) -> "Memory":
        if not path.exists():
            return cls(id=secrets.token_hex(8))
        return read_document(path, cls, FORMAT_VERSION)

    def write(self, path: Path) -> None:
        self.format_version = FORMAT_VERSION
        write_atomically(path, document_bytes(self))

    def add(self, table: Path, vocabulary: Vocabulary) -> list[str]:
        """Takes over a file's answers, and returns notes on what it left out."""
        notes: list[str] = []
        saved, outdated = _from_page(table), 0
        for key, name, new in _from_table(table, vocabulary, notes) if saved is None else saved:
            values, times = self.corrections.setdefault(key, {}), self.times.setdefault(key, {})
            if new.time >= times.get(name, 0):
                values[name], times[name] = new
            else:
                outdated += new.value != values.get(name)
        if outdated:
            notes.append(f"Answers that newer ones replace: {outdated:,}.")
        return [f"{table}: {note}" for note in notes]

    def answers(self, key: str, prompts: Prompts) -> dict[str, Answer]:
        """An image's answers. Those that a newer one in their group contradicts are withdrawn."""
        times = self.times.get(key, {})
        answers = {n: Answer(v, times.get(n, 0)) for n, v in self.corrections.get(key, {}).items()}
        for group, members in prompts.vocabulary.groups.items() if answers else ():
            in_order = sorted((answers[name].time, name) for name in members if name in answers)
            yeses, noes = ([a for a in in_order if answers[a[1]].value is v] for v in (True, False))
            answers |= {name: Answer(None, yeses[-1][0]) for _, name in yeses[:-1]}
            if group in prompts.exhaustive and len(noes) == len(members):
                (oldest, _), (newest, _) = noes[0], noes[-1]
                answers |= {n: Answer(None, newest) for at, n in noes if at == oldest < newest}
        return answers

    def is_no_crop(self, key: str) -> bool:
        return self.corrections.get(key, {}).get(CROP_ATTRIBUTE) is False

    def labels(self, hashes: Sequence[str], prompts: Prompts) -> Labels:
        """The corrections of these images and what their groups imply, with NaN for the rest."""
        attributes = prompts.vocabulary.attributes
        labels = np.full((len(hashes), len(attributes)), np.nan, np.float32)
        for row, key in enumerate(hashes):
            if answers := self.answers(key, prompts):
                labels[row] = [answers.get(name, _NO_ANSWER).value for name in attributes]
        for group, members in prompts.vocabulary.groups.items():
            columns = [attributes.index(name) for name in members]
            given = labels[:, columns]
            unanswered, has_yes = np.isnan(given), (given == 1).any(axis=1, keepdims=True)
            if group in prompts.exhaustive:
                given[unanswered & (unanswered.sum(axis=1, keepdims=True) == 1)] = 1
            labels[:, columns] = np.where(unanswered & has_yes, 0, given)
        return labels


def _from_page(table: Path) -> list[_Given] | None:
    """The answers in a file that the review page saved. None for any other file."""
    rows = read_rows(table, PAGE_COLUMNS.__eq__) if table.suffix.lower() == ".csv" else []
    if not rows or rows[0].cells != PAGE_COLUMNS:
        return None
    answers = []
    for number, cells in rows[1:]:
        try:
            _, name, word, when, key = cells
            moment = datetime.strptime(when, "%Y-%m-%dT%H:%M:%S.%f%z").timestamp()
            answers.append((key, name, Answer(_PAGE_ANSWERS[word], round(1000 * moment))))
        except (KeyError, ValueError):
            message = f"{table}, row {number} is not as the review page saved it. Save it again."
            raise DropnetError(message) from None
    return answers


def _from_table(table: Path, vocabulary: Vocabulary, notes: list[str]) -> Iterator[_Given]:
    """A label table's known labels, which date from its last change. Adds to `notes`."""
    data = read_data_set(table)
    changed = round(1000 * min(table.stat().st_mtime, time.time()))
    parts = [part for part in (data.train, data.validation, data.test) if part is not None]
    crops = merge(parts).spelled_as(vocabulary.attributes)
    if any(source.labelled_by for source in crops.sources):
        raise DropnetError(
            f"{table} is model-labelled, so it holds no corrections. Give the file that the "
            "review page saves, or a table with only labels that you have checked."
        )
    if not set(crops.vocabulary.attributes) & set(vocabulary.attributes):
        raise DropnetError(f"{table} has no column for any of: {', '.join(vocabulary.attributes)}.")
    for path, row in zip(crops.paths, crops.labels_for(vocabulary.attributes), strict=True):
        cells = zip(vocabulary.attributes, row.tolist(), strict=True)
        answers = {name: bool(label) for name, label in cells if not np.isnan(label)}
        for members in vocabulary.groups.values():
            if len(positives := [name for name in members if answers.get(name)]) > 1:
                raise DropnetError(
                    f"{table} says that {path} is both {positives[0]} and {positives[1]}, "
                    "which are in one group. Keep one."
                )
        if answers:
            key = content_hash(path)
            yield from ((key, name, Answer(value, changed)) for name, value in answers.items())
    notes += data.notes
    if data.missing:
        notes.append(f"Images that are missing: {len(data.missing):,}, such as {data.missing[0]}.")
    if others := [n for n in crops.vocabulary.attributes if n not in vocabulary.attributes]:
        notes.append(f"Columns that name no attribute of this job: {', '.join(others)}.")
