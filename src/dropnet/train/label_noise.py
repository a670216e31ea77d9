"""Estimates how often each attribute's labels are wrong, from a network's logits.

An attribute is there with the chance sigmoid(a weighted sum of clues). Where it is not, its label
still says yes at one rate, and where it is, the label says no at another. The two rates show as a
floor and a ceiling in the share of yeses, which no clue gets past.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy.special import expit, log_expit

from dropnet.arrays import Floats, Labels, Scores

_MOST_CROPS = 8192
_MOST_STEPS = 40
_SETTLED = 0.05  # a gain in log likelihood


@dataclass(frozen=True)
class _Belief:
    """About one kind of parameter. A pull is a Gaussian prior's inverse variance."""

    start: float
    bounds: tuple[float, float]
    usual: float
    pull: float  # of the mean over attributes, toward the usual value
    pull_together: float


# The rates are logits. They start high, since from a low rate the fit would hardly feel a floor.
_FALSE_YES = _Belief(-1.5, (-9, -0.1), -4, 0.5, 10)
_FALSE_NO = _Belief(-1.5, (-9, -0.1), -4, 0.5, 30)  # A rare attribute shows no ceiling of its own.
_OFFSET = _Belief(0, (-20, 20), 0, 1, 1)
_SLOPE = _Belief(2, (0.05, 20), 1, 0.1, 4)
_SECOND_SLOPE = _Belief(2, (0, 20), 0, 1, 0.2)


@dataclass(frozen=True)
class NoiseModel:
    """Clues are [K, N, A]: the network's logits, and perhaps a second kind."""

    false_yes: Floats  # [A], the logit of the rate at which an absent attribute is labelled yes
    false_no: Floats
    offsets: Floats
    slopes: Floats  # [K, A]

    def log_odds(self, clues: Floats) -> Floats:
        return cast(Floats, (self.slopes[:, None] * clues).sum(axis=0) + self.offsets)

    def testimony(self, labels: Labels) -> Floats:
        """What each label adds to the log odds of its attribute."""
        no = log_expit(self.false_no) - log_expit(-self.false_yes)
        yes = log_expit(-self.false_no) - log_expit(self.false_yes)
        return cast(Floats, no + labels * (yes - no))

    def truth(self, clues: Floats, labels: Labels) -> Labels:
        """The chance that each attribute is there, given clues and label. NaN without a label."""
        return cast(Labels, expit(self.log_odds(clues) + self.testimony(labels)))

    def yes_chances(self, scores: Scores) -> Floats:
        floor, ceiling = expit(self.false_yes), expit(-self.false_no)
        return cast(Floats, floor + (ceiling - floor) * scores)

    def losses(self, clues: Floats, labels: Labels) -> Floats:
        """The negative log likelihood of each label. NaN where it is unknown."""
        yes = self.yes_chances(expit(self.log_odds(clues)))
        return cast(Floats, -np.log(labels * yes + (1 - labels) * (1 - yes)))


def fit_noise(clues: Floats, labels: Labels, rates_of: NoiseModel | None = None) -> NoiseModel:
    """The most probable model, by Fisher scoring. It keeps the two rates of `rates_of`."""
    # Attribute by attribute, so that one which few crops label keeps them all.
    shuffled = np.random.default_rng(0).permutation(len(labels))
    rows = shuffled[np.isnan(labels[shuffled]).argsort(axis=0, kind="stable")[:_MOST_CROPS]]
    labels = np.take_along_axis(labels, rows, axis=0)
    clues = np.take_along_axis(clues, rows[None], axis=1).astype(np.float32)

    attributes = labels.shape[1]
    beliefs = (_FALSE_YES, _FALSE_NO, _OFFSET, _SLOPE, _SECOND_SLOPE)[: 3 + len(clues)]
    values, usual, lowest, highest = np.repeat(
        [(belief.start, belief.usual, *belief.bounds) for belief in beliefs], attributes, axis=0
    ).T
    if rates_of:
        rates = slice(2 * attributes)
        values[rates] = lowest[rates] = highest[rates] = np.r_[
            rates_of.false_yes, rates_of.false_no
        ]
    mean = np.full((attributes, attributes), 1 / attributes)
    prior = np.kron(np.diag([belief.pull for belief in beliefs]), mean / attributes)
    prior += np.kron(np.diag([b.pull_together for b in beliefs]), np.eye(attributes) - mean)

    def model(values: Floats) -> NoiseModel:
        fields = values.astype(np.float32).reshape(-1, attributes)
        return NoiseModel(fields[0], fields[1], fields[2], fields[3:])

    def cost(values: Floats) -> float:
        loss = np.nansum(model(values).losses(clues, labels), dtype=np.float64)
        return float(loss + (values - usual) @ prior @ (values - usual) / 2)

    best = cost(values)
    for _ in range(_MOST_STEPS):
        gradient, information = _gradient_and_information(model(values), clues, labels)
        gradient = gradient + prior @ (values - usual)
        free = np.where(gradient > 0, values > lowest, values < highest)
        step = np.zeros_like(values)
        step[free] = np.linalg.solve((information + prior)[free][:, free], gradient[free])
        tries = [(values - step / 2**halving).clip(lowest, highest) for halving in range(8)]
        before = best
        values, best = next(((v, c) for v in tries if (c := cost(v)) < before), (values, best))
        if before - best < _SETTLED:
            break
    return model(values)


def _gradient_and_information(
    model: NoiseModel, clues: Floats, labels: Labels
) -> tuple[Floats, Floats]:
    """Of the summed loss, by the model's fields laid end to end."""
    scores = expit(model.log_odds(clues))
    yes, floor, missed = model.yes_chances(scores), expit(model.false_yes), expit(model.false_no)
    rise = (1 - floor - missed) * scores * (1 - scores)
    by_rates = (1 - scores) * floor * (1 - floor), -scores * missed * (1 - missed)
    changes = np.stack([*by_rates, rise, *(rise * clues)])
    weighted = changes * (~np.isnan(labels) / (yes * (1 - yes)))
    gradient = np.einsum("ina,na->ia", weighted, np.nan_to_num(yes - labels))
    blocks = np.einsum("ina,jna->iaj", weighted, changes)
    information = blocks[..., None] * np.eye(labels.shape[1])[:, None]
    return gradient.ravel(), information.reshape(gradient.size, gradient.size)
