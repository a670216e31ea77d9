"""Pictures without labels: crops for a teacher to label, and negatives, which are no crop."""

import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from dropnet.arrays import InputSize, Pixels
from dropnet.data.labelled import DataSet, LabelledCrops
from dropnet.errors import DropnetError
from dropnet.files import write_atomically
from dropnet.images import load_crop
from dropnet.images.walk import ImageWalk
from dropnet.model.spec import CROP_ATTRIBUTE

MAX_NEGATIVES_OF_A_FOLDER = 8_000
_PHOTOS_PER_SYNTHETIC = 8
_SYNTHETIC_WITHOUT_PHOTOS = 300

Folders = tuple[tuple[Path, ...], ...]  # the pictures of each folder


def find_pictures(
    unlabelled: Sequence[Path], negatives: Sequence[Path], labelled: Sequence[Path]
) -> tuple[Folders, Folders]:
    """Returns the pictures in both kinds of folder, each file once."""
    if not unlabelled and not negatives:
        return (), ()
    # A labelled file is never unlabelled too, or the student would train on its validation crops.
    crops = {path.resolve() for path in labelled}
    more_crops = tuple(_new_among(_images(folder), crops) for folder in unlabelled)
    others = [_evenly(_images(folder), MAX_NEGATIVES_OF_A_FOLDER) for folder in negatives]
    if crop := next((path for path in flat(others) if path.resolve() in crops), None):
        raise DropnetError(
            f"{crop} is given as a crop, and also under --others. Keep the pictures that are "
            "no crop in a folder of their own."
        )
    return more_crops, tuple(_new_among(paths, crops) for paths in others)


def without_negatives(data: DataSet) -> tuple[DataSet, list[Path]]:
    """Takes a column `is_crop` out of a set, and with it the pictures that it calls no crop."""
    negatives: list[Path] = []

    def crops_in(part: LabelledCrops) -> LabelledCrops:
        part = part.spelled_as([CROP_ATTRIBUTE])
        if CROP_ATTRIBUTE not in part.vocabulary.attributes:
            return part
        is_negative = part.labels_for([CROP_ATTRIBUTE])[:, 0] == 0
        negatives.extend(compress(part.paths, is_negative))
        names = [name for name in part.vocabulary.attributes if name != CROP_ATTRIBUTE]
        if not names:
            raise DropnetError(f"{data.name} labels nothing but {CROP_ATTRIBUTE}. Use --others.")
        return part.take(np.flatnonzero(~is_negative)).only(names)

    validation = data.validation and crops_in(data.validation)
    return replace(data, train=crops_in(data.train), validation=validation), negatives


def flat(folders: Sequence[Sequence[Path]]) -> list[Path]:
    return [path for paths in folders for path in paths]


def _images(folder: Path) -> list[Path]:
    if not (paths := [Path(name) for name in ImageWalk([folder])]):
        raise DropnetError(f"{folder} holds no image.")
    return paths


def _new_among(paths: Sequence[Path], known: set[Path]) -> tuple[Path, ...]:
    """Returns the files that are not yet known, and adds them to `known`."""
    new = {real: path for path in paths if (real := path.resolve()) not in known}
    known.update(new)
    return tuple(new.values())


def _evenly(paths: list[Path], most: int) -> list[Path]:
    count = min(len(paths), most)
    return [paths[step * len(paths) // count] for step in range(count)]


def synthetic_negatives(
    photos: Sequence[Path], crops: Sequence[Path], size: InputSize, folder: Path
) -> Iterator[Path]:
    """Draws kinds of picture that a folder of photos lacks: crowds, textures and pages of text."""
    folder.mkdir(parents=True, exist_ok=True)
    without_photo = [None] * (_SYNTHETIC_WITHOUT_PHOTOS - len(photos))
    sources = [*photos[::_PHOTOS_PER_SYNTHETIC], *without_photo]
    for number, source in enumerate(sources):
        file = folder / f"{number}.png"
        with suppress(DropnetError):  # Decoding the run's pictures names all unreadable ones.
            if not file.exists():
                drawn = _synthetic(number, source, crops, size)
                write_atomically(file, cv2.imencode(".png", drawn[:, :, ::-1])[1].tobytes())
            yield file


def _synthetic(number: int, source: Path | None, crops: Sequence[Path], size: InputSize) -> Pixels:
    draws, blank = np.random.default_rng(number), np.zeros((size.height, size.width, 3), np.uint8)
    photo = np.array(load_crop(source, size)) if source else _texture(blank, draws)
    if draws.random() < 0.4:
        return _crowd(photo, crops, draws)
    return (_texture, _page)[number % 2](photo, draws)


def _crowd(photo: Pixels, crops: Sequence[Path], draws: Generator) -> Pixels:
    height, width, _ = photo.shape
    for row in draws.integers(len(crops), size=draws.integers(1, 12)):
        scale = draws.uniform(0.12, 0.35)
        tall, wide = max(int(scale * height), 1), max(int(scale * width / 2), 1)
        top, left = draws.integers([height - tall, width - wide])
        photo[top : top + tall, left : left + wide] = load_crop(crops[row], InputSize(tall, wide))
    return photo


def _texture(like: Pixels, draws: Generator) -> Pixels:
    """Draws anything from a smooth gradient to pure noise."""
    height, width, _ = like.shape
    cells = int(2 ** draws.uniform(1, np.log2(height)))
    spread = draws.normal(0, 2 ** draws.uniform(1, 6.5), (cells, cells, draws.choice([1, 3])))
    coarse = (draws.uniform(0, 255, 3) + spread).clip(0, 255).astype(np.uint8)
    return np.asarray(cv2.resize(coarse, (width, height)), np.uint8)


def _page(like: Pixels, draws: Generator) -> Pixels:
    height, width, _ = like.shape
    page = np.full((400, 400, 3), draws.choice([255, 240, 30]), np.uint8)
    for _ in range(draws.integers(1, 5)):
        corners, colour = draws.integers(400, size=(2, 2)).tolist(), draws.uniform(0, 255, 3)
        cv2.rectangle(page, corners[0], corners[1], colour.tolist(), int(draws.choice([-1, 3])))
    line, ink = int(draws.integers(14, 80)), [int(draws.choice([0, 200]))] * 3
    for y in range(line, int(draws.integers(line, 400)), line):
        words = "".join(draws.choice(list(string.ascii_letters + " " * 12), 50))
        cv2.putText(page, words, (10, y), cv2.FONT_HERSHEY_SIMPLEX, line / 40, ink)
    return np.asarray(cv2.resize(page, (width, height), interpolation=cv2.INTER_AREA), np.uint8)
