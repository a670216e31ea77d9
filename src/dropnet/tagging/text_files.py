"""JSON Lines and CSV, which grow as the job runs."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import islice, tee

import msgspec
import numpy as np
from msgspec import Raw
from msgspec.structs import astuple

from dropnet.errors import DropnetError
from dropnet.files import flush_to_disk, writing
from dropnet.formats.tables import as_text
from dropnet.results import Batch, Place, Reason, joined, json_lines
from dropnet.tagging.journal import Checksum
from dropnet.tagging.result_file import ResultFile
from dropnet.tagging.text_numbers import DIGIT, SCORE, filled, score_digits

_PLACE_COLUMNS = (
    *("x1", "y1", "x2", "y2", "box_id", "confidence", "frame", "time"),
    *("track.id", "track.start", "track.end", "track.frames"),
)
_BLANK = b'""'
_encode_json = msgspec.json.Encoder().encode


class _Line(Place, frozen=True):
    """A `Result` whose numbers are already text."""

    source: str
    tags: list[str] | None = None
    vector: Raw | None = None
    scores: Raw | None = None
    withheld: Reason | None = None
    error: Reason | None = None
    unknown: list[str] | None = None


def encode_json_lines(batches: Iterable[Batch]) -> bytes:
    lines = []
    for batch in joined(batches):
        vector = _encode_json([Raw(DIGIT)] * len(batch.attributes))
        by_name = _encode_json(dict.fromkeys(batch.attributes, Raw(SCORE)))
        vectors = filled(vector, batch.decisions.view(np.uint8) + ord("0"))
        rows = batch.rows(map(Raw, vectors), map(Raw, filled(by_name, score_digits(batch.scores))))
        lines += [_Line(*fields, **place) for fields, place in rows]
    return json_lines(lines)


class _TextFile(ResultFile):
    """Rows are appended to it."""

    def add(self, *rows: bytes, files: Sequence[bytes] = ()) -> None:
        written = self.journal.written
        if self._length() != written.length:
            raise DropnetError(
                f"{self.path} was moved or changed while dropnet was writing it. Put it back as it "
                "was, and repeat the command."
            )
        self.journal.prepare_append(next(filter(None, rows), b""), sum(map(len, rows)))
        try:
            with writing(self.path), self.path.open("ab") as file:
                file.writelines(rows)
                flush_to_disk(file)
        except OSError:
            self.resume()  # A full disk leaves no half row.
            raise
        self.journal.commit(reduce(Checksum.extended, rows, written), files)

    def recover(self) -> bool:
        """Also accepts a file that ends in a part of the rows that were being appended."""
        written, (start, length) = self.journal.written, self.journal.tail
        with self.path.open("rb") as file:
            is_ours = Checksum.of(file, written.length) == written
            is_ours = is_ours and start.startswith(file.read(len(start)))
        return (is_ours and self._length() <= written.length + length) or super().recover()

    def resume(self) -> None:
        """Writes the pending rows, and cuts off those that were never committed."""
        committed = self.journal.written.length
        if self.journal.has_pending():
            with self._replacement() as file:
                if committed:
                    with self.path.open("rb") as earlier:
                        while block := earlier.read(min(2**20, committed - file.tell())):
                            file.write(block)
                file.writelines(self.journal.pending())
        elif self._length() > committed:
            os.truncate(self.path, committed)

    def finish(self) -> None:
        self.add()

    def _length(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0


class JsonLinesFile(_TextFile):
    def encode(self, batches: Iterable[Batch]) -> bytes:
        return encode_json_lines(batches)

    def rows_without(self, sources: set[str]) -> Iterator[bytes]:
        with self.path.open("rb") as lines:
            yield from (line for line in lines if json.loads(line)["source"] not in sources)


class CsvFile(_TextFile):
    """Text is in quotes and numbers are bare. The `csv` module would take five times as long."""

    def header(self) -> bytes:
        layout = self.layout
        columns = [
            *("source", "tags"),
            *(f"{kind}.{name}" for kind in ("tag", "score") for name in layout.attributes),
            *("withheld", "error", "message"),
            *(_PLACE_COLUMNS if layout.has_boxes else ()),
            *(("track.crossings",) if layout.has_crossings else ()),
            *layout.further,
            *(("model", "person") if layout.has_several_models else ()),
            *(("unreliable",) if layout.models else ()),
        ]
        return _cells(columns) + b"\r\n"

    def encode(self, batches: Iterable[Batch]) -> bytes:
        rows = (row for batch in joined(batches) for row in zip(*self._columns(batch), strict=True))
        return b"".join(b",".join(row) + b"\r\n" for row in rows)

    def rows_without(self, sources: set[str]) -> Iterator[bytes]:
        cells = set(map(_source_cell, sources))
        with self.path.open(encoding="utf-8", newline="") as file:
            lines, parsed = tee(file)
            reader, taken = csv.reader(parsed), 0
            for source, *_ in reader:  # A quoted name may span lines.
                row = "".join(islice(lines, reader.line_num - taken))
                if taken == 0 or source not in cells:
                    yield row.encode()
                taken = reader.line_num

    def _columns(self, batch: Batch) -> Iterator[Iterable[bytes]]:
        """The text of each column, or of a run of columns."""
        layout, scored = self.layout, batch.scored.tolist()
        yield (_quoted(_source_cell(source)) for source in batch.sources)
        yield (_quoted(as_text("|".join(tags or ()))) for tags in batch.tags)
        # The cells of other models' attributes stay empty, and so do those of unknown ones.
        own = {name: column for column, name in enumerate(batch.attributes)}
        order = [own[name] for name in layout.attributes if name in own]
        tag_cells, score_cells, no_cells = (
            b",".join(cell if name in own else _BLANK for name in layout.attributes)
            for cell in (DIGIT, SCORE, _BLANK)
        )
        is_known = batch.decided[:, None] & ~batch.unknown
        digits = np.where(is_known, batch.decisions.view(np.uint8) + ord("0"), ord("?"))
        yield (cells.replace(b"?", _BLANK) for cells in filled(tag_cells, digits[:, order]))
        scores = filled(score_cells, score_digits(batch.scores[:, order]))
        yield (cells if has else no_cells for cells, has in zip(scores, scored, strict=True))
        yield map(_reason_cells, batch.withheld, batch.errors)
        if layout.has_boxes:
            yield map(_place_cells, batch.places)
        if layout.has_crossings:  # as JSON, since a track may have any number
            crossings = (place.track and place.track.crossings for place in batch.places)
            yield (_quoted(_encode_json(own).decode()) if own else _BLANK for own in crossings)
        if layout.further:
            yield (_cells([getattr(place, n) for n in layout.further]) for place in batch.places)
        if layout.has_several_models:
            yield (_cells([place.model, place.person]) for place in batch.places)
        if layout.models:
            marked = {m.name: _quoted(as_text("|".join(m.unreliable()))) for m in layout.models}
            names = (place.model or layout.models[0].name for place in batch.places)
            yield (marked[name] if has else _BLANK for name, has in zip(names, scored, strict=True))


def _source_cell(source: str) -> str:
    # With "./" a spreadsheet sees no formula, and a program still sees the same path.
    return as_text(source, guard="./")


def _reason_cells(withheld: Reason | None, error: Reason | None) -> bytes:
    if (reason := error or withheld) is None:
        return b'"","",""'
    return _cells([withheld and withheld.code, error and error.code, reason.message])


def _place_cells(place: Place) -> bytes:
    box = place.box or (None,) * 4
    track = astuple(place.track)[:4] if place.track else (None,) * 4
    return _cells([*box, place.box_id, place.confidence, place.frame, place.time, *track])


def _cells(values: Iterable[object]) -> bytes:
    return b",".join(
        _BLANK if v is None else _quoted(as_text(v)) if isinstance(v, str) else _encode_json(v)
        for v in values
    )


def _quoted(text: str) -> bytes:
    return b'"%b"' % text.replace('"', '""').encode()
