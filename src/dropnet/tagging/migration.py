"""Brings what earlier formats of a result file have stored up to date, so that their jobs go on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dropnet.files import path_text, sha256

if TYPE_CHECKING:
    from dropnet.model.thresholds import DecisionRule
    from dropnet.pipeline import Pipeline
    from dropnet.tagging.layout import ResultLayout

TAIL_BYTES = 4096  # The start of an append is kept, to tell it from someone else's text.
# The statements that lead from each format of the progress file to the next. A new one runs all.
STATEMENTS = (
    (
        "CREATE TABLE job (settings TEXT, written TEXT, announced TEXT, superseded TEXT)",
        "CREATE TABLE images (path BLOB PRIMARY KEY, stamp TEXT, failed INTEGER) WITHOUT ROWID",
        "CREATE TABLE pending (chunk BLOB)",
    ),
    (
        # A running job only appends here. The next run moves the entries into `images`.
        "CREATE TABLE log (entries BLOB)",
        "ALTER TABLE job ADD models TEXT DEFAULT '[]'",
        "ALTER TABLE job ADD folder BLOB",
        "ALTER TABLE job ADD tail_start BLOB",
        "ALTER TABLE job ADD tail_length INTEGER",
        # Format 1 appended the pending rows to a text file.
        "UPDATE job SET tail_length = (SELECT sum(length(chunk)) FROM pending), tail_start = "
        f"(SELECT substr(chunk, 1, {TAIL_BYTES}) FROM pending WHERE length(chunk) ORDER BY rowid)",
    ),
    # Format 1 listed a model's crop floor, which the model's own hash now stands for.
    ("""UPDATE job SET settings = json_remove(settings, '$."crop floor"')""",),
)


def stored_layout(layout: "ResultLayout", stored_models: Sequence[object]) -> "ResultLayout":
    """Format 1 named no models, and its files keep the columns that they have."""
    return layout if stored_models else replace(layout, models=())


def pipelines_for(layout: "ResultLayout", pipelines: Sequence["Pipeline"]) -> list["Pipeline"]:
    """In format 1, `tags` left no attribute out. A file's later rows must be like its first."""
    return [
        each
        if layout.models
        else replace(each, rule=replace(each.rule, shown=each.rule.attributes))
        for each in pipelines
    ]


def parquet_rows(rows: Any, schema: Any) -> Any:
    """An Arrow table or batch in today's schema. Formats 1 and 2 had no column `unknown`."""
    import pyarrow as pa

    if "unknown" not in rows.schema.names:
        place = schema.get_field_index("unknown")
        rows = rows.add_column(place, schema.field(place), pa.nulls(len(rows), schema.types[place]))
    return rows.cast(schema)


def pending_parquet_rows(chunk: bytes, schema: Any) -> list[Any]:
    """Reads pending rows: JSON Lines in format 1, a bare batch in 2, and today an IPC stream."""
    import pyarrow as pa
    from pyarrow import json

    if chunk.startswith(b"{"):
        reading = json.ReadOptions(use_threads=False, block_size=len(chunk) + 1)
        parsing = json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        return list(json.read_json(pa.BufferReader(chunk), reading, parsing).to_batches())
    if pa.ipc.read_message(chunk).type == "schema":
        return list(pa.ipc.open_stream(chunk))
    before = schema.remove(schema.get_field_index("unknown"))
    return [parquet_rows(pa.ipc.read_record_batch(chunk, before), schema)]


def cluster_settings_of_format_1(
    settings: Mapping[str, Any],
    model_hash: str,
    rule: "DecisionRule",
    paths: Iterable[Path],
    urls: Iterable[str],
) -> dict[str, Any]:
    """A cluster job's fingerprint as format 1 wrote it. One with a newer option equals none."""
    places = {f"{path_text(path)}\0{path_text(path.resolve())}" for path in paths} | {*urls}
    return {
        **settings,
        "model": model_hash,
        "thresholds": sha256(repr((rule.thresholds, rule.exclusive)).encode()),
        "paths": sha256(repr(sorted(places)).encode()),
    }
