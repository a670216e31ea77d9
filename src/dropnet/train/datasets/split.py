"""Splits off validation data so that no person is on both sides."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from dropnet.arrays import Decisions, Indices
from dropnet.errors import DropnetError
from dropnet.train.datasets.labelled import DataSet, LabelledCrops, merge

_BLOCKS = 50


def training_and_validation(
    sets: Sequence[DataSet], share: float, seed: int
) -> tuple[LabelledCrops, LabelledCrops]:
    """Official validation parts, and `share` of the people of all other sets together.

    A person or a file that any set keeps for validation is there with all their crops.
    """
    official = [(data.train, data.validation) for data in sets if data.validation]
    unsplit = [data.train for data in sets if not data.validation]
    if not official:
        return split(merge(unsplit), share, seed)
    crops = merge([*(part for pair in official for part in pair), *unsplit])
    resolved = cache(Path.resolve)
    files = [resolved(path) for path in crops.paths]
    people = crops.people()

    def among(parts: Iterable[LabelledCrops]) -> Decisions:
        named = {resolved(path) for part in parts for path in part.paths}
        return np.isin(people, people[[file in named for file in files]])

    held_out = among(validation for _, validation in official)
    free = np.flatnonzero(~held_out & ~among(training for training, _ in official))
    if len(set(people[free])) > 1:
        held_out[free] = _held_out(crops.take(free), share, seed)
    return _sides(crops, held_out)


def split(crops: LabelledCrops, share: float, seed: int) -> tuple[LabelledCrops, LabelledCrops]:
    return _sides(crops, _held_out(crops, share, seed))


def _sides(crops: LabelledCrops, held_out: Decisions) -> tuple[LabelledCrops, LabelledCrops]:
    return crops.take(np.flatnonzero(~held_out)), crops.take(np.flatnonzero(held_out))


def _held_out(crops: LabelledCrops, share: float, seed: int) -> Decisions:
    units = split_units(crops)
    distinct = np.unique(units)
    if len(distinct) < 2:
        raise DropnetError(
            f"{crops.sources[0].name} has {len(crops)} training crops, of {len(distinct)} people. "
            "Training needs at least two people, since some are kept for validation."
        )
    count = min(max(round(share * len(distinct)), 1), len(distinct) - 1)
    return np.isin(units, np.random.default_rng(seed).choice(distinct, count, replace=False))


def split_units(crops: LabelledCrops) -> Indices:
    """What stays together: a person, or else a block of neighbouring names."""
    units = crops.people()
    anonymous = [row for row, identity in enumerate(crops.identities) if not identity]
    anonymous.sort(key=lambda row: _natural_order(str(crops.paths[row])))
    units[anonymous] = -1 - np.arange(len(anonymous)) * _BLOCKS // max(len(anonymous), 1)
    return units


def _natural_order(name: str) -> str:
    """Puts 9.jpg beside 10.jpg."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
