"""Pictures that are no crop, of kinds that a folder of photographs lacks."""

import string

import cv2
import numpy as np
from numpy.random import Generator

from dropnet.arrays import Crops, Pixels

_PHOTOS_PER_DRAWN = 4


def with_drawn(photos: Crops, crops: Crops, seed: int) -> Crops:
    """The photos, and then textures, pages, and scenes with small `crops` in them."""
    draws = np.random.default_rng(seed)
    drawn = []
    for photo in photos[::_PHOTOS_PER_DRAWN]:
        kind = draws.random()
        if kind < 0.5:
            drawn.append(_scene(np.array(photo), crops, draws))
        else:
            drawn.append((_texture if kind < 0.75 else _page)(photo, draws))
    return np.stack([*photos, *drawn]) if drawn else photos


def _scene(photo: Pixels, crops: Crops, draws: Generator) -> Pixels:
    height, width, _ = photo.shape
    for row in draws.integers(len(crops), size=draws.integers(1, 12)):
        share = draws.uniform(0.12, 0.35)
        tall, wide = max(int(share * height), 1), max(int(share * width / 2), 1)
        top, left = draws.integers([height - tall, width - wide])
        small = cv2.resize(crops[row], (wide, tall), interpolation=cv2.INTER_AREA)
        photo[top : top + tall, left : left + wide] = small
    return photo


def _texture(like: Pixels, draws: Generator) -> Pixels:
    """From a smooth gradient to pure noise."""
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
