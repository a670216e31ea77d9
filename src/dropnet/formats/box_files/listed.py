"""What every reader of box files returns, and the steps that they share."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from dropnet.errors import DropnetError, ImageError
from dropnet.files import read_text, sha256
from dropnet.formats.image_search import path_in
from dropnet.formats.tables import NO_VALUE, Row, names_somebody
from dropnet.images import SUFFIXES
from dropnet.images.boxes import CLASS_NAMES, Box

Corners = tuple[float, float, float, float]
Attributes = tuple[tuple[str, str], ...]  # names and values, as a labelling tool has them

LARGEST_FRACTION = 2  # A box may reach past the edge. Anything larger is in pixels.
_PERHAPS_THOUSANDS = re.compile(r"-?(1\d|[1-9])[.,]\d{3}")
_IMAGE_ENDS = tuple(SUFFIXES)
_NO_VALUE = NO_VALUE | {"none"}  # In a label table, that word means no.
# Labelling tools put these among a box's attributes, though they describe the box itself.
_TOOL_ATTRIBUTES = ("occluded", "rotation", "keyframe", "outside", "track_id", "score")


class Place(NamedTuple):
    """How a file refers to a picture: by name, as a frame of a named video, or by frame alone."""

    name: str = ""
    frame: int | None = None  # from 1

    def __str__(self) -> str:
        frame = f"frame {self.frame}" if self.frame is not None else ""
        return " of ".join(filter(None, (frame, self.name and repr(self.name))))


class ListedBox(NamedTuple):
    """A box as its file has it."""

    corners: Corners
    in_shares: bool = False  # in fractions of the image's width and height, and not in pixels
    image_size: tuple[int, int] | None = None  # the width and height that it was drawn on
    category: str | None = None
    box_id: str | None = None
    track_id: str | None = None
    confidence: float | None = None
    attributes: Attributes = ()
    recording: str = ""  # the camera or video in which `track_id` counts, if the file says

    def placed(self, width: int, height: int) -> Box:
        """Returns the box in the pixels of an image of this size. Raises `ImageError`."""
        if self.image_size not in (None, (width, height)):
            raise ImageError(
                "wrong_image_size",
                "The box is for an image of {} x {} pixels".format(*self.image_size)
                + f", but upright this one has {width} x {height}.",
            )
        x1, y1, x2, y2 = self.corners
        across, down = (width, height) if self.in_shares else (1, 1)
        return Box.nearest(x1 * across, y1 * down, x2 * across, y2 * down)


Boxes = dict[Place, list[ListedBox]]


@dataclass(frozen=True)
class BoxList:
    path: Path
    boxes: Boxes  # A picture that is known to have no box has an empty list.
    category_names: dict[str, str] = field(default_factory=dict)
    stems: bool = False  # whether the names lack their images' suffixes
    image_labels: dict[str, Attributes] = field(default_factory=dict)  # of whole images, by name
    subsets: dict[str, str] = field(default_factory=dict)  # such as `train`, by an image's name
    left_out: dict[str, int] = field(default_factory=dict)  # boxes, by the name of their class
    notes: tuple[str, ...] = ()  # what the user should know about how the file was read

    def every_box(self) -> list[ListedBox]:
        return [box for boxes in self.boxes.values() for box in boxes]

    def class_of(self, box: ListedBox) -> str:
        return self.category_names.get(box.category or "", box.category or "")

    @property
    def fingerprint(self) -> str:
        """A hash of the boxes, which progress files store."""
        named = {f"{name}{frame or ''}": b for (name, frame), b in self.boxes.items() if b}
        lists = (f"{name!r}: [{', '.join(map(_hashed_text, b))}]" for name, b in named.items())
        return sha256(f"{{{', '.join(lists)}}}".encode())


def _hashed_text(box: ListedBox) -> str:
    """Stored jobs resume only while this text stays the same, whatever the fields are called."""
    text = f"corners={box.corners!r}, in_shares={box.in_shares!r}, image_size={box.image_size!r}"
    text += f", category={box.category!r}, box_id={box.box_id!r}"
    if (box.track_id, box.confidence, box.attributes) != (None, None, ()):
        text += f", track_id={box.track_id!r}, confidence={box.confidence!r}"
        text += f", attributes={box.attributes!r}"
    return f"ListedBox({text})"


def is_image_name(name: str) -> bool:
    return path_in(name).lower().endswith(_IMAGE_ENDS)


def names_subject(class_name: str, subject: str) -> bool:
    """Whether this is what detectors and data sets call a person, or a face."""
    name = unicodedata.normalize("NFKC", class_name).lower().strip(" .").removesuffix("s")
    return name in CLASS_NAMES[subject]


def checked(x1: float, y1: float, x2: float, y2: float) -> Corners:
    """Raises `ValueError` for corners that are no positions now, and not once the job runs."""
    Box.nearest(x1, y1, x2, y2)
    return x1, y1, x2, y2


def around_centre(x: float, y: float, width: float, height: float) -> Corners:
    return checked(x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def enclosing(coordinates: Sequence[float]) -> Corners:
    """Returns the box around the points x, y, x, y, ..."""
    xs, ys = coordinates[::2], coordinates[1::2]
    for x, y in zip(xs, ys, strict=True):
        checked(x, y, x, y)
    return min(xs), min(ys), max(xs), max(ys)


def image_size(width: float | None, height: float | None) -> tuple[int, int] | None:
    return (round(width), round(height)) if width and height else None


def number(cell: str, *, decimal_comma: bool = False) -> float:
    text = unicodedata.normalize("NFKC", cell.replace(",", ".") if decimal_comma else cell)
    try:
        return float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise ValueError(f"{cell!r} is not a number like 12 or 12.5") from None


def check_thousands(path: Path, rows: Sequence[Row], columns: Sequence[int]) -> None:
    """Refuses 1.050 or 1,050, unless another number shows that its mark is a decimal one."""
    cells = [(row.number, row.cells[i]) for row in rows for i in columns if i < len(row.cells)]
    for mark in ".,":
        marked = [(line, cell) for line, cell in cells if mark in cell]
        if all(_PERHAPS_THOUSANDS.fullmatch(cell) for _, cell in marked):
            for line, cell in marked[-1:]:
                raise DropnetError(
                    f"{path}, line {line}: {cell!r} could be {cell.replace(mark, '')} pixels, or "
                    f"about {round(number(cell, decimal_comma=True))}. Save the numbers without "
                    "separators for thousands, and not with three decimals."
                )


def whole_number(cell: str) -> int:
    if not number(cell).is_integer():
        raise ValueError(f"{cell!r} is not a whole number")
    return int(number(cell))


def id_in(cell: object) -> str | None:
    """Returns a class or an id in one spelling. A blank or a tracker's -1 is none."""
    text = str(cell).strip()
    whole, _, decimals = text.replace(",", ".").replace("\N{MINUS SIGN}", "-").partition(".")
    if whole.removeprefix("-").isdecimal() and not decimals.strip("0"):
        text = whole
    return None if text.lower() in (*_NO_VALUE, "-1") else text


def track_in(cell: object) -> str | None:
    track = id_in(cell)
    return track if track and names_somebody(track) else None


def confidence_in(cell: object) -> float | None:
    text = str(cell).strip()
    if text.lower() in _NO_VALUE:
        return None
    value = number(text.removesuffix("%"), decimal_comma=True) / (100 if "%" in text else 1)
    if not abs(value) < 1e9:
        raise ValueError(f"{text!r} is no confidence")
    return None if value == -1 else value


def own_attributes(attributes: Mapping[str, object]) -> Attributes:
    """Returns those that the user defined, as text."""
    own = ((name, value) for name, value in attributes.items() if name not in _TOOL_ATTRIBUTES)
    return tuple((name, cell_text(value)) for name, value in own)


def cell_text(value: object) -> str:
    """Writes a JSON value as a table's cell would hold it."""
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return msgspec.json.encode(value).decode()


def counted_from_one(boxes: Boxes, first: int = 1) -> Boxes:
    """Renumbers the frames if they count from 0, as `first` says or a frame 0 shows."""
    if first and not any(place.frame == 0 for place in boxes):
        return boxes
    return {
        place if place.frame is None else Place(place.name, place.frame + 1): listed
        for place, listed in boxes.items()
    }


def read_names(path: Path, first: int) -> dict[str, str]:
    """Returns class names by number, from a file with one in each line, if there is one."""
    lines = read_text(path).splitlines() if path.is_file() else []
    return {str(n): name.strip() for n, name in enumerate(lines, start=first) if name.strip()}


@contextmanager
def reading(path: Path, place: str, advice: str = "Correct or remove it.") -> Iterator[None]:
    """Turns a wrong value into an error that says where it is."""
    try:
        yield
    except (ValueError, OverflowError, msgspec.ValidationError) as error:
        raise DropnetError(f"{path}, {place}: {error}. {advice}") from error
