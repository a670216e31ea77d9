"""Reads Parquet results: one file, or the folder that a cluster wrote."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dropnet.arrays import Embeddings, Floats, Indices
from dropnet.errors import DropnetError
from dropnet.results import Result
from dropnet.search.block import (
    NO_RECORD,
    Block,
    check_names,
    check_scores,
    checked,
    span_of,
    unreliable_in,
)
from dropnet.tagging.layout import ModelInfo
from dropnet.tagging.parquet import METADATA_KEY
from dropnet.tagging.parquet_folder import ParquetFolder
from dropnet.tagging.storage import is_url, open_store

_ROWS_IN_BLOCK = 4096
_BUFFER_BYTES = 2**22


def read(path: Path, names: Sequence[str], *, embeddings: bool = False) -> Iterator[Block]:
    for place, file in _files(path):
        with _as_damage(place):
            parquet = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            schema = parquet.schema_arrow
            attributes, models = [f.name for f in schema.field("scores").type], _models(schema)
            check_names(names, attributes)
            # The order of `vector`, by the value of the column `model`.
            orders: dict[str | None, Sequence[str]] = {None: attributes}
            if len(models) > 1:
                orders = {model.name: model.attributes for model in models}
            elif "model" in schema.names:
                raise ValueError("it has the records of several models, and does not name them")
            columns = [name for name in schema.names if embeddings or name != "embedding"]
            first = 1
            for batch in parquet.iter_batches(_ROWS_IN_BLOCK, columns=columns, use_threads=False):
                block = _block(place, batch, names, orders, unreliable_in(models))
                check_scores(block, f"{place}, row", first)
                yield block
                first += len(batch)


def embedding_models(path: Path) -> list[ModelInfo]:
    """The models whose embeddings the file holds. There are none if it holds no embeddings."""
    for place, file in _files(path):
        with _as_damage(place):
            schema = pq.read_schema(file)
            return _models(schema) if "embedding" in schema.names else []
    return []


def _files(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    if is_url(str(path)) or path.is_dir():
        for name, content in ParquetFolder(open_store(str(path))).parts():
            yield path / name, io.BytesIO(content)
    else:
        with path.open("rb") as file:
            yield path, file


def _models(schema: Any) -> list[ModelInfo]:
    about = (schema.metadata or {}).get(METADATA_KEY, b"{}")
    return msgspec.convert(msgspec.json.decode(about).get("models", []), list[ModelInfo])


@contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, KeyError, TypeError, AttributeError, *NO_RECORD) as error:
        raise DropnetError(
            f"{path} is damaged, or is no Parquet file from dropnet tag ({error})."
        ) from error


def _block(
    path: Path,
    batch: Any,
    names: Sequence[str],
    orders: dict[str | None, Sequence[str]],
    unreliable: frozenset[str] | None,
) -> Block:
    def sources(rows: Indices) -> list[str]:
        with _as_damage(path):
            return msgspec.convert(batch["source"].take(rows).to_pylist(), list[str])

    def records(rows: Indices) -> list[Result]:
        with _as_damage(path):
            fields = [name for name in batch.schema.names if name in Result.__struct_fields__]
            found = batch.select(fields).take(rows).to_pylist()
            for row in found:
                row["scores"] = {name: row["scores"][name] for name in orders[row.get("model")]}
            return list(map(checked, msgspec.convert(found, list[Result], strict=False)))

    def spans(rows: Indices) -> Floats:
        if "time" not in batch.schema.names:
            return np.full((len(rows), 2), np.nan)
        with _as_damage(path):
            if "crossings" in (field.name for field in batch["track"].type):
                return np.array([*map(span_of, records(rows))], float).reshape(-1, 2)
            ends = [pc.struct_field(batch["track"], [end]) for end in ("start", "end")]
            return np.column_stack([pc.coalesce(end, batch["time"]).take(rows) for end in ends])

    def embeddings(rows: Indices) -> Embeddings:
        with _as_damage(path):
            return np.stack(batch["embedding"].take(rows).to_numpy(zero_copy_only=False))

    left_out = pc.or_(batch["withheld"].is_valid(), batch["error"].is_valid())
    scored = np.array(pc.and_not(batch["tags"].is_valid(), left_out))
    scores = {name: np.array(pc.struct_field(batch["scores"], [name]), float) for name in names}
    tagged = {name: np.zeros(len(batch), bool) for name in names}
    for model, order in orders.items():
        own = scored if model is None else scored & np.array(pc.equal(batch["model"], model), bool)
        vectors = np.array(batch["vector"].filter(own).flatten()).reshape(own.sum(), len(order))
        for name in {*names} & {*order}:
            tagged[name][own] = vectors[:, order.index(name)] == 1
            if np.isnan(scores[name][own]).any():
                raise ValueError(f"a record has no score for {name}")
    if "unknown" in batch.schema.names:
        rows, listed = (
            np.array(pc.list_parent_indices(batch["unknown"])),
            batch["unknown"].flatten(),
        )
        for name in names:
            scores[name][rows[np.array(pc.equal(listed, name), bool)]] = np.nan
    failed = np.array(batch["error"].is_valid())
    return Block(scored, failed, tagged, scores, sources, records, spans, unreliable, embeddings)
