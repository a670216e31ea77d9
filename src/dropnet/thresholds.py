"""From scores to decisions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np

from dropnet.arrays import Decisions, Scores
from dropnet.errors import DropnetError, unknown_name
from dropnet.spec import THRESHOLD_SETS, ModelSpec, Vocabulary

SCORE_DECIMALS = 5


def rounded(scores: Scores) -> Scores:
    """Scores as records show them. Decisions use these, so a record never contradicts itself."""
    return np.round(scores.astype(np.float64).clip(0, 1), SCORE_DECIMALS)


@dataclass(frozen=True)
class DecisionRule:
    """One threshold for each attribute, and the groups that yield at most one tag."""

    threshold_set: str
    thresholds: dict[str, float]  # in output order
    exclusive: tuple[list[int], ...]

    @classmethod
    def of(
        cls, vocabulary: Vocabulary, threshold_set: str, thresholds: Mapping[str, float]
    ) -> "DecisionRule":
        names = vocabulary.attributes
        groups = () if threshold_set == "balanced" else vocabulary.groups.values()
        exclusive = tuple([names.index(name) for name in group] for group in groups if group)
        return cls(threshold_set, {name: float(thresholds[name]) for name in names}, exclusive)

    @classmethod
    def choose(
        cls, spec: ModelSpec, threshold_set: str, overrides: Mapping[str, float] | None = None
    ) -> "DecisionRule":
        """One of the model's threshold sets, with the user's own values laid over it."""
        if threshold_set not in THRESHOLD_SETS:
            raise unknown_name("threshold set", threshold_set, THRESHOLD_SETS)
        overrides = overrides or {}
        for name, value in overrides.items():
            if name not in spec.attributes:
                raise unknown_name("attribute", name, spec.attributes)
            if not (isinstance(value, Real) and 0 <= value <= 1):
                raise DropnetError(f"The threshold of {name} must be from 0 to 1, not {value!r}.")
        return cls.of(spec, threshold_set, {**spec.thresholds[threshold_set], **overrides})

    def decide(self, scores: Scores) -> Decisions:
        """A score that reaches its threshold is a tag. In a group, the highest such score is."""
        scores = rounded(scores)
        decisions = scores >= np.fromiter(self.thresholds.values(), np.float64)
        for columns in self.exclusive:
            best = np.where(decisions[:, columns], scores[:, columns], -1).argmax(axis=1)
            decisions[:, columns] &= best[:, None] == np.arange(len(columns))
        return decisions


def rules_by_set(
    vocabulary: Vocabulary, thresholds: Mapping[str, Mapping[str, float]]
) -> dict[str, DecisionRule]:
    return {name: DecisionRule.of(vocabulary, name, thresholds[name]) for name in THRESHOLD_SETS}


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
