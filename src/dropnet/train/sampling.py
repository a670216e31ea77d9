"""Which crops make up an epoch's batches."""

import numpy as np

from dropnet.arrays import Floats, Indices, Labels
from dropnet.train.recipe import Recipe


def epoch_batches(recipe: Recipe, labels: Labels, people: Indices, epoch: int) -> Indices:
    """[steps, batch size]: rows of `labels`."""
    draws = np.random.default_rng([recipe.seed, epoch])
    if recipe.loss.name == "oversample":
        rows = draws.choice(len(labels), len(labels), p=oversampling_chances(labels))
    elif recipe.by_person:
        weights = np.bincount(people)[people] ** -float(recipe.by_person)
        rows = draws.permutation(_in_proportion(weights, draws))
    else:
        rows = draws.permutation(len(labels))
    size = min(recipe.batch_size, len(rows))
    return rows[: len(rows) // size * size].reshape(-1, size)


def _in_proportion(weights: Floats, draws: np.random.Generator) -> Indices:
    """As many rows as weights. Each comes as often as its weight says, give or take one."""
    order = draws.permutation(len(weights))
    ends = np.cumsum(weights[order]) / weights.mean()
    return order[np.searchsorted(ends[:-1], np.arange(len(weights)) + draws.random())]


def oversampling_chances(labels: Labels) -> Floats:
    """As if each draw picked an attribute, then one of its classes, then a crop of that class."""
    classes = np.concatenate([labels == 0, labels == 1], axis=1)
    weights = classes @ (1 / classes.sum(axis=0).clip(min=1))
    chances: Floats = weights / weights.sum()
    return chances
