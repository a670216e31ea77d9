"""How a label table's categories join the exclusive groups of a model that it adds to."""

from collections.abc import Collection
from itertools import count

from dropnet.model.spec import ModelSpec, Vocabulary


def widened_groups(old: Vocabulary, given: Vocabulary) -> dict[str, tuple[str, ...]]:
    """The model's groups, with the new categories of `given`, which is spelled as the model is.

    New categories join a group only if their column also has all of that group's members. With
    `upper` = red, blue, other, the labels do not tell `other` from the model's black, so it must
    not compete with it. Such categories get a group of their own.
    """
    groups = dict(old.groups)
    for column, categories in given.groups.items():
        if new := tuple(name for name in categories if name not in old.attributes):
            whole = (key for key, own in old.groups.items() if own and {*own} <= {*categories})
            names = (column if number == 1 else f"{column}_{number}" for number in count(1))
            group = next(whole, None) or next(name for name in names if name not in groups)
            groups[group] = (*groups.get(group, ()), *new)
    return groups


def new_members(old: ModelSpec, kind: Collection[str], given: Vocabulary) -> tuple[str, ...]:
    """The new categories whose column is of one kind with these attributes, as colours are."""
    groups = [key for key, members in old.groups.items() if {*kind} & {*members}]
    return tuple(
        name
        for column, categories in given.groups.items()
        if column in groups or {*kind} & {*categories}
        for name in categories
        if name not in old.attributes
    )


def widened_gates(
    old: ModelSpec, given: Vocabulary, outputs: Collection[str]
) -> dict[str, tuple[str, ...]]:
    """The model's gates among `outputs`. A new category needs the gate that its column needs."""
    return {
        gate: tuple(name for name in (*own, *new_members(old, own, given)) if name in outputs)
        for gate, own in old.gates.items()
        if gate in outputs
    }
