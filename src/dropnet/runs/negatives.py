"""Outlier exposure: negative pictures, which are no crop, train the output `is_crop`."""

import math
import string
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from msgspec.structs import replace
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from dropnet.arrays import InputSize, Pixels
from dropnet.files import write_atomically
from dropnet.images import load_crop
from dropnet.train.losses.base import Criterion
from dropnet.train.network import Outputs
from dropnet.train.pictures import Pictures
from dropnet.train.terms import Draw, LossTerm
from dropnet.train.views import framed

_CROPS_PER_NEGATIVE = 10  # in a batch
_PHOTOS_PER_SYNTHETIC = 8


class NegativesTerm(LossTerm):
    """Balanced cross-entropy on the last output. The other terms' views are its positives."""

    def __init__(self, criterion: Criterion, pictures: Pictures) -> None:
        super().__init__()
        self.pictures, self.log_odds, recipe = pictures, criterion.log_odds, criterion.recipe
        self.distilled = recipe.distillation.batch_size if recipe.has_teacher else 0
        # Few negatives go further when they are framed more freely than crops.
        self.framing = replace(recipe.augmentation, zoom=0.25, reframe=0.4)

    def draw(self, rows: Tensor) -> Draw:
        count = math.ceil((len(rows) + self.distilled) / _CROPS_PER_NEGATIVE)
        drawn = self.pictures.negatives.draw(count)
        return Draw(framed(drawn, self.framing, self.pictures.size, self.pictures), drawn)

    def forward(self, outputs: Outputs, own: slice, keys: Tensor) -> Tensor:
        is_crop = self.log_odds(outputs.logits)[:, -1]
        crops = torch.cat([is_crop[: own.start], is_crop[own.stop :]])
        return functional.softplus(-crops).mean() + functional.softplus(is_crop[own]).mean()


def synthetic_negatives(
    photos: Sequence[Path], crops: Sequence[Path], size: InputSize, folder: Path
) -> Iterator[Path]:
    """Draws kinds of picture that a folder of photos lacks: crowds, textures and pages of text."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, source in enumerate(photos[::_PHOTOS_PER_SYNTHETIC]):
        file, draws = folder / f"{number}.png", np.random.default_rng(number)
        if not file.exists():
            photo = np.array(load_crop(source, size))
            crowd = draws.random() < 0.4
            drawn = (
                _crowd(photo, crops, draws)
                if crowd
                else (_texture, _page)[number % 2](photo, draws)
            )
            write_atomically(file, cv2.imencode(".png", drawn[:, :, ::-1])[1].tobytes())
        yield file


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
