"""Reads the boxes of the user's own detector, tracker or labelling tool."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from dropnet.errors import DropnetError, unknown_name
from dropnet.files import read_text
from dropnet.formats.box_files import coco, label_studio, mot, table, xml_files, yolo
from dropnet.formats.box_files.listed import LARGEST_FRACTION, BoxList, ListedBox, names_subject
from dropnet.formats.box_files.matching import Matches, match
from dropnet.formats.tables import Row, read_rows

__all__ = ["BoxList", "ListedBox", "Matches", "match", "read_boxes", "read_json"]

# A detector that is run for its metrics lists boxes down to 0.001, and few of those show anybody.
DEFAULT_MIN_CONFIDENCE = 0.1
_PYTHONS_NAN = re.compile(r"NaN(?<=[:,\[\s]NaN)(?=\s*[,\]}])")  # which `json.dump` writes


def read_boxes(
    path: Path,
    classes: Sequence[str] = (),
    subject: str | None = None,
    min_confidence: float | None = None,
) -> BoxList:
    """Returns the boxes to tag: those of `classes`, or among several classes the subject's."""
    listing = _read(path)
    every = listing.every_box()
    if not every:
        raise DropnetError(f"{path} holds no boxes.")
    if not any(box.in_shares or max(map(abs, box.corners)) > LARGEST_FRACTION for box in every):
        raise DropnetError(f"{path} holds no box in pixels, which its format needs.")
    return _confident(_of_classes(listing, classes, subject), min_confidence)


def _read(path: Path) -> BoxList:
    """Returns all that a file or a folder lists, in whichever format it has."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_folder(path)
    if suffix == ".xml":
        return xml_files.read(path)
    if suffix in (".yaml", ".yml"):
        return yolo.read(path.parent)
    if suffix not in (".json", ".jsonl"):
        return _read_rows(path)
    records = read_json(path)
    if isinstance(records, BoxList):
        return records
    return (
        table.read(path, records)
        if records and table.is_header(records[0].cells)
        else BoxList(path, {})
    )


def read_json(path: Path) -> BoxList | list[Row]:
    """Returns the boxes of COCO or Label Studio, or else a list's records as a table's rows."""
    text = _PYTHONS_NAN.sub("null", read_text(path))
    try:
        if path.suffix.lower() == ".jsonl":
            value: Any = msgspec.json.Decoder().decode_lines(text)
        else:
            value = msgspec.json.decode(text, type=coco.Document | list[Any], strict=False)
        if isinstance(value, list) and coco.are_results(value):
            value = msgspec.convert({"annotations": value}, coco.Document, strict=False)
    except msgspec.ValidationError as error:
        raise DropnetError(
            f"{path}: {error}. {coco.FORM} Other JSON is a list of records."
        ) from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise DropnetError(f"{path} is not valid JSON: {error}.") from error
    if isinstance(value, coco.Document):
        return coco.read(path, value)
    records = label_studio.records_in(path, value)
    return label_studio.read_boxes(path, records) or table.rows_of(records)


def _read_folder(folder: Path) -> BoxList:
    if (ground_truth := folder / "gt/gt.txt").is_file():  # a sequence of MOT's, or CVAT's export
        return _read_rows(ground_truth)
    if xml_files.files_in(folder):
        return xml_files.read(folder)
    listing = yolo.read(folder)
    if not listing.every_box():
        raise DropnetError(
            f"{folder} holds no boxes in YOLO's .txt files or in XML. For COCO or CSV, give the "
            "file itself."
        )
    return listing


def _read_rows(path: Path) -> BoxList:
    """Reads a table with a header, or the bare numbers of MOT or YOLO."""

    def is_header(cells: list[str]) -> bool:
        return not mot.is_line(cells) and (table.is_header(cells) or label_studio.wrote(cells))

    rows = read_rows(path, lambda cells: mot.is_line(cells) or is_header(cells))
    top = next((index for index, row in enumerate(rows[:20]) if is_header(row.cells)), None)
    if top is not None and table.is_header(rows[top].cells):
        return table.read(path, rows[top:])
    if top is not None or not rows:
        return label_studio.read_csv_boxes(path, rows[top:]) or BoxList(path, {})
    rows = mot.without_titles(rows)
    if not re.match(r"\d[\d.e+]*([,;\s]|$)", rows[0].cells[0]):
        raise DropnetError(
            f"{path} is neither COCO (.json), XML, YOLO, MOT, nor a table under a header such as "
            f"{table.FORM}."
        )
    in_pixels = any(mot.has_sizes_in_pixels(row.cells) for row in rows[:20])
    if in_pixels or re.search("[,;]", read_text(path).lstrip().partition("\n")[0]):
        return mot.read(path, rows)
    return yolo.read(path)


def _filtered(listing: BoxList, keep: Callable[[ListedBox], bool]) -> BoxList:
    return replace(listing, boxes={at: [*filter(keep, b)] for at, b in listing.boxes.items()})


def _of_classes(listing: BoxList, classes: Sequence[str], subject: str | None) -> BoxList:
    every, path = listing.every_box(), listing.path
    kinds = sorted({box.category for box in every if box.category})
    names = {kind: listing.category_names.get(kind, kind) for kind in kinds}
    # A file may name a class of people, and by chance hold only helmets.
    declared = _subject_classes(listing.category_names, subject)
    if not classes and len(names) < 2 and not (names and declared):
        return listing
    kept: set[str | None] = {None, *declared, *_subject_classes(names, subject)}
    if classes:
        kept = {kind for wanted in classes for kind in _named(wanted, names, path)}
    elif kept.isdisjoint(names):
        numbers = all(map(str.isdecimal, names.values()))
        raise DropnetError(
            f"{path} has boxes of {'several classes' if names.keys() - kinds[:1] else 'one class'} "
            f"({', '.join(names.values())}), and none is named as the model's subject. Say which "
            f"ones to tag with --class {'NUMBER' if numbers else 'NAME'}."
        )
    others = (listing.class_of(box) or "no class" for box in every if box.category not in kept)
    left_out = dict(sorted(Counter(others).items()))
    return replace(_filtered(listing, lambda box: box.category in kept), left_out=left_out)


def _subject_classes(names: dict[str, str], subject: str | None) -> list[str]:
    return [kind for kind, name in names.items() if subject and names_subject(name, subject)]


def _named(wanted: str, names: dict[str, str], path: Path) -> list[str]:
    if not names:
        raise DropnetError(f"The boxes in {path} have no classes. Leave out --class.")
    if found := [kind for kind, name in names.items() if wanted.lower() in (kind, name.lower())]:
        return found
    raise unknown_name(f"class in {path}", wanted, names.values())


def _confident(listing: BoxList, wanted: float | None) -> BoxList:
    every = listing.every_box()
    stated = {box.confidence for box in every if box.confidence is not None}
    if wanted is not None and not stated:
        raise DropnetError(
            f"The boxes in {listing.path} have no confidences. Leave out --min-confidence."
        )
    # A tracker has already chosen its boxes. Some programs write 0 for all, or logits.
    is_tracked = any(box.track_id for box in every)
    if wanted is None and (is_tracked or not stated or min(stated) < 0 or not max(stated)):
        return listing
    least = DEFAULT_MIN_CONFIDENCE if wanted is None else wanted
    kept = _filtered(listing, lambda box: box.confidence is None or box.confidence >= least)
    if not (count := len(kept.every_box())):
        raise DropnetError(
            f"No box in {listing.path} has a confidence of {least:g}: the highest is "
            f"{max(stated):g}. Give a lower --min-confidence."
        )
    note = (
        f"Boxes with a confidence under {least:g}, which get no record: {len(every) - count:,}. "
        "--min-confidence chooses."
    )
    return replace(kept, notes=(*kept.notes, note)) if count < len(every) else kept
