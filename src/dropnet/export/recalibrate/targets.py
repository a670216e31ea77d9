"""Moves `f1` thresholds as far as a wanted precision or recall needs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from dropnet.arrays import Decisions, Floats, Indices, Labels, Scores
from dropnet.errors import DropnetError
from dropnet.export.adapting import parse_share
from dropnet.model.spec import Target
from dropnet.model.thresholds import DecisionRule, rounded


def parse_targets(
    precision: Sequence[str], recall: Sequence[str], attributes: Sequence[str]
) -> dict[str, Target]:
    """Reads `VALUE` and `NAME=VALUE` texts. The target for all attributes has the name ""."""
    targets: dict[str, Target] = {}
    options: dict[Literal["precision", "recall"], Sequence[str]]
    options = {"precision": precision, "recall": recall}
    for metric, texts in options.items():
        for text in texts:
            name, value = parse_share(f"--{metric}-target", text, attributes)
            if targets.setdefault(name, Target(metric, value)) != Target(metric, value):
                raise DropnetError(
                    f"There are two targets for {name or 'all attributes'}. A threshold can aim "
                    "at one: keep it, or name the attributes, like hat=0.9."
                )
    return targets


def fit_to_targets(
    rule: DecisionRule,
    targets: Mapping[str, Target],
    scores: Scores,
    labels: Labels,
    people: Indices,
) -> tuple[DecisionRule, dict[str, str]]:
    """The rule with the nearest thresholds that reach their targets, and why the others do not.

    In an exclusive group, one threshold changes which crops are left to the other members. So the
    search is repeated until no threshold moves. Each only ever moves one way.
    """
    scores, first, missed = rounded(scores), rule.thresholds, {}
    names, before = list(first), None
    while before != rule.thresholds:
        before = rule.thresholds
        for name in [name for name in targets if name not in missed]:
            column = names.index(name)
            wins = _with(rule, name, 0).decide(scores)[:, column]
            cuts = _candidates(scores[:, column], rule.thresholds[name], targets[name])
            shown = _shown(targets[name], cuts, scores[:, column], wins, labels[:, column], people)
            if (enough := shown >= targets[name].value).any():
                rule = _with(rule, name, float(cuts[enough.argmax()]))
            else:
                rule = _with(rule, name, first[name])
                missed[name] = _why_not(targets[name], shown, labels[:, column], people)
    return rule, missed


def _with(rule: DecisionRule, name: str, threshold: float) -> DecisionRule:
    return replace(rule, thresholds={**rule.thresholds, name: threshold})


def _candidates(scores: Floats, threshold: float, target: Target) -> Floats:
    """From the present threshold on: upward for precision, and downward for recall."""
    if target.metric == "precision":
        further = np.unique(scores[scores > threshold])
    else:
        further = np.unique(scores[scores < threshold])[::-1]
    return np.concatenate([[threshold], further])


def _shown(
    target: Target, cuts: Floats, scores: Floats, wins: Decisions, labels: Floats, people: Indices
) -> Floats:
    """The precision or recall that the crops vouch for at each cut.

    `wins` marks the crops in which no other member of the group takes the tag.
    """

    def reaching(values: Floats) -> Floats:
        return (len(values) - np.searchsorted(np.sort(values), cuts)).astype(np.float64)

    hits = reaching(scores[wins & (labels == 1)])
    if target.metric == "recall":
        return _lower_bound(hits / (labels == 1).sum(), _positive_people(labels, people))
    judged = wins & ~np.isnan(labels)
    highest = np.full(people.max() + 1, -1.0)
    np.maximum.at(highest, people[judged], scores[judged])
    return _lower_bound(hits / reaching(scores[judged]).clip(min=1), reaching(highest))


def _lower_bound(share: Floats, people: Floats | int) -> Floats:
    """Wilson's, at one standard error. A bare share is too high at a cut that was chosen for it."""
    bound: Floats = (people * share + 0.5 - np.sqrt(people * share * (1 - share) + 0.25)) / (
        people + 1
    )
    return bound


def _positive_people(labels: Floats, people: Indices) -> int:
    return len(np.unique(people[labels == 1]))


def _why_not(target: Target, shown: Floats, labels: Floats, people: Indices) -> str:
    # Even with no mistake, n people show only n / (n + 1).
    needed = int(np.ceil(target.value / (1 - target.value) - 1e-9))
    if (have := _positive_people(labels, people)) < needed:
        return f"it takes at least {needed} people with the attribute, and there are {have}"
    return f"the most that any threshold shows is {np.floor(100 * shown.max()):.0f}%"
