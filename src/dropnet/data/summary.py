"""Says what was understood of the data, so that a misreading shows before a run starts."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from dropnet.data.labelled import DataSet, LabelledCrops

_EXAMPLES = 3


def describe(
    sets: Sequence[DataSet], training: LabelledCrops, validation: LabelledCrops
) -> list[str]:
    """Returns the summary's lines. `training` and `validation` have the same attributes."""
    attributes = training.vocabulary.attributes
    lines = [line for data in sets for line in (_contents(data), *left_out(data))]
    lines.append(
        f"{len(attributes)} attributes, {len(training):,} training crops, "
        f"{len(validation):,} validation crops."
    )
    lines += _label_counts(training, validation)
    lines += (line for data in sets if len(sets) > 1 for line in _one_sided(data, attributes))
    for part, crops, effect in (
        ("training", training, "cannot be learned"),
        ("validation", validation, "get shared thresholds and are left out of the means"),
    ):
        two_sided = (crops.labels == 1).any(axis=0) & (crops.labels == 0).any(axis=0)
        if lacking := [name for name, ok in zip(attributes, two_sided, strict=True) if not ok]:
            lines.append(
                f"These lack positive or negative {part} labels, so they {effect}: "
                + ", ".join(lacking)
            )
    return lines


def _one_sided(data: DataSet, attributes: Sequence[str]) -> Iterator[str]:
    crops = data.train.spelled_as(attributes)
    positive, negative = ((crops.labels_for(attributes) == side).any(axis=0) for side in (1, 0))
    for side, only in (("positive", positive > negative), ("negative", negative > positive)):
        if only.any():
            yield (
                f"{data.name} has only {side} labels for these, so a model may learn the look of "
                f"that set in their place: {', '.join(compress(attributes, only))}"
            )


def left_out(data: DataSet) -> list[str]:
    """Returns lines about how a set was read, and about the columns and rows that are not used."""
    lines = list(data.notes)
    if data.missing:
        examples = ", ".join(map(str, data.missing[:_EXAMPLES]))
        more = ", ..." if data.missing[_EXAMPLES:] else ""
        lines.append(f"Missing images, left out: {len(data.missing):,} ({examples}{more})")
    return [f"  {line}" for line in lines]


def _contents(data: DataSet) -> str:
    parts = [part for part in (data.train, data.validation, data.test) if part]
    identities = [identity.lower() for part in parts for identity in part.identities]
    people = len(set(identities) - {""})
    line = f"{data.name}: {len(identities):,} crops"
    line += f" of {people:,} people." if people else "."
    if data.validation:
        line += f" It keeps {len(data.validation):,} for validation."
    elif anonymous := identities.count(""):
        who = f"{anonymous:,}" if people else "They"
        line += f" {who} have no identity, so they are split in blocks of file names."
    if data.test:
        line += f" Its {len(data.test):,} test crops are set aside."
    return line


def _label_counts(training: LabelledCrops, validation: LabelledCrops) -> Iterator[str]:
    vocabulary = training.vocabulary
    labels = np.concatenate([training.labels, validation.labels])
    counts = np.stack([(labels == 1).sum(0), (labels == 0).sum(0), np.isnan(labels).sum(0)], 1)
    groups = {name: group for group, members in vocabulary.groups.items() for name in members}
    width = max(map(len, ("Attribute", *vocabulary.attributes)))
    group_title = "Group (at most one tag)" if groups else ""
    yield f"  {'Attribute':{width}} {'Yes':>9} {'No':>9} {'Unknown':>9}  {group_title}".rstrip()
    for name, row in zip(vocabulary.attributes, counts, strict=True):
        numbers = " ".join(f"{count:9,}" for count in row)
        yield f"  {name:{width}} {numbers}  {groups.get(name, '')}".rstrip()
