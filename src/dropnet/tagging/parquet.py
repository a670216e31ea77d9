"""Parquet, which is readable only when whole. Its rows wait in the journal until the job ends."""

import io
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dropnet.arrays import Decisions
from dropnet.results import Batch, joined
from dropnet.tagging.layout import ResultLayout
from dropnet.tagging.migration import parquet_rows, pending_parquet_rows
from dropnet.tagging.result_file import ResultFile

METADATA_KEY = b"dropnet"
_ROWS_IN_GROUP = 8192


class ParquetFile(ResultFile):
    """A pending chunk is an Arrow IPC stream."""

    def encode(self, batches: Iterable[Batch]) -> bytes:
        return self._chunk(_record_batch(batch, self._schema) for batch in joined(batches))

    def add(self, *rows: bytes, files: Sequence[bytes] = ()) -> None:
        self.journal.add_pending(filter(None, rows), files)

    def rows_without(self, sources: set[str]) -> Iterator[bytes]:
        for batch in self._batches():
            kept = [source not in sources for source in batch["source"].to_pylist()]
            yield self._chunk([batch.filter(pa.array(kept, pa.bool_()))])

    def resume(self) -> None:
        pass

    def finish(self) -> None:
        if self.journal.has_pending() or not self.path.exists():
            with self._replacement() as file:
                _write(file, self._schema, self._batches())

    @cached_property
    def _schema(self) -> Any:
        return _schema(self.layout)

    def _chunk(self, record_batches: Iterable[Any]) -> bytes:
        stream = io.BytesIO()
        with pa.ipc.new_stream(stream, self._schema) as writer:
            for record_batch in record_batches:
                writer.write_batch(record_batch)
        return stream.getvalue()

    def _batches(self) -> Iterator[Any]:
        """The rows of the file, and then the pending ones."""
        pending = self.journal.pending()  # Now, since the caller may add chunks as it reads.
        if self.journal.written.length:
            with self.path.open("rb") as earlier:
                for batch in pq.ParquetFile(earlier).iter_batches(_ROWS_IN_GROUP):
                    yield parquet_rows(batch, self._schema)
        for chunk in filter(None, pending):
            yield from pending_parquet_rows(chunk, self._schema)


def parquet_bytes(batches: Iterable[Batch], layout: ResultLayout) -> bytes:
    """A whole Parquet file."""
    schema, file = _schema(layout), io.BytesIO()
    _write(file, schema, (_record_batch(batch, schema) for batch in joined(batches)))
    return file.getvalue()


def with_rows_replaced(content: bytes, rows: Sequence[int], replacements: bytes) -> bytes:
    """A Parquet file in which the rows of another take the places of `rows`."""
    old, new = (pq.ParquetFile(pa.BufferReader(each)).read() for each in (content, replacements))
    order, file = np.arange(len(old)), io.BytesIO()
    order[rows] = len(old) + np.arange(len(new))
    table = pa.concat_tables([parquet_rows(old, new.schema), new]).take(order)
    _write(file, new.schema, table.to_batches())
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


def _record_batch(batch: Batch, schema: Any) -> Any:
    """Builds the columns from buffers. Arrow's own conversion is slower, and imports pandas."""
    objects: dict[str, Sequence[Any]] = {
        "source": batch.sources,
        "tags": batch.tags,
        "withheld": batch.withheld,
        "error": batch.errors,
        "unknown": batch.unknown_names(),
    }

    def column(name: str, kind: Any) -> Any:
        if name == "scores":
            return _scores(kind, batch)
        if name == "vector":
            return _matrix(kind, batch.decisions, batch.decided)
        if name == "embedding" and batch.embeddings is not None:
            return _matrix(kind, batch.embeddings, batch.decided)
        return _array(kind, objects.get(name) or [getattr(place, name) for place in batch.places])

    return pa.record_batch(list(map(column, schema.names, schema.types)), schema=schema)


def _scores(kind: Any, batch: Batch) -> Any:
    """Other models' attributes are null."""
    scored, own = (
        _bits(batch.scored),
        dict(zip(batch.attributes, batch.scores.T.copy(), strict=True)),
    )
    children = [
        pa.Array.from_buffers(field.type, len(batch), [scored, pa.py_buffer(own[field.name])])
        if field.name in own
        else pa.nulls(len(batch), field.type)
        for field in kind
    ]
    return pa.Array.from_buffers(kind, len(batch), [scored], children=children)


def _matrix(kind: Any, matrix: NDArray[Any], is_valid: Decisions) -> Any:
    """A column of lists, with one for each valid row."""
    values = np.ascontiguousarray(matrix[is_valid])
    child = pa.Array.from_buffers(kind.value_type, values.size, [None, pa.py_buffer(values)])
    buffers = [_bits(is_valid), _offsets(is_valid * matrix.shape[1])]
    return pa.Array.from_buffers(kind, len(matrix), buffers, children=[child])


def _array(kind: Any, values: Sequence[Any]) -> Any:
    """A column of texts, numbers, lists or structs, from objects of which any may be None."""
    is_valid = [value is not None for value in values]
    if not any(is_valid):
        return pa.nulls(len(values), kind)
    buffers, children = [_bits(is_valid)], None
    if pa.types.is_struct(kind):
        children = [_array(f.type, [v and getattr(v, f.name) for v in values]) for f in kind]
    elif pa.types.is_list(kind):
        buffers.append(_offsets([len(value or ()) for value in values]))
        children = [_array(kind.value_type, list(chain.from_iterable(filter(None, values))))]
    elif pa.types.is_string(kind):
        texts = [value.encode() if value else b"" for value in values]
        buffers += [_offsets(list(map(len, texts))), pa.py_buffer(b"".join(texts))]
    else:
        number = f"{'f' if pa.types.is_floating(kind) else 'i'}{kind.byte_width}"
        buffers.append(pa.py_buffer(np.array([value or 0 for value in values], number)))
    return pa.Array.from_buffers(kind, len(values), buffers, children=children)


def _offsets(lengths: Sequence[int] | NDArray[Any]) -> Any:
    return pa.py_buffer(np.append(0, np.cumsum(lengths)).astype(np.int32))


def _bits(is_valid: Sequence[bool] | Decisions) -> Any:
    return pa.py_buffer(np.packbits(is_valid, bitorder="little"))


def _schema(layout: ResultLayout) -> Any:
    reason = pa.struct({"code": pa.string(), "message": pa.string()})
    seconds = pa.float64()
    track = {"id": pa.int64(), "start": seconds, "end": seconds, "frames": pa.int64()}
    if layout.has_crossings:
        crossing = {"line": pa.string(), "time": seconds, "direction": pa.string()}
        track["crossings"] = pa.list_(pa.struct(crossing))
    place = {
        "box": pa.list_(pa.int32()),
        "box_id": pa.string(),
        "confidence": pa.float64(),
        "frame": pa.int64(),
        "time": seconds,
        "track": pa.struct(track),
    }
    further = {"rotate": pa.int32(), "recording": pa.string()}
    return pa.schema(
        {
            "source": pa.string(),
            "tags": pa.list_(pa.string()),
            "vector": pa.list_(pa.int8()),
            "scores": pa.struct({name: pa.float64() for name in layout.attributes}),
            "withheld": reason,
            "error": reason,
            "unknown": pa.list_(pa.string()),
            **(place if layout.has_boxes else {}),
            **{name: further[name] for name in layout.further},
            **({"model": pa.string(), "person": pa.int64()} if layout.has_several_models else {}),
            **({"embedding": pa.list_(pa.float32())} if layout.has_embeddings else {}),
        },
        metadata={METADATA_KEY: msgspec.json.encode({"models": layout.models})},
    )
