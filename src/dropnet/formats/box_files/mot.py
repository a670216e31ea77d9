"""MOTChallenge's detections, tracks and ground truth."""

import re
from contextlib import suppress
from pathlib import Path

from dropnet.formats.box_files.listed import (
    LARGEST_FRACTION,
    Boxes,
    BoxList,
    ListedBox,
    Place,
    check_thousands,
    checked,
    confidence_in,
    counted_from_one,
    number,
    read_names,
    reading,
    whole_number,
)
from dropnet.formats.tables import Row

_FORM = "A MOT line is: frame,id,left,top,width,height,..."
_FEWEST_COLUMNS = 6
_COLUMNS_WITH_CLASS = 9  # Only there is the eighth a class.
_NAMES_FILE = "labels.txt"  # as CVAT exports it
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?\d[\d.,]*([eE][-+]?\d+)?")


def is_line(cells: list[str]) -> bool:
    return len(cells) >= _FEWEST_COLUMNS and all(map(_NUMBER.fullmatch, cells[:_FEWEST_COLUMNS]))


def without_titles(rows: list[Row]) -> list[Row]:
    """Drops the words above MOT's first line, but not a header, which may mean another order."""
    first = next((index for index, row in enumerate(rows[:20]) if is_line(row.cells)), 0)
    are_titles = all(
        sum(map(bool, row.cells)) < _FEWEST_COLUMNS and not row.cells[0][:1].isdigit()
        for row in rows[:first]
    )
    return rows[first:] if are_titles else rows


def has_sizes_in_pixels(cells: list[str]) -> bool:
    """Tells a MOT line with spaces from a YOLO line, which has a fraction there."""
    with suppress(ValueError):
        sizes = (number(cell, decimal_comma=True) for cell in cells[4:6])
        return is_line(cells) and min(sizes) > LARGEST_FRACTION
    return False


def read(path: Path, rows: list[Row]) -> BoxList:
    boxes: Boxes = {}
    width, is_ground_truth, listed, ninths = 0, True, [], []
    for row in rows:
        with reading(path, f"line {row.number}", _FORM):
            cells = row.cells[: max(index for index, cell in enumerate(row.cells) if cell) + 1]
            frame, box = _frame_and_box(cells)
            width = width or len(cells)
            if len(cells) != width:
                raise ValueError(f"it has {len(cells)} values, and the first line {width}")
            ninths.append(confidence_in(cells[8]) if box.category else None)
        # A tracker writes its confidence here, and COCO's classes, where 1 is a bicycle.
        is_ground_truth &= box.category not in (None, "0") and box.confidence in (0, 1)
        listed.append((frame, box))
    # BoxMOT writes 1 there, as ground truth does, and its confidence in place of the visibility.
    stated = [ninth for ninth in ninths if ninth is not None]
    is_boxmot = not is_ground_truth and all(box.confidence == 1 for _, box in listed)
    is_boxmot = is_boxmot and bool(stated) and all(0 <= ninth <= 1 for ninth in stated)
    for (frame, box), ninth in zip(listed, ninths, strict=True):
        own = box._replace(confidence=ninth) if is_boxmot else box
        boxes.setdefault(Place(frame=frame), []).append(own)
    check_thousands(path, rows, range(2, 6))
    note = f"{path} has a frame 0, so its frames are taken to count from 0, and not from MOT's 1."
    boxes, notes = counted_from_one(boxes), (note,) if Place(frame=0) in boxes else ()
    if not is_ground_truth:
        return BoxList(path, boxes, notes=notes)
    # In ground truth, the seventh value says whether a box counts in the challenge's metrics.
    boxes = {at: [box._replace(confidence=None) for box in found] for at, found in boxes.items()}
    names = read_names(path.with_name(_NAMES_FILE), first=1)
    return BoxList(path, boxes, names or {"1": "pedestrian"}, notes=notes)


def _frame_and_box(cells: list[str]) -> tuple[int, ListedBox]:
    if len(cells) < _FEWEST_COLUMNS:
        raise ValueError(f"it has {len(cells)} values")
    frame, track = map(whole_number, cells[:2])
    if frame < 0:
        raise ValueError(f"there is no frame {frame}")
    left, top, width, height = (number(cell, decimal_comma=True) for cell in cells[2:6])
    x, y = left - 1, top - 1  # MOT's first pixel is (1, 1).
    category = whole_number(cells[7]) if len(cells) == _COLUMNS_WITH_CLASS else -1
    track_id = str(track) if track >= 0 else None
    return frame, ListedBox(
        checked(x, y, x + width, y + height),
        category=str(category) if category >= 0 else None,
        box_id=track_id,
        track_id=track_id,
        confidence=confidence_in("".join(cells[6:7])),
    )
