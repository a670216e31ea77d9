"""Tells which video a frame is from. A tracker starts counting again in each one."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

_RECORDING = "video|vid|clip|sequence|seq|recording|camera|cam"
# The heading of a column that names it, in lower case.
RECORDING_HEADING = f"({_RECORDING})_?(id|name|no|number|file|path)?"
_IN_NAME = re.compile(rf"(?<![a-z])({_RECORDING})[-_ ]?(\d+|[a-z](?![a-z]))")
# The folder of one part of a split, or of one frame, holds only a piece of a video.
_PIECE = re.compile(r"train(ing)?|val(id(ation)?)?|dev|test(ing)?|frame.?\d+", re.IGNORECASE)
# The name of a series, and a frame's number or time: north0001, ch01_0001 or door_12-30-05.
_NUMBERED = re.compile(r"(.*[^\W\d_](?:\d*(?=[-_ ]))?)[-_ ]*(\d[-\d_ .]{2,})")


def recordings_of(images: Sequence[Path], stated: Sequence[str] = ()) -> list[str]:
    """Names each image's video: as a table's columns have `stated`, or else by the image's folder
    and any camera or video in its file's name.
    """
    if any(stated):
        return [name or "no video" for name in stated]

    @cache
    def home(folder: Path) -> Path:
        is_piece = _PIECE.fullmatch(folder.name)
        return home(folder.parent) if is_piece else Path(os.path.realpath(folder))

    named = (_IN_NAME.search(image.name.lower()) for image in images)
    pairs = zip(images, named, strict=True)
    return [str(home(image.parent) / (name[0] if name else "")) for image, name in pairs]


def series_of(frames: Sequence[Path]) -> list[str]:
    """Names each frame's video, if the numbers in the names show that a folder holds several.

    A video has each frame once, so `north_001.jpg` and `south_001.jpg` are from two. If no number
    repeats like that, all names are empty.
    """
    places = recordings_of(frames)
    found = (_NUMBERED.fullmatch(frame.stem) for frame in frames)
    names = [name.groups() if name else ("", "") for name in found]
    first: dict[tuple[str, str], str] = {}
    mixed = {
        place
        for place, (series, number) in zip(places, names, strict=True)
        if first.setdefault((place, number), series) != series
    }
    if not mixed:
        return [""] * len(frames)
    root = os.path.commonpath(places)
    return [
        Path(os.path.relpath(place, root), series if place in mixed else "").as_posix()
        for place, (series, _) in zip(places, names, strict=True)
    ]
