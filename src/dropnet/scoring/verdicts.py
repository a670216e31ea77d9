"""Says of each attribute whether it is usable, from crops that the model was not fitted on.

A person's crops share their labels and mostly their errors, so the intervals come from a Bayesian
bootstrap over people.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from dropnet.arrays import Decisions, Floats, Indices, Labels, Scores
from dropnet.model.spec import CROP_ATTRIBUTE, Mark
from dropnet.model.thresholds import DecisionRule
from dropnet.scoring.metrics import Confusion

Kind = Literal["usable", "unreliable", "too few labels"]

MIN_PEOPLE = 10
MIN_F1 = 50
MIN_BALANCED = 70  # An attribute that is nearly always true has a high F1 for free.
VERDICT_RULE = (
    f"An attribute is usable if its F1 is at least {MIN_F1} and its balanced accuracy at least "
    f"{MIN_BALANCED}. A verdict needs {MIN_PEOPLE} people with the attribute and {MIN_PEOPLE} "
    "without. The 95% intervals count people, not crops."
)
_DRAWS = 1000


class Estimate(Struct, frozen=True):
    """A figure in percent with its 95% interval. NaN without positive or negative labels."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return "-" if np.isnan(self.value) else f"{self.value:.0f} ({self.low:.0f}-{self.high:.0f})"


class Verdict(Struct, frozen=True):
    attribute: str
    kind: Kind
    f1: Estimate  # under the `f1` thresholds
    precision: Estimate  # the same
    balanced: Estimate  # balanced accuracy, under the `balanced` thresholds
    positive_people: int
    negative_people: int

    @property
    def unusable(self) -> bool:
        """Whether there are enough labels to show that most of its tags are wrong."""
        return self.kind != "too few labels" and self.precision.high < 50

    @property
    def marks(self) -> tuple[Mark, ...]:
        if self.kind == "usable":
            return ()
        return ("unreliable", "unusable") if self.unusable else ("unreliable",)

    def reason(self) -> str:
        if self.kind == "too few labels":
            return f"people with it: {self.positive_people:,}, without: {self.negative_people:,}"
        return "most of its tags are wrong" if self.unusable else ""

    def summary(self) -> str:
        kind = f"{self.kind} ({self.reason()})" if self.reason() else self.kind
        return f"{kind}: F1 {self.f1}, balanced accuracy {self.balanced}"


def verdicts(
    attributes: Sequence[str],
    scores: Scores,
    labels: Labels,
    people: Indices | None,
    rules: Mapping[str, DecisionRule],
) -> list[Verdict]:
    """One verdict for each attribute but `is_crop`. Without `people`, each crop is a person."""
    decisions = {name: rule.decide(scores) for name, rule in rules.items()}
    return verdicts_of_decisions(attributes, decisions, labels, people)


def verdicts_of_decisions(
    attributes: Sequence[str],
    decisions: Mapping[str, Decisions],
    labels: Labels,
    people: Indices | None,
) -> list[Verdict]:
    """The same from each threshold set's decisions, such as cross-validated ones."""
    people = np.arange(len(labels)) if people is None else np.unique(people, return_inverse=True)[1]
    f1, precision = _estimates(decisions["f1"], labels, people, ("f1", "precision"))
    [balanced] = _estimates(decisions["balanced"], labels, people, ("balanced",))
    found = []
    for at, name in enumerate(attributes):
        yes, no = (len(np.unique(people[labels[:, at] == side])) for side in (1, 0))
        kind: Kind = "unreliable"
        if min(yes, no) < MIN_PEOPLE:
            kind = "too few labels"
        elif (
            f1[at].value >= MIN_F1
            and balanced[at].value >= MIN_BALANCED
            and precision[at].high >= 50
        ):
            kind = "usable"
        if name != CROP_ATTRIBUTE:
            found.append(Verdict(name, kind, f1[at], precision[at], balanced[at], yes, no))
    return found


def verdict_lines(found: Sequence[Verdict]) -> list[str]:
    """A plain-text table, and a last line that counts the verdicts."""
    rows = [
        ("Attribute", "Verdict", "F1", "Balanced", ""),
        *((v.attribute, v.kind, str(v.f1), str(v.balanced), v.reason()) for v in found),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    kinds = [verdict.kind for verdict in found]
    return [
        *table,
        f"{kinds.count('usable')} usable, {kinds.count('unreliable')} unreliable, "
        f"{kinds.count('too few labels')} with too few labels to tell. {VERDICT_RULE}",
    ]


def marks_by_attribute(
    found: Sequence[Verdict], subjective: Collection[str]
) -> dict[str, tuple[Mark, ...]]:
    """The marks for a model's spec. An attribute without any is left out."""
    marks: dict[str, tuple[Mark, ...]] = {
        v.attribute: ("subjective", *v.marks) if v.attribute in subjective else v.marks
        for v in found
    }
    return {name: own for name, own in marks.items() if own}


def _estimates(
    decisions: Decisions, labels: Labels, people: Indices, metrics: Sequence[str]
) -> list[list[Estimate]]:
    """For each metric, each attribute's estimate."""
    observed, drawn = Confusion.count(decisions, labels), _resampled(decisions, labels, people)
    found = []
    for metric in metrics:
        values = observed.metric(metric)
        low, high = np.percentile(drawn.metric(metric), [2.5, 97.5], axis=0)
        bounds = np.stack([values, np.minimum(low, values), np.maximum(high, values)], axis=1)
        found.append([Estimate(*row) for row in bounds.tolist()])
    return found


def _resampled(decisions: Decisions, labels: Labels, people: Indices) -> Confusion:
    """Counts [draws, A], with each person's crops weighted at random."""
    rng = np.random.default_rng(0)
    count = people.max(initial=0) + 1

    def by_person(mask: Decisions) -> Floats:
        return np.stack([np.bincount(people, column, count) for column in mask.T], 1, dtype="f4")

    def prior(side: Decisions) -> Floats:
        """Jeffreys' prior of half a person, so that few people without an error prove little."""
        typical = side.sum(axis=0).clip(min=1) / (by_person(side) > 0).sum(axis=0).clip(min=1)
        return np.asarray(typical * rng.gamma(0.5, size=(_DRAWS, len(typical))))

    cells = [(mask, labels == side) for side in (1, 0) for mask in (decisions, ~decisions)]
    counts = np.stack([by_person(mask & side) for mask, side in cells])
    # In tens, since all draws for all people would fill the memory.
    tens = (rng.standard_exponential((10, count), np.float32) for _ in range(_DRAWS // 10))
    drawn = np.concatenate([weights @ counts for weights in tens], axis=1)
    hits, misses, false_tags, rejections = drawn + np.stack([prior(side) for _, side in cells])
    return Confusion(hits, false_tags, hits + misses, false_tags + rejections)
