"""What `dropnet label` remembers between runs: the user's corrections, and which table it wrote."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from dropnet.arrays import Labels
from dropnet.data import read_data_set
from dropnet.data.labelled import merge
from dropnet.errors import DropnetError
from dropnet.files import write_atomically
from dropnet.labelling.embeddings import content_hash
from dropnet.model.spec import Vocabulary, document_bytes, read_document

FORMAT_VERSION = 1


class Memory(Struct):
    format_version: int = FORMAT_VERSION
    table_hashes: list[str] = []  # A table with another hash has been edited, and must stay.
    corrections: dict[str, dict[str, bool]] = {}  # by the image's content hash, then attribute

    @classmethod
    def read(cls, path: Path) -> "Memory":
        return read_document(path, cls, FORMAT_VERSION) if path.exists() else cls()

    def write(self, path: Path) -> None:
        write_atomically(path, document_bytes(self))

    def add(self, table: Path, vocabulary: Vocabulary) -> list[str]:
        """Takes over a label table's known labels, and returns notes on what it left out."""
        data = read_data_set(table)
        parts = [part for part in (data.train, data.validation, data.test) if part is not None]
        crops = merge(parts).spelled_as(vocabulary.attributes)
        if any(source.labelled_by for source in crops.sources):
            raise DropnetError(
                f"{table} is model-labelled, so it holds no corrections. Give the file that the "
                "review page saves, or a table with only labels that you have checked."
            )
        if not set(crops.vocabulary.attributes) & set(vocabulary.attributes):
            raise DropnetError(
                f"{table} has no column for any of: {', '.join(vocabulary.attributes)}."
            )
        for path, row in zip(crops.paths, crops.labels_for(vocabulary.attributes), strict=True):
            cells = zip(vocabulary.attributes, row.tolist(), strict=True)
            answers = {name: bool(label) for name, label in cells if not np.isnan(label)}
            for members in vocabulary.groups.values():
                positives = [name for name in members if answers.get(name)]
                if len(positives) > 1:
                    raise DropnetError(
                        f"{table} says that {path} is both {positives[0]} and {positives[1]}, "
                        "which are in one group. Keep one."
                    )
                if positives:
                    answers |= {name: name in positives for name in members}
            if answers:
                self.corrections.setdefault(content_hash(path), {}).update(answers)
        notes = list(data.notes)
        if data.missing:
            notes.append(
                f"Images that are missing: {len(data.missing):,}, such as {data.missing[0]}."
            )
        if others := [
            name for name in crops.vocabulary.attributes if name not in vocabulary.attributes
        ]:
            notes.append(f"Columns that name no attribute of this job: {', '.join(others)}.")
        return [f"{table}: {note}" for note in notes]

    def labels(self, hashes: Sequence[str], attributes: Sequence[str]) -> Labels:
        """Returns the corrections of these images, with NaN where there is none."""
        labels = np.full((len(hashes), len(attributes)), np.nan, np.float32)
        for row, key in enumerate(hashes):
            if answers := self.corrections.get(key):
                labels[row] = [answers.get(name, np.nan) for name in attributes]
        return labels
