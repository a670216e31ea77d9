"""YOLO's labels: a text file for each image or frame, with boxes, outlines or poses."""

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from dropnet.errors import DropnetError
from dropnet.files import read_text
from dropnet.formats.box_files.listed import (
    LARGEST_FRACTION,
    Boxes,
    BoxList,
    ListedBox,
    Place,
    around_centre,
    confidence_in,
    enclosing,
    is_image_name,
    number,
    read_names,
    reading,
    whole_number,
)

_FORM = "A YOLO line is: class x_centre y_centre width height, in fractions of the image."
_NAME_LISTS = ("classes.txt", "*.names", "_darknet.labels")
_OTHER_TEXTS = ("._", "readme", "license", "licence")
_EXPORT_FOLDERS = ("labels", "train", "val", "valid", "validation", "test", "obj_")
_BOX = 4
# How many values follow a pose's box: 17 points of a body or 5 of a face, with visibility or not.
_COMMON_POSES = (51, 34, 15, 10)


class _Line(NamedTuple):
    file: Path
    number: int
    category: str
    values: list[float]
    ends_in_digits: bool  # as an id does, but also a confidence or an edge of exactly 1


def read(path: Path) -> BoxList:
    """`path` is an export's root, a folder of label files, or one of them."""
    folder = path if path.is_dir() else path.parent
    files = filter(_is_label_file, sorted(path.rglob("*.txt"))) if path.is_dir() else [path]
    by_file = {file: list(_lines(file)) for file in files}
    lines = [line for found in by_file.values() for line in found]
    names, pose = _description(folder)
    pose = pose or _pose_length(lines)
    tracked = _are_tracked(lines, pose)
    boxes: Boxes = {}
    for file, found in by_file.items():
        # An image lies where its labels do, but under `images`.
        parts = file.relative_to(folder).with_suffix("").parts
        name = Path(*("images" if part == "labels" else part for part in parts[:-1]), parts[-1])
        boxes[Place(str(name))] = [_box(line, pose, tracked) for line in found]
    return BoxList(path, boxes, names, stems=True)


def _is_label_file(file: Path) -> bool:
    return file.name not in _NAME_LISTS and not file.name.lower().startswith(_OTHER_TEXTS)


def _lines(file: Path) -> Iterator[_Line]:
    for line_number, line in enumerate(read_text(file).splitlines(), start=1):
        if line_number == 1 and is_image_name(line.strip()):  # an export's list of its images
            return
        if cells := line.split():
            with reading(file, f"line {line_number}", _FORM):
                if len(cells) <= _BOX:
                    raise ValueError(f"it has {len(cells)} values")
                category, values = str(whole_number(cells[0])), list(map(number, cells[1:]))
            is_whole = cells[-1].isdecimal() or (values[-1] > 2 and values[-1].is_integer())
            yield _Line(file, line_number, category, values, is_whole)


def _description(folder: Path) -> tuple[dict[str, str], int]:
    """Returns the class names and the length of a pose, from the folder or its export's root."""
    places = [folder.resolve()]
    while places[-1].name.lower().startswith(_EXPORT_FOLDERS):
        places.append(places[-1].parent)
    for place in places:
        lists = (file for pattern in _NAME_LISTS for file in sorted(place.glob(pattern)))
        names = next(filter(None, (read_names(file, first=0) for file in lists)), {})
        stated = [
            found for file in sorted(place.glob("*.[yY]*[mM][lL]")) if (found := _data_yaml(file))
        ]
        if not names and any(found != stated[0] for found in stated):
            raise DropnetError(f"The YAML files in {place} name different classes. Keep one.")
        if names or stated:
            return names or stated[0][0], stated[0][1] if stated else 0
    return {}, 0


def _data_yaml(file: Path) -> tuple[dict[str, str], int] | None:
    """None for a YAML file that names no classes."""
    import yaml  # Here, since every job with boxes imports this module.

    try:
        settings = yaml.load(read_text(file), yaml.BaseLoader)  # It gives text alone: `no` stays.
        if not isinstance(settings, dict) or "names" not in settings:
            return None
        names = settings["names"]
        pairs = list(enumerate(names) if isinstance(names, list) else names.items())
        pose = math.prod(map(int, settings.get("kpt_shape", [0])))
        return {str(key): name.strip() for key, name in pairs}, max(pose, 0)
    except (yaml.YAMLError, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise DropnetError(f"{file} is no valid description of a YOLO data set: {error}") from error


def _pose_length(lines: list[_Line]) -> int:
    """Returns how many values of keypoints follow each box, or 0 if these are no poses.

    Poses all have one length, and outlines do not. A few lines tell too little by their lengths,
    but a pose that is read as an outline zigzags.
    """
    spare = {len(line.values) - _BOX for line in lines}
    length = next((n for n in _COMMON_POSES if spare <= {n, n + 1, n + 2}), 0)
    if length and ((len(lines) >= 3 and len(spare) == 1) or all(map(_zigzags, lines))):
        return length
    # Labels of any other skeleton show themselves by a visibility of 0, 1 or 2 after each point.
    flags = (flag for line in lines for flag in line.values[_BOX + 2 :: 3])
    is_triples = len(spare) == 1 and min(spare) % 3 == 0 and all(f in (0, 1, 2) for f in flags)
    return min(spare) if is_triples else 0


def _zigzags(line: _Line) -> bool:
    xs, ys = line.values[:-2:2], line.values[1:-2:2]
    points = list(zip(xs, ys, strict=False))
    path = sum(math.dist(*step) for step in pairwise([*points, points[0]]))
    return path > 1.5 * 2 * (max(xs) - min(xs) + max(ys) - min(ys))


def _are_tracked(lines: list[_Line], pose: int) -> bool:
    """Whether the whole numbers at the ends of lines are track ids."""
    longer = [line for line in lines if len(line.values) > _BOX + pose]
    ids = [(line.file, line.values[-1]) for line in longer if line.ends_in_digits]
    if any(track > 1 for _, track in ids):
        return True
    # A 0 or a 1 is an id only if each line has one, and no picture has it twice.
    is_one_outline = len(longer) == 1 and not pose and len(longer[0].values) in range(8, 10**6, 2)
    return len(set(ids)) == len(longer) and not is_one_outline


def _box(line: _Line, pose: int, tracked: bool) -> ListedBox:
    values, track = line.values, None
    with reading(line.file, f"line {line.number}", _FORM):
        if tracked and line.ends_in_digits and len(values) > _BOX + pose:
            values, track = values[:-1], str(int(values[-1]))
        elif len(values) == _BOX + pose + 2 and values[-1] == -1:  # not tracked yet
            values = values[:-1]
        is_outline = not pose and len(values) > _BOX + 1
        length = len(values) // 2 * 2 if is_outline else _BOX + pose
        if not length <= len(values) <= length + 1:
            raise ValueError(f"it has {len(line.values) + 1} values, and a pose has {length + 1}")
        shape = values[: length if is_outline else _BOX]
        if max(shape) > LARGEST_FRACTION:
            raise ValueError(f"{max(shape):g} looks like pixels")
        return ListedBox(
            enclosing(shape) if is_outline else around_centre(*shape),
            in_shares=True,
            category=line.category,
            box_id=track,
            track_id=track,
            confidence=confidence_in(values[length]) if values[length:] else None,
        )
