"""From scores to decisions."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from dropnet.arrays import Decisions, Floats, Indices, Scores
from dropnet.errors import DropnetError, unknown_name
from dropnet.model.mask import GATE_THRESHOLD
from dropnet.model.spec import HIDDEN_MARKS, THRESHOLD_SETS, ModelSpec, Vocabulary

SCORE_DECIMALS = 5
_WIDE = 1.3  # times the input's width for its height, or a square's, since a stride fills a square


def rounded(scores: Scores) -> Scores:
    """Scores as records show them. Decisions use these, so a record never contradicts itself."""
    return scores.astype(np.float64).clip(0, 1).round(SCORE_DECIMALS)


@dataclass(frozen=True)
class DecisionRule:
    """One threshold for each attribute, and the exclusive groups, and what a record reports."""

    threshold_set: str
    thresholds: dict[str, float]  # in output order
    exclusive: tuple[list[int], ...]  # the columns of each group that yields at most one tag
    attributes: tuple[str, ...]  # those in a record's `scores` and `vector`
    shown: tuple[str, ...]  # those that may be in its `tags`
    crop_attribute: str | None = None  # Below its threshold, a picture is rejected as no crop.
    crop_floor: float = 0  # So is a picture whose scores are all below this.
    wide_aspect: float = _WIDE  # From this width for its height on, its floor is higher.

    @classmethod
    def of(
        cls, vocabulary: Vocabulary, threshold_set: str, thresholds: Mapping[str, float]
    ) -> "DecisionRule":
        names = vocabulary.attributes
        groups = () if threshold_set == "balanced" else vocabulary.groups.values()
        exclusive = tuple([names.index(name) for name in group] for group in groups if group)
        values = {name: float(thresholds[name]) for name in names}
        return cls(threshold_set, values, exclusive, names, names)

    @classmethod
    def choose(
        cls,
        spec: ModelSpec,
        threshold_set: str,
        overrides: Mapping[str, float] | None = None,
        *,
        all_tags: bool = False,
        attributes: Iterable[str] | None = None,
    ) -> "DecisionRule":
        """One of the model's threshold sets, with the user's own values laid over it.

        Tags leave out subjective and unusable attributes, unless `all_tags` or `attributes` asks.
        """
        if threshold_set not in THRESHOLD_SETS:
            raise unknown_name("threshold set", threshold_set, THRESHOLD_SETS)
        overrides = overrides or {}
        for name, value in overrides.items():
            if name not in spec.attributes:
                raise unknown_name("attribute", name, spec.attributes)
            if name in spec.gates and value != GATE_THRESHOLD:
                raise DropnetError(f"{name} is a gate, whose threshold is part of the graph.")
            if not (isinstance(value, Real) and 0 <= value <= 1):
                raise DropnetError(f"The threshold of {name} must be from 0 to 1, not {value!r}.")
        rule = cls.of(spec, threshold_set, {**spec.thresholds[threshold_set], **overrides})
        reported = spec.attributes if attributes is None else _chosen(attributes, spec.attributes)
        hidden = {spec.crop_attribute, *spec.gates}
        if attributes is None and not all_tags:
            hidden.update(name for name, marks in spec.marks.items() if HIDDEN_MARKS & {*marks})
        shown = tuple(name for name in reported if name not in hidden)
        return replace(
            rule,
            attributes=reported,
            shown=shown,
            crop_attribute=spec.crop_attribute,
            crop_floor=spec.crop_floor,
            wide_aspect=_WIDE * max(spec.input_size.width / spec.input_size.height, 1),
        )

    @cached_property
    def columns(self) -> Indices:
        """Where `attributes` are among the model's outputs."""
        return np.flatnonzero([name in self.attributes for name in self.thresholds])

    @cached_property
    def shown_columns(self) -> Indices:
        """Where `shown` are among the model's outputs."""
        return np.flatnonzero([name in self.shown for name in self.thresholds])

    def rejects(self, scores: Scores, aspects: Floats | float = 1) -> NDArray[np.bool_]:
        """Which rows the model takes for no crop at all (out of distribution).

        `aspects` is each picture's width over its height, before it was resized.
        """
        if self.crop_floor:
            # A picture in landscape format is seldom a crop, so it must convince more.
            higher = max(self.crop_floor, min(5 * self.crop_floor, 0.5))
            floors = np.where(aspects >= self.wide_aspect, higher, self.crop_floor)
            return np.asarray(rounded(scores.max(axis=1)) < floors)
        if self.crop_attribute is None:
            return np.zeros(len(scores), np.bool_)
        column = list(self.thresholds).index(self.crop_attribute)
        return rounded(scores[:, column]) < self.thresholds[self.crop_attribute]

    def decide(self, scores: Scores) -> Decisions:
        """A score that reaches its threshold is a tag. In a group, the highest such score is."""
        scores = rounded(scores)
        decisions = scores >= self._limits
        if self.exclusive:
            members, starts, groups = self._groups
            # A step far below the rounding gives a tie to the group's earlier member.
            ranks = np.where(decisions, scores, -1)[:, members] - 1e-12 * np.arange(len(members))
            decisions[:, members] &= ranks == np.maximum.reduceat(ranks, starts, axis=1)[:, groups]
        return decisions

    @cached_property
    def _limits(self) -> NDArray[np.float64]:
        return np.fromiter(self.thresholds.values(), np.float64)

    @cached_property
    def _groups(self) -> tuple[Indices, Indices, Indices]:
        """All groups' columns in one row, where each group starts, and each column's group."""
        sizes = list(map(len, self.exclusive))
        groups = np.repeat(np.arange(len(sizes)), sizes)
        return np.concatenate(self.exclusive), np.cumsum([0, *sizes[:-1]]), groups


def _chosen(names: Iterable[str], known: tuple[str, ...]) -> tuple[str, ...]:
    """The named attributes, in the model's order."""
    wanted = [names] if isinstance(names, str) else list(names)
    if not wanted:
        raise DropnetError("The list of attributes is empty. Name at least one, or leave it out.")
    for name in wanted:
        if name not in known:
            raise unknown_name("attribute", name, known)
    return tuple(name for name in known if name in wanted)


def rules_by_set(
    vocabulary: Vocabulary, thresholds: Mapping[str, Mapping[str, float]]
) -> dict[str, DecisionRule]:
    return {name: DecisionRule.of(vocabulary, name, thresholds[name]) for name in THRESHOLD_SETS}


def parse_attributes(lists: Iterable[str], known: Collection[str]) -> list[str]:
    """Reads `NAME,NAME` texts. One that is a known name stays whole, since it may hold a comma."""
    parts = (part for text in lists for part in ([text] if text in known else text.split(",")))
    names = [part.strip() for part in parts if part.strip()]
    return list(_chosen(names, tuple(known)))


def parse_overrides(pairs: Iterable[str]) -> dict[str, float]:
    """Reads `NAME=VALUE` texts."""
    overrides: dict[str, float] = {}
    for pair in pairs:
        name, _, text = pair.rpartition("=")
        try:
            value = float(text)
        except ValueError:
            name = ""
        if not name:
            raise DropnetError(f"Write a threshold as NAME=VALUE, like hat=0.7, not {pair!r}.")
        if overrides.setdefault(name.strip(), value) != value and not np.isnan(value):
            raise DropnetError(f"The threshold of {name} is given twice, with different values.")
    return overrides
