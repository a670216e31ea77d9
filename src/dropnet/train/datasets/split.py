"""Splits off validation data so that no person is on both sides."""

import re
from collections.abc import Sequence

import numpy as np

from dropnet.arrays import Indices
from dropnet.errors import DropnetError
from dropnet.train.datasets.labelled import DataSet, LabelledCrops, merge

_BLOCKS = 50


def training_and_validation(
    sets: Sequence[DataSet], share: float, seed: int
) -> tuple[LabelledCrops, LabelledCrops]:
    """Official validation parts, and `share` of the people of all other sets together."""
    pairs = [(data.train, data.validation) for data in sets if data.validation]
    if unsplit := [data.train for data in sets if not data.validation]:
        pairs.append(split(merge(unsplit), share, seed))
    return merge([pair[0] for pair in pairs]), merge([pair[1] for pair in pairs])


def split(crops: LabelledCrops, share: float, seed: int) -> tuple[LabelledCrops, LabelledCrops]:
    units = _units(crops)
    distinct = np.unique(units)
    if len(distinct) < 2:
        raise DropnetError(
            f"{crops.sources[0].name} has {len(crops)} training crops, of {len(distinct)} people. "
            "Training needs at least two people, since some are kept for validation."
        )
    count = min(max(round(share * len(distinct)), 1), len(distinct) - 1)
    held_out = np.isin(units, np.random.default_rng(seed).choice(distinct, count, replace=False))
    return crops.take(np.flatnonzero(~held_out)), crops.take(np.flatnonzero(held_out))


def _units(crops: LabelledCrops) -> Indices:
    """What stays together: a person, or else a block of neighbouring names."""
    units = crops.people()
    anonymous = [row for row, identity in enumerate(crops.identities) if not identity]
    anonymous.sort(key=lambda row: _natural_order(str(crops.paths[row])))
    units[anonymous] = -1 - np.arange(len(anonymous)) * _BLOCKS // max(len(anonymous), 1)
    return units


def _natural_order(name: str) -> str:
    """Puts 9.jpg beside 10.jpg."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
