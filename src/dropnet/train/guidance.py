"""What a network learns from besides labels: a teacher's lessons, and pictures that are no crop."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from dropnet.arrays import Crops, Floats, Indices
from dropnet.train.network import DropNet, to_device
from dropnet.train.recipe import Lessons

_OTHERS_PER_CROP = 1 / 16
_OTHERS_WEIGHT = 0.2
_TEMPERATURE = 2.0


@dataclass(frozen=True)
class Taught:
    """What the teacher made of each training crop, and then of each unlabelled one."""

    leanings: Floats  # [N, A]: its log odds, less the prior's
    features: Floats  # [N, F], each with mean 0 and variance 1


@dataclass(frozen=True)
class Guidance:
    unlabelled: Crops
    others: Crops
    taught: Taught | None
    settings: Lessons

    def draw(self, labelled: int, draws: Generator) -> tuple[Indices, Indices]:
        """The rows of `unlabelled` and of `others` that join so many labelled crops."""

        def rows(crops: Crops, share: float) -> Indices:
            count = math.ceil(share * labelled) if len(crops) else 0
            return draws.integers(max(len(crops), 1), size=count, dtype=np.intp)

        return rows(self.unlabelled, self.settings.unlabelled), rows(self.others, _OTHERS_PER_CROP)

    def loss(self, leanings: Tensor, features: Tensor, rows: Indices) -> Tensor:
        """Against the teacher's `rows`."""
        if self.taught is None:
            return leanings.new_zeros(())
        their_leanings, their_features = (
            to_device(array[rows], leanings.device).float()
            for array in (self.taught.leanings, self.taught.features)
        )
        targets = (their_leanings / _TEMPERATURE).sigmoid()
        scores = functional.binary_cross_entropy_with_logits(leanings / _TEMPERATURE, targets)
        shapes = functional.mse_loss(features, their_features)
        weighted = self.settings.scores * _TEMPERATURE**2 * scores + self.settings.features * shapes
        return weighted * leanings.shape[1]  # The labels' loss is a sum over attributes.


def others_loss(log_odds: Tensor) -> Tensor:
    """A picture that is no crop shows none of the attributes."""
    return _OTHERS_WEIGHT * functional.softplus(log_odds).sum() / max(len(log_odds), 1)


class Pupil(nn.Module):
    """Follows a learner's outputs with its guess at the teacher's features."""

    def __init__(self, learner: nn.Module, network: DropNet, features: int) -> None:
        super().__init__()
        self.learner, self.network = learner, network
        self.guess = nn.Linear(network.linear_classifier("A student").in_features, features)
        nn.init.zeros_(self.guess.weight)

    def forward(self, pixels: Tensor) -> Tensor:
        with self.network.watching_features() as features:
            outputs = self.learner(pixels)
        return torch.cat([outputs, self.guess(features[0])], dim=1)
