"""Writes results for other programs: as XMP sidecars, as COCO, or as crops.

Each writer's `add` takes a file, its name under an output folder, and its scored records, whose
`model` holds their subject.
"""

import csv
import io
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from PIL import ExifTags, Image, IptcImagePlugin

from dropnet.data.table.grid import credit_row
from dropnet.errors import DropnetError, ImageError
from dropnet.files import path_text, write_atomically
from dropnet.formats.tables import as_text
from dropnet.images import SUFFIXES, VIDEO_SUFFIXES, count_pixels, is_video
from dropnet.model.spec import CROP_ATTRIBUTE, SUBJECTS, DataSource
from dropnet.model_folder import ModelFolder
from dropnet.record_crops import as_jpeg, crops_of
from dropnet.results import Result
from dropnet.search.block import decisions_of
from dropnet.search.people import track_of
from dropnet.search.xmp import BLANK, Packet
from dropnet.tagging.journal import read_models
from dropnet.tagging.layout import ModelInfo

_NO_XMP = (SyntaxError, LookupError, ValueError, RecursionError)
_IPTC_KEYWORDS = (2, 25)
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


def write_new(path: Path, content: bytes) -> None:
    """Never replaces a file, since the user may have corrected it."""
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    elif not path.is_file() or path.read_bytes() != content:
        raise DropnetError(f"{path} exists already. Move it away, or choose another output.")


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def subject_in(results: Path, attributes: tuple[str, ...]) -> str:
    """What a record with these attributes shows, by the job's models or else the shipped ones."""
    for models in ([model.path for model in read_models(results)], ["pedestrian", "face"]):
        subjects = set()
        for model in models:
            with suppress(DropnetError):
                spec = ModelFolder.open(model).spec
                subjects |= {spec.subject} if {*attributes} <= {*spec.attributes} else set()
        if len(subjects) == 1 and (subject := subjects.pop()):
            return subject
    raise DropnetError(f"{results} does not tell what it shows. Add --subject person or face.")


class _Photo(NamedTuple):
    size: tuple[int, int]  # upright, as records have it
    orientation: int  # EXIF's
    packet: Packet  # the XMP inside it

    @classmethod
    def of(cls, path: Path) -> "_Photo":
        packet = Packet(BLANK)
        if is_video(path.name):
            return cls((0, 0), 1, packet)
        count_pixels(content := path.read_bytes())  # It refuses the formats that we do not read.
        with Image.open(io.BytesIO(content)) as image:
            orientation, size = 1, image.size
            with suppress(SyntaxError):
                orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            if orientation in _SIDEWAYS and image.format != "TIFF":  # TIFF opens upright.
                size = size[::-1]
            with suppress(*_NO_XMP):
                packet = Packet(image.info["xmp"].rstrip(b"\0"))
            packet.remove("tiff:Orientation")  # In a sidecar, a stale one would turn the picture.
            with suppress(*_NO_XMP, OSError):
                words = (IptcImagePlugin.getiptcinfo(image) or {})[_IPTC_KEYWORDS]
                texts = map(_iptc_text, [words] if isinstance(words, bytes) else words)
                packet.set_words("dc:subject", packet.words("dc:subject") or list(texts))
            return cls(size, image.info.get("original_orientation") or orientation, packet)

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation in _SIDEWAYS else self.size

    def box(self, record: Result) -> list[int]:
        """Its box in the picture as a viewer shows it, which `--rotate` did not turn."""
        turns = (record.rotate or 0) // 90
        width, height = self.size[::-1] if turns % 2 else self.size
        x1, y1, x2, y2 = record.box or (0, 0, width, height)
        if x2 > width or y2 > height:
            raise DropnetError("A box lies outside it, so it has changed. Tag it again.")
        for _ in range(turns):
            x1, y1, x2, y2, width, height = y1, width - x2, y2, width - x1, height, width
        return [x1, y1, x2, y2]

    def check(self, records: Iterable[Result]) -> None:
        for record in records if any(self.size) else ():  # A video's size is not read.
            self.box(record)

    def area(self, record: Result) -> list[float]:
        """MWG's centre, width and height, as shares of the picture before EXIF's rotation."""
        x1, y1, x2, y2 = (a / side for a, side in zip(self.box(record), self.size * 2, strict=True))
        x, y, w, h = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
        x = 1 - x if self.orientation in (2, 3, 6, 7) else x
        y = 1 - y if self.orientation in (3, 4, 7, 8) else y
        return [y, x, h, w] if self.orientation in _SIDEWAYS else [x, y, w, h]


def _iptc_text(word: bytes) -> str:
    with suppress(UnicodeError):
        return word.decode()
    return word.decode("latin-1")


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for file in folder.iterdir():
        if file.suffix.lower() != ".xmp":
            files[file.stem].append(file)
    return files


class Sidecars:
    """`subjects` are those whose earlier entries are replaced."""

    def __init__(self, out: Path | None, subjects: set[str]) -> None:
        self._out, self._subjects, self._by_stem = out, subjects, lru_cache(8)(_by_stem)

    def add(self, photo: Path, name: Path, records: list[Result]) -> None:
        names = [f"{stem}.{end}" for stem in (photo.name, photo.stem) for end in ("xmp", "XMP")]
        sidecar = Path(f"{self._out / name if self._out else photo}.xmp")
        earlier = next(filter(Path.exists, [sidecar, *map(photo.with_name, names)]), None)
        # Lightroom's a.xmp may belong to a.cr2, which shows the same, or to a.png, which need not.
        is_short = earlier is not None and earlier.stem == photo.stem
        others = {*self._by_stem(photo.parent)[photo.stem]} - {photo} if is_short else set()
        if any(other.suffix.lower() in (*SUFFIXES, *VIDEO_SUFFIXES) for other in others):
            earlier = None
        if not (records or earlier):
            return
        if earlier and not (self._out or others):
            sidecar = earlier
        about = _Photo.of(photo)
        about.check(records)
        last = {r.track.id if r.track else -number: r for number, r in enumerate(records, 1)}
        try:
            # digiKam ignores the XMP inside a photograph with a sidecar, so a new one copies it.
            packet = Packet(earlier.read_bytes() if earlier else bytes(about.packet))
            before = bytes(packet)
            tags = [(str(record.model), tag) for record in last.values() for tag in record.tags]
            packet.set_keywords(tags, self._subjects, about.packet)
            if "face" in self._subjects and not is_video(photo.name):
                faces = [(about.area(r), r.tags) for r in records if r.box and r.model == "face"]
                packet.set_faces(faces, about.stored_size, about.packet)
        except _NO_XMP as error:
            raise DropnetError(f"{earlier} cannot be read as XMP ({error}).") from error
        if bytes(packet) != before or (records and earlier not in (None, sidecar)):
            if sidecar.exists() and not os.access(sidecar, os.W_OK):
                raise DropnetError(f"{sidecar} is read-only.")
            sidecar.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(sidecar.resolve(), bytes(packet))


class Coco:
    """COCO with the `attributes` that CVAT adds to it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._images: list[object] = []
        self._boxes: list[msgspec.Raw] = []

    def add(self, photo: Path, name: Path, records: list[Result]) -> None:
        if is_video(photo.name):
            if not records:
                return
            raise DropnetError("COCO lists only images. For a video, use --to crops.")
        about = _Photo.of(photo)
        boxes, (width, height) = list(map(about.box, records)), about.size
        image = {"id": len(self._images) + 1, "file_name": path_text(name.as_posix())}
        self._images.append(image | {"width": width, "height": height})
        for record, (x1, y1, x2, y2) in zip(records, boxes, strict=True):
            box = {
                "id": len(self._boxes) + 1,
                "image_id": image["id"],
                "category_id": SUBJECTS.index(str(record.model)) + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
                "attributes": _labels(record),
            }
            extras = {"score": record.confidence, "track_id": record.track and record.track.id}
            box |= {key: value for key, value in extras.items() if value is not None}
            self._boxes.append(msgspec.Raw(msgspec.json.encode(box)))

    def write(self) -> None:
        kinds = [{"id": number, "name": name} for number, name in enumerate(SUBJECTS, 1)]
        document = {"images": self._images, "annotations": self._boxes, "categories": kinds}
        write_new(self._path, msgspec.json.encode(document))


class Crops:
    """A JPEG file for each record, and a label table for each model's attributes."""

    def __init__(self, folder: Path, models: Sequence[ModelInfo]) -> None:
        self._folder, self._models = folder, models
        self._tables: dict[tuple[str, ...], list[tuple[bytes, int | None]]] = {}
        self._people: dict[object, int] = {}  # a number for each track

    def add(self, photo: Path, name: Path, records: list[Result]) -> None:
        if records:
            _Photo.of(photo).check(records)
        for index, crop in crops_of([replace(record, source=str(photo)) for record in records]):
            if isinstance(crop, ImageError):
                raise crop
            record, person = records[index], None
            file, labels = f"{name.as_posix()}.{index + 1}.jpg", _labels(record)
            write_new(self._folder / file, as_jpeg(crop))
            cells = ("" if yes is None else int(yes) for yes in labels.values())
            row = csv_bytes([[as_text(path_text(file), guard="./"), *cells]])
            if track := track_of(record):
                person = self._people.setdefault(track, len(self._people) + 1)
            self._tables.setdefault(tuple(labels), []).append((row, person))

    def write(self) -> None:
        for number, (names, rows) in enumerate(self._tables.items(), 1):
            table = self._folder / ("labels.csv" if number == 1 else f"labels-{number}.csv")
            header, lines = ["image", *map(as_text, names)], [row for row, _ in rows]
            if any(person for _, person in rows):  # Training must keep a track's crops together.
                header.insert(0, "identity")
                lines = [f"{person or ''},".encode() + row for row, person in rows]
            credit = map(as_text, credit_row(self._source(names)))
            write_new(table, b"".join([csv_bytes([credit, header]), *lines]))

    def _source(self, names: Sequence[str]) -> DataSource:
        """Says that the labels are a model's, and passes on its terms."""
        model = next((each for each in self._models if {*names} <= {*each.attributes}), None)
        name, terms = model.name if model else "a dropnet model", "Those of the model"
        with suppress(DropnetError):
            terms = ModelFolder.open(model.path).spec.terms.removesuffix(".") if model else terms
        return DataSource("Tagged crops", "Their owner", terms, labelled_by=name)


def _labels(record: Result) -> dict[str, bool | None]:
    return {name: yes for name, yes in decisions_of(record).items() if name != CROP_ATTRIBUTE}
