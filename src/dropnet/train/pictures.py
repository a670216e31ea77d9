"""A run's decoded pictures, kept on the training device where they fit, and how they are drawn."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dropnet.arrays import Crops, Floats, Indices, InputSize, Labels
from dropnet.train.network import PREDICTION_BATCH, as_pixels
from dropnet.train.recipe import Recipe

_MAX_FRACTION_OF_GPU = 0.6  # of its free memory
_UPLOAD_ROWS = 4096


class CropStore:
    """All pictures by row. Those that do not fit on the GPU stay in the host's mapped file."""

    def __init__(self, crops: Crops, device: torch.device) -> None:
        self.device, self._host, self._resident = device, crops, None
        if device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(device)
            if crops.nbytes < _MAX_FRACTION_OF_GPU * free:
                self._resident = torch.empty(crops.shape, dtype=torch.uint8, device=device)
                for start in range(0, len(crops), _UPLOAD_ROWS):
                    rows = slice(start, start + _UPLOAD_ROWS)
                    self._resident[rows] = torch.from_numpy(np.array(crops[rows]))

    @property
    def on_gpu(self) -> bool:
        return self._resident is not None

    def __getitem__(self, rows: Tensor) -> Tensor:
        """Returns float [N, 3, H, W], from 0 to 255."""
        if self._resident is not None:
            return as_pixels(self._resident[rows])
        return as_pixels(torch.from_numpy(self._host[rows.cpu().numpy()]).to(self.device))


class Sampler:
    """Draws rows of the store in proportion to their weights, without waiting for the device."""

    def __init__(self, first_row: int, weights: Floats, device: torch.device) -> None:
        self.first_row, self.weights = first_row, weights
        ends = np.cumsum(weights, dtype=np.float64) / weights.sum()
        self._ends = torch.from_numpy(ends).to(device)

    def __len__(self) -> int:
        return len(self.weights)

    def draw(self, count: int) -> Tensor:
        points = torch.rand(count, dtype=torch.float64, device=self._ends.device)
        return self.first_row + torch.searchsorted(self._ends[:-1], points)


@dataclass(frozen=True)
class Pictures:
    """The store holds the labelled training crops, the unlabelled ones, and then the negatives."""

    store: CropStore
    size: InputSize  # the network's. The store's is larger if a teacher's is
    labelled: Sampler
    unlabelled: Sampler
    negatives: Sampler

    def unchanged(self, rows: Indices) -> Iterator[Tensor]:
        """Yields these pictures in batches, at the network's size."""
        for some in torch.split(torch.from_numpy(rows).to(self.store.device), PREDICTION_BATCH):
            pixels, sides = self.store[some], (self.size.height, self.size.width)
            resized = pixels.shape[2:] != sides
            yield functional.adaptive_avg_pool2d(pixels, sides) if resized else pixels


def oversampling_weights(labels: Labels) -> Floats:
    """Weighs crops as if each draw picked an attribute, then a class, then a crop of that class."""
    classes = np.concatenate([labels == 0, labels == 1], axis=1)
    weights: Floats = classes @ (1 / classes.sum(axis=0).clip(min=1))
    return weights


def epoch_batches(recipe: Recipe, weights: Floats, epoch: int) -> Indices:
    """Returns rows as [steps, batch size]. Each comes as often as its weight says, within one."""
    draws = np.random.default_rng([recipe.seed, epoch])
    order = draws.permutation(len(weights))
    ends = np.cumsum(weights[order]) / weights.mean()
    rows = order[np.searchsorted(ends[:-1], np.arange(len(weights)) + draws.random())]
    size = min(recipe.batch_size, len(rows))
    return draws.permutation(rows)[: len(rows) // size * size].reshape(-1, size)
