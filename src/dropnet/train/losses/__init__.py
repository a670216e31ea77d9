"""The losses behind `--loss`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dropnet.arrays import Floats
from dropnet.errors import unknown_name
from dropnet.train.losses.imbalance import CostSensitive, DownSampled, GradientHarmonised, Moon
from dropnet.train.losses.objective import Drop, Objective
from dropnet.train.losses.robust import Robust
from dropnet.train.losses.tolerance import GeneralisedCrossEntropy, SelfCure
from dropnet.train.recipe import Recipe

__all__ = ["Objective", "make_objective"]

_BY_NAME: dict[str, type[Objective]] = {
    "robust": Robust,
    "drop": Drop,
    "ce": Objective,
    "cost": CostSensitive,
    "downsample": DownSampled,
    "oversample": Objective,  # It differs in its batches: see sampling.py.
    "ghm": GradientHarmonised,
    "gce": GeneralisedCrossEntropy,
    "scn": SelfCure,
}


def make_objective(recipe: Recipe, attributes: Sequence[str], priors: Floats) -> Objective:
    shares = torch.tensor(priors, dtype=torch.float32)
    if recipe.loss.name == "moon":
        return Moon(recipe, shares, _targets(recipe, attributes, shares))
    return _BY_NAME[recipe.loss.name](recipe, shares)


def _targets(recipe: Recipe, attributes: Sequence[str], priors: Tensor) -> Tensor:
    """An attribute that a table of targets leaves out keeps the share that it has."""
    target, targets = recipe.loss.target, priors.clone()
    if isinstance(target, dict):
        for name, share in target.items():
            if name not in attributes:
                raise unknown_name("attribute", name, attributes)
            targets[attributes.index(name)] = share
    elif not isinstance(target, str):
        targets.fill_(target)
    return targets
