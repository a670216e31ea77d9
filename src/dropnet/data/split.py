"""Splits off validation data so that no person is on both sides."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dropnet.arrays import Decisions, Indices
from dropnet.data.labelled import DataSet, LabelledCrops, merge, real_paths
from dropnet.errors import DropnetError

_BLOCKS = 50


def training_and_validation(
    sets: Sequence[DataSet], share: float, seed: int
) -> tuple[LabelledCrops, LabelledCrops]:
    """Joins the sets, and splits them into training and validation crops.

    Validation takes the official validation parts, and the fraction `share` of the people of each
    other set. A person or a file that any set keeps for validation is there with all their crops.
    """
    for data in sets:
        data.check_people()
    official = [(data.train, data.validation) for data in sets if data.validation]
    unsplit = [data.train for data in sets if not data.validation]
    if len(sets) == 1 and unsplit:
        return split(unsplit[0], share, seed)
    crops = merge([*(part for pair in official for part in pair), *unsplit])
    row_of = {path: row for row, path in enumerate(real_paths(crops.paths))}
    people = crops.people()

    def among(*parts: LabelledCrops) -> Decisions:
        rows = [row_of[path] for part in parts for path in real_paths(part.paths)]
        return np.isin(people, people[rows])

    held_out = among(*(validation for _, validation in official))
    free = np.flatnonzero(~held_out & ~among(*(training for training, _ in official)))
    members = [among(*pool)[free] for pool in _pools(unsplit, share)]
    held_out[free] = _drawn(split_units(crops.take(free), members), members, share, seed)
    return _sides(crops, held_out) if held_out.any() else split(crops, share, seed)


def split(crops: LabelledCrops, share: float, seed: int) -> tuple[LabelledCrops, LabelledCrops]:
    units = split_units(crops)
    if (count := len(np.unique(units))) < 2:
        raise DropnetError(
            f"{crops.sources[0].name} has {len(crops)} training crops, of {count} people. "
            "Training needs at least two people, since some are kept for validation."
        )
    return _sides(crops, _drawn(units, [np.ones(len(crops), bool)], share, seed))


def with_origins(crops: LabelledCrops, sets: Sequence[DataSet]) -> LabelledCrops:
    numbers = {
        path: number
        for number, data in enumerate(sets)
        for part in filter(None, (data.train, data.validation))
        for path in part.paths
    }
    return replace(crops, origins=np.array([numbers[path] for path in crops.paths], np.intp))


def concatenated(training: LabelledCrops, validation: LabelledCrops) -> LabelledCrops:
    """Joins the two sides of a split again."""
    origins = [part.origins for part in (training, validation) if part.origins is not None]
    return replace(
        training,
        paths=training.paths + validation.paths,
        labels=np.concatenate([training.labels, validation.labels]),
        identities=training.identities + validation.identities,
        origins=np.concatenate(origins) if origins else None,
    )


def rows_to_exchange(
    training: LabelledCrops, validation: LabelledCrops, seen: Decisions
) -> tuple[int, ...]:
    """Returns the rows that must change sides, so that validation holds no person who is `seen`.

    Rows count through training and then validation. Unseen people fill the gap, if there are any.
    """
    held_out = np.arange(len(seen)) >= len(training)
    if not seen[held_out].any():
        return ()
    units = split_units(concatenated(training, validation))
    known = np.isin(units, units[seen])
    spare, sizes = np.unique(units[~known & ~held_out], return_counts=True)
    order = np.random.default_rng(0).permutation(len(spare))
    taken = spare[order][np.cumsum(sizes[order]) - sizes[order] < (known & held_out).sum()]
    return tuple(np.flatnonzero(np.where(held_out, known, np.isin(units, taken))).tolist())


def _sides(crops: LabelledCrops, held_out: Decisions) -> tuple[LabelledCrops, LabelledCrops]:
    return crops.take(np.flatnonzero(~held_out)), crops.take(np.flatnonzero(held_out))


def _pools(sets: Sequence[LabelledCrops], share: float) -> list[list[LabelledCrops]]:
    """Groups the sets that are too small to spare a person with others of the same attributes."""
    pools: dict[int | frozenset[str], list[LabelledCrops]] = {}
    for number, crops in enumerate(sets):
        small = share * len(np.unique(crops.people())) < 1
        key = frozenset(crops.vocabulary.attributes) if small else number
        pools.setdefault(key, []).append(crops)
    return list(pools.values())


def _drawn(units: Indices, members: Sequence[Decisions], share: float, seed: int) -> Decisions:
    """Holds out `share` of each set's units. `members` marks each set's rows."""
    draws = np.random.default_rng(seed)
    held_out, settled = np.zeros((2, len(units)), bool)
    # The smallest goes first, since a larger one that shares its people can spare the choice.
    for rows in sorted(members, key=lambda rows: len(np.unique(units[rows]))):
        undrawn = np.unique(units[rows & ~settled])
        fewest = 0 if held_out[rows].any() else 1
        most = len(undrawn) - (0 if (settled & ~held_out)[rows].any() else 1)
        if (count := min(max(round(share * len(undrawn)), fewest), most)) > 0:
            held_out |= np.isin(units, draws.choice(undrawn, count, replace=False))
        settled |= np.isin(units, undrawn)
    return np.asarray(held_out)


def split_units(crops: LabelledCrops, members: Sequence[Decisions] = ()) -> Indices:
    """Numbers what a split keeps together: a person, or else a block of neighbouring names.

    Each set that `members` marks is cut into its own blocks. A cut goes through all sets, since
    two tables may label neighbouring frames.
    """
    units = crops.people()
    anonymous = [row for row, identity in enumerate(crops.identities) if not identity]
    anonymous.sort(key=lambda row: _natural_order(str(crops.paths[row])))
    starts = np.zeros(len(anonymous), bool)
    for rows in members or [np.ones(len(crops), bool)]:
        places = np.flatnonzero(rows[anonymous])
        blocks = np.arange(len(places)) * _BLOCKS // max(len(places), 1)
        starts[places[np.diff(blocks, prepend=-1) > 0]] = True
    units[anonymous] = -np.cumsum(starts)
    return units


def _natural_order(name: str) -> str:
    """Puts 9.jpg beside 10.jpg."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
