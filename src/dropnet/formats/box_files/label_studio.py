"""Label Studio's exports: JSON, JSON-MIN and CSV, with choices for images or for boxes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from dropnet.errors import DropnetError
from dropnet.formats.box_files.listed import (
    BoxList,
    ListedBox,
    Place,
    cell_text,
    enclosing,
    id_in,
    image_size,
    is_image_name,
    own_attributes,
    reading,
)
from dropnet.formats.tables import Row

Record = dict[str, Any]  # one annotation of one image, as in JSON-MIN

CANCELLED = "was_cancelled"
# What Label Studio adds to each record. The first three show that a table is from there.
_OWN_FIELDS = (
    *("annotation_id", "lead_time", CANCELLED),
    *("id", "annotator", "created_at", "updated_at", "agreement", "ground_truth"),
)


class _Result(Struct):
    value: dict[str, Any] = {}
    type: str = ""
    id: str | None = None
    from_name: str = ""
    original_width: float | None = None
    original_height: float | None = None


class _Annotation(Struct):
    result: list[_Result] = []
    was_cancelled: bool = False


class _Task(Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []


class _Region(Struct):
    """In per cent of the image."""

    x: float = math.nan
    y: float = math.nan
    width: float = math.nan
    height: float = math.nan
    rotation: float = 0
    points: list[tuple[float, float]] = []
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    labels: list[str] = []
    original_width: float | None = None
    original_height: float | None = None
    attributes: dict[str, Any] = {}


def own_field(heading: str) -> str:
    """Returns the one of Label Studio's own fields that a heading names, or ""."""
    name = heading.lower().replace(" ", "_")
    return name if name in _OWN_FIELDS else ""


def wrote(headings: Sequence[str]) -> bool:
    """Whether these are the headings of an export."""
    own = set(filter(None, map(own_field, headings)))
    return len(own) > 2 and not own.isdisjoint(_OWN_FIELDS[:3])


def records_in(path: Path, value: Any) -> list[Record]:
    """Returns a JSON list's records. Those of the full export get the short form."""
    with reading(path, "its list", "Give a list of records, such as Label Studio exports."):
        records = msgspec.convert(value, list[Record])
        if not any("data" in record and "annotations" in record for record in records):
            return records
        tasks = msgspec.convert(records, list[_Task], strict=False)
    return [
        {"annotation_id": 0, "annotator": 0, "id": 0, **task.data, **_short_form(annotation.result)}
        for task in tasks
        for annotation in task.annotations
        if not annotation.was_cancelled
    ]


def _short_form(results: list[_Result]) -> Record:
    record: Record = {}
    regions: dict[str | None, Record] = {}
    for result in filter(lambda result: _is_region(result.value), results):
        size = {"original_width": result.original_width, "original_height": result.original_height}
        if not result.id or result.id not in regions:
            regions[result.id] = {"attributes": {}, **size}
            record.setdefault("regions", []).append(regions[result.id])
        regions[result.id] |= result.value
    for result in results:
        # An answer about a box shares its id.
        target = regions[result.id]["attributes"] if result.id and result.id in regions else record
        if result.type in ("choices", "taxonomy", "rating", "number"):
            answer = result.value.get(result.type)
            is_single = result.type == "choices" and isinstance(answer, list) and len(answer) == 1
            target[result.from_name] = answer[0] if is_single and answer else answer
    return record


def _is_region(value: object) -> bool:
    keys = value.keys() if isinstance(value, dict) else set()
    return {"x", "y", "width"} <= keys or "points" in keys or "sequence" in keys


def _regions(record: Record) -> Iterator[Any]:
    for value in record.values():
        if isinstance(value, str) and value.startswith("[{"):  # a cell of the CSV
            with suppress(msgspec.DecodeError, RecursionError):
                value = msgspec.json.decode(value)
        if isinstance(value, list):
            yield from filter(_is_region, value)


def read_csv_boxes(path: Path, rows: Sequence[Row]) -> BoxList | None:
    """As `read_boxes`, for a table whose first row is its header."""
    if not (rows and wrote(rows[0].cells)):
        return None
    return read_boxes(path, [dict(zip(rows[0].cells, row.cells, strict=False)) for row in rows[1:]])


def read_boxes(path: Path, records: Sequence[Record]) -> BoxList | None:
    """Returns None if no record has a box."""
    if not any(next(_regions(record), None) for record in records):
        return None
    listing = BoxList(path, {})
    for index, record in enumerate(records, start=1):
        if cell_text(record.get(CANCELLED)).lower() == "true":
            continue
        if any("sequence" in region for region in _regions(record)):
            raise DropnetError(
                f"{path} is Label Studio's export of a video, which dropnet does not read: it "
                "holds only key frames, numbered at the project's frame rate. Convert it to MOT."
            )
        with reading(path, f"record {index}"):
            texts = (value for value in record.values() if isinstance(value, str))
            if (name := next(filter(is_image_name, texts), None)) is None:
                raise ValueError("it names no image")
            boxes = [_box(msgspec.convert(found, _Region)) for found in _regions(record)]
        if boxes and listing.boxes.setdefault(Place(name), boxes) != boxes:
            raise DropnetError(f"{path} has several annotations of {name}. Export one for each.")
    return listing


def _box(region: _Region) -> ListedBox:
    size = image_size(region.original_width, region.original_height)
    points = region.points
    if not points:  # A rectangle turns about its first corner, and in pixels.
        cos, sin = math.cos(math.radians(region.rotation)), math.sin(math.radians(region.rotation))
        aspect = size[0] / size[1] if size and size[1] and size[0] else 1
        points = [
            (region.x + dx * cos - dy * sin / aspect, region.y + dx * sin * aspect + dy * cos)
            for dx in (0, region.width)
            for dy in (0, region.height)
        ]
    labels = [*region.rectanglelabels, *region.polygonlabels, *region.labels]
    return ListedBox(
        enclosing([value / 100 for point in points for value in point]),
        in_shares=True,
        category=id_in(labels[0]) if labels else None,
        attributes=own_attributes(region.attributes),
    )
