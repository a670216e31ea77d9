"""JSON Lines and CSV, which grow as the job runs."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from itertools import islice, tee

import msgspec
from msgspec import Raw
from msgspec.structs import astuple

from dropnet.errors import DropnetError
from dropnet.files import flush_to_disk, writing
from dropnet.formats.tables import as_text
from dropnet.results import Numbers, Result, json_lines
from dropnet.tagging.journal import Checksum
from dropnet.tagging.result_file import ResultFile, RowEmbeddings
from dropnet.tagging.text_numbers import DECISION, SCORE, TextNumbers

_PLACE_COLUMNS = (
    *("x1", "y1", "x2", "y2", "box_id", "confidence", "frame", "time"),
    *("track.id", "track.start", "track.end", "track.frames"),
)
_BLANK = b'""'
_encode_json = msgspec.json.Encoder().encode


class JsonLinesFile(ResultFile):
    @staticmethod
    def numbers(attributes: Sequence[str]) -> Numbers:
        vector, scores = [DECISION] * len(attributes), dict.fromkeys(attributes, SCORE)
        return TextNumbers(_encode_json(vector), _encode_json(scores))

    def encode(self, results: list[Result], embeddings: RowEmbeddings = ()) -> bytes:
        return json_lines(results)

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

    def rows_without(self, sources: set[str]) -> Iterator[bytes]:
        with self.path.open("rb") as lines:
            yield from (line for line in lines if json.loads(line)["source"] not in sources)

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


class CsvFile(JsonLinesFile):
    """Text is in quotes and numbers are bare. The `csv` module would take five times as long."""

    @staticmethod
    def numbers(attributes: Sequence[str]) -> Numbers:
        return TextNumbers(*(_cells([kind] * len(attributes)) for kind in (DECISION, SCORE)))

    def header(self) -> bytes:
        layout = self.layout
        columns = [
            *("source", "tags"),
            *(f"{kind}.{name}" for kind in ("tag", "score") for name in layout.attributes),
            *("withheld", "error", "message"),
            *(_PLACE_COLUMNS if layout.has_boxes else ()),
            *(("model", "person") if layout.has_several_models else ()),
            *(("unreliable",) if layout.models else ()),
        ]
        return _cells(columns) + b"\r\n"

    def encode(self, results: list[Result], embeddings: RowEmbeddings = ()) -> bytes:
        return b"".join(map(self._row, results))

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

    def _row(self, result: Result) -> bytes:
        layout = self.layout
        cells = [
            _quoted(_source_cell(result.source)),
            _quoted(as_text("|".join(result.tags or ()))),
            self._numbers(result, result.vector),
            self._numbers(result, result.scores),
            _reason_cells(result) if result.error or result.withheld else b'"","",""',
        ]
        if layout.has_boxes:
            cells.append(_place_cells(result))
        if layout.has_several_models:
            cells.append(_cells([result.model, result.person]))
        if layout.models:
            cells.append(self._unreliable[result.model] if result.scores else _BLANK)
        return b",".join(cells) + b"\r\n"

    def _numbers(
        self, result: Result, values: Raw | list[int] | dict[str, float] | None
    ) -> bytes | Raw:
        """One cell for each attribute of the file. `values` follow the record's own scores."""
        if isinstance(values, Raw):
            return values
        if values is None:
            return _cells([None] * len(self.layout.attributes))
        numbers = list(values.values()) if isinstance(values, dict) else values
        if not self.layout.has_several_models:
            return _encode_json(numbers)[1:-1]
        by_name = dict(zip(result.scores, numbers, strict=True))
        return _cells(map(by_name.get, self.layout.attributes))

    @cached_property
    def _unreliable(self) -> dict[str | None, bytes]:
        """That column's cell, by a record's `model`."""
        models = self.layout.models
        cells = [_quoted(as_text("|".join(model.unreliable()))) for model in models]
        return {None: cells[0]} | {m.name: cell for m, cell in zip(models, cells, strict=True)}


def _source_cell(source: str) -> str:
    # With "./" a spreadsheet sees no formula, and a program still sees the same path.
    return as_text(source, guard="./")


def _reason_cells(result: Result) -> bytes:
    codes = [reason and reason.code for reason in (result.withheld, result.error)]
    reason = result.error or result.withheld
    return _cells([*codes, reason and reason.message])


def _place_cells(result: Result) -> bytes:
    box = result.box or (None,) * 4
    track = astuple(result.track)[:4] if result.track else (None,) * 4
    return _cells([*box, result.box_id, result.confidence, result.frame, result.time, *track])


def _cells(values: Iterable[object]) -> bytes:
    return b",".join(
        _BLANK if v is None else _quoted(as_text(v)) if isinstance(v, str) else _encode_json(v)
        for v in values
    )


def _quoted(text: str) -> bytes:
    return b'"%b"' % text.replace('"', '""').encode()
