"""JSON Lines and CSV, which grow row by row."""

import csv
import io
from collections.abc import Iterable, Sequence

from dropnet.files import flush_to_disk
from dropnet.outputs.result_file import ResultFile, extended, read_checksum
from dropnet.results import Result

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", " ")


class JsonLinesFile(ResultFile):
    def recover(self) -> bool:
        written, pending = self.ledger.written, b"".join(self.ledger.pending())
        with self.path.open("rb") as file:
            if read_checksum(file, written.length) != written:
                return False
            if not pending.startswith(file.read(len(pending) + 1)):
                return False
        self.flush()
        return True

    def flush(self) -> None:
        written, pending = self.ledger.written, b"".join(self.ledger.pending())
        with self.path.open("ab") as file:
            file.write(pending[file.tell() - written.length :])
            flush_to_disk(file)
        self.ledger.settle(extended(written, pending))

    def finish(self) -> None:
        self.flush()


class CsvFile(JsonLinesFile):
    def header(self) -> bytes:
        columns = [f"{kind}.{name}" for kind in ("tag", "score") for name in self.attributes]
        return _csv_lines([["source", "tags", *columns, "withheld", "error", "message"]])

    def encode(self, results: list[Result]) -> bytes:
        return _csv_lines(self._row(result) for result in results)

    def _row(self, result: Result) -> list[object]:
        blank = [""] * len(self.attributes)
        reason = result.error or result.withheld
        return [
            # With "./" a spreadsheet sees no formula, and a program still sees the same path.
            _as_text(result.source, guard="./"),
            _as_text("|".join(result.tags or ())),
            *(result.vector or blank),
            *(result.scores.values() if result.scores else blank),
            result.withheld.code if result.withheld else "",
            result.error.code if result.error else "",
            reason.message if reason else "",
        ]


def _as_text(cell: str, guard: str = "'") -> str:
    return guard + cell if cell.startswith(_FORMULA_STARTS) else cell


def _csv_lines(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue().encode()
