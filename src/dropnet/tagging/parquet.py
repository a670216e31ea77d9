"""Parquet, which is readable only when whole. Its rows wait in the journal until the job ends."""

import io
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace
from numpy.typing import NDArray
from pyarrow import json as arrow_json

from dropnet.arrays import row_bytes
from dropnet.results import Numbers, Result, json_lines
from dropnet.tagging.layout import Layout
from dropnet.tagging.result_file import ResultFile, RowEmbeddings

METADATA_KEY = b"dropnet"
_ROWS_IN_GROUP = 8192
_NUMERIC_COLUMNS = ("vector", "scores", "embedding")


class ParquetFile(ResultFile):
    """A pending chunk is an Arrow record batch, as an IPC message."""

    @staticmethod
    def numbers(attributes: Sequence[str]) -> Numbers:
        return lambda decisions, scores: zip(row_bytes(decisions), row_bytes(scores), strict=True)

    def encode(self, results: list[Result], embeddings: RowEmbeddings = ()) -> bytes:
        return bytes(self._columns.of(results, embeddings).serialize()) if results else b""

    def add(self, *rows: bytes, files: Sequence[bytes] = ()) -> None:
        self.journal.add_pending(filter(None, rows), files)

    def rows_without(self, sources: set[str]) -> Iterator[bytes]:
        for batch in self._batches():
            kept = [source not in sources for source in batch["source"].to_pylist()]
            yield bytes(batch.filter(pa.array(kept, pa.bool_())).serialize())

    def resume(self) -> None:
        pass

    def finish(self) -> None:
        if self.journal.has_pending() or not self.path.exists():
            with self._replacement() as file:
                _write(file, self._columns.schema, self._batches())

    @cached_property
    def _columns(self) -> "_Columns":
        return _Columns(self.layout)

    def _batches(self) -> Iterator[Any]:
        """The rows of the file, and then the pending ones."""
        schema = self._columns.schema
        pending = self.journal.pending()  # Now, since the caller may add chunks as it reads.
        if self.journal.written.length:
            with self.path.open("rb") as earlier:
                for batch in pq.ParquetFile(earlier).iter_batches(_ROWS_IN_GROUP):
                    yield batch.cast(schema)
        for chunk in filter(None, pending):
            if chunk.startswith(b"{"):  # Format 1 kept JSON Lines.
                yield _parse_json(chunk, schema)
            else:
                yield pa.ipc.read_record_batch(chunk, schema)


def parquet_bytes(results: list[Result], embeddings: RowEmbeddings, layout: Layout) -> bytes:
    """A whole Parquet file."""
    columns, file = _Columns(layout), io.BytesIO()
    _write(file, columns.schema, [columns.of(results, embeddings)])
    return file.getvalue()


def _write(file: BinaryIO, schema: Any, batches: Iterable[Any]) -> None:
    # Scores seldom repeat within a group, so a dictionary of them costs time and saves little.
    repetitive = ["tags.list.element", "vector.list.element"]
    with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=repetitive) as writer:
        group: list[Any] = []
        for batch in batches:
            group.append(batch)
            if sum(map(len, group)) >= _ROWS_IN_GROUP:
                writer.write_table(pa.Table.from_batches(group, schema))
                group = []
        if sum(map(len, group)):
            writer.write_table(pa.Table.from_batches(group, schema))


class _Columns:
    """Turns records into Arrow columns.

    Numbers go in as NumPy buffers, and the other fields through Arrow's JSON parser. Arrow's own
    conversion of Python objects takes several times as long, and imports pandas.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.schema = _schema(layout)
        self._others = pa.schema(f for f in self.schema if f.name not in _NUMERIC_COLUMNS)

    def of(self, results: list[Result], embeddings: RowEmbeddings) -> Any:
        without_numbers = json_lines([replace(r, vector=None, scores=None) for r in results])
        others = _parse_json(without_numbers, self._others)
        columns = dict(zip(self._others.names, others.columns, strict=True))
        vectors = [None if r.vector is None else bytes(r.vector) for r in results]
        columns["vector"] = _lists(pa.int8(), vectors)
        columns["scores"] = self._scores([result.scores for result in results])
        if self._layout.has_embeddings:
            rows = [None if e is None else np.asarray(e, np.float32).tobytes() for e in embeddings]
            columns["embedding"] = _lists(pa.float32(), rows)
        return pa.record_batch([columns[name] for name in self.schema.names], schema=self.schema)

    def _score_bytes(self, scores: dict[str, float] | None) -> bytes:
        names = self._layout.attributes
        if scores and not self._layout.has_several_models:
            return struct.pack(f"{len(names)}d", *scores.values())
        return struct.pack(f"{len(names)}d", *((scores or {}).get(n, np.nan) for n in names))

    def _scores(self, records: list[bytes | dict[str, float] | None]) -> Any:
        names, count = self._layout.attributes, len(records)
        rows = [row if isinstance(row, bytes) else self._score_bytes(row) for row in records]
        matrix = np.frombuffer(b"".join(rows), np.float64)
        columns = matrix.reshape(count, len(names)).T.copy()
        children = [
            pa.Array.from_buffers(pa.float64(), count, [_bits(known), pa.py_buffer(column)])
            for column, known in zip(columns, ~np.isnan(columns), strict=True)
        ]
        is_scored = _bits(np.array([scores is not None for scores in records]))
        kind = self.schema.field("scores").type
        return pa.Array.from_buffers(kind, count, [is_scored], children=children)


def _lists(kind: Any, rows: list[bytes | None]) -> Any:
    """A column of lists, from the bytes of each row's values."""
    offsets = np.cumsum([0, *(len(row or b"") for row in rows)]) // kind.byte_width
    content = pa.py_buffer(b"".join(filter(None, rows)))
    values = pa.Array.from_buffers(kind, offsets[-1], [None, content])
    known = _bits(np.array([row is not None for row in rows]))
    buffers = [known, pa.py_buffer(offsets.astype(np.int32))]
    return pa.Array.from_buffers(pa.list_(kind), len(rows), buffers, children=[values])


def _bits(is_valid: NDArray[np.bool_]) -> Any:
    return pa.py_buffer(np.packbits(is_valid, bitorder="little"))


def _parse_json(lines: bytes, schema: Any) -> Any:
    table = arrow_json.read_json(
        pa.BufferReader(lines),
        arrow_json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
        arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
    )
    return table.combine_chunks().to_batches()[0]


def _schema(layout: Layout) -> Any:
    reason = pa.struct({"code": pa.string(), "message": pa.string()})
    seconds = pa.float64()
    place = {
        "box": pa.list_(pa.int32()),
        "box_id": pa.string(),
        "confidence": pa.float64(),
        "frame": pa.int64(),
        "time": seconds,
        "track": pa.struct(
            {"id": pa.int64(), "start": seconds, "end": seconds, "frames": pa.int64()}
        ),
    }
    return pa.schema(
        {
            "source": pa.string(),
            "tags": pa.list_(pa.string()),
            "vector": pa.list_(pa.int8()),
            "scores": pa.struct({name: pa.float64() for name in layout.attributes}),
            "withheld": reason,
            "error": reason,
            **(place if layout.has_boxes else {}),
            **({"model": pa.string(), "person": pa.int64()} if layout.has_several_models else {}),
            **({"embedding": pa.list_(pa.float32())} if layout.has_embeddings else {}),
        },
        metadata={METADATA_KEY: msgspec.json.encode({"models": layout.models})},
    )
