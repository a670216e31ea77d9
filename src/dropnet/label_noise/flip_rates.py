"""Estimates each attribute's flip rates (its noise transition matrix) from a network's logits.

An attribute is present with the probability sigmoid(a weighted sum of covariates). Its label is
then flipped at one rate if it is absent, and at another if it is present. The two rates show as a
floor and a ceiling in the fraction of positive labels, which no covariate gets past.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy.special import expit, log_expit

from dropnet.arrays import Floats, Labels, Scores

_MAX_CROPS = 8192
_MAX_STEPS = 40
_TOLERANCE = 0.05  # a gain in log likelihood


@dataclass(frozen=True)
class _Prior:
    """A hierarchical Gaussian prior on one kind of parameter."""

    start: float
    bounds: tuple[float, float]
    centre: float
    precision: float  # of the mean over attributes, around the centre
    pooling: float  # the precision of each attribute's value, around that mean


# The rates are logits. They start high, since from a low rate the fit would hardly feel a floor.
_FALSE_POSITIVE = _Prior(-1.5, (-9, -0.1), -4, 0.5, 10)
_FALSE_NEGATIVE = _Prior(-1.5, (-9, -0.1), -4, 0.5, 30)  # A rare attribute shows no ceiling.
_OFFSET = _Prior(0, (-20, 20), 0, 1, 1)
_SLOPE = _Prior(2, (0.05, 20), 1, 0.1, 4)
_SECOND_SLOPE = _Prior(2, (0, 20), 0, 1, 0.2)


@dataclass(frozen=True)
class NoiseModel:
    """Covariates are [K, N, A]: the network's logits, and perhaps a second kind."""

    false_positive: Floats  # [A]: the logit of the rate of positive labels on absent attributes
    false_negative: Floats
    offsets: Floats
    slopes: Floats  # [K, A]

    def log_odds(self, covariates: Floats) -> Floats:
        return cast(Floats, (self.slopes[:, None] * covariates).sum(axis=0) + self.offsets)

    def log_ratios(self, labels: Labels) -> Floats:
        """Returns each label's log-likelihood ratio, which it adds to the log odds."""
        no = log_expit(self.false_negative) - log_expit(-self.false_positive)
        yes = log_expit(-self.false_negative) - log_expit(self.false_positive)
        return cast(Floats, no + labels * (yes - no))

    def posterior(self, covariates: Floats, labels: Labels) -> Labels:
        """Returns each attribute's probability, given covariates and label. NaN without a label."""
        return cast(Labels, expit(self.log_odds(covariates) + self.log_ratios(labels)))

    def positive_label_rates(self, scores: Scores) -> Floats:
        floor, ceiling = expit(self.false_positive), expit(-self.false_negative)
        return cast(Floats, floor + (ceiling - floor) * scores)

    def losses(self, covariates: Floats, labels: Labels) -> Floats:
        """Returns the negative log likelihood of each label. NaN where it is unknown."""
        yes = self.positive_label_rates(expit(self.log_odds(covariates)))
        return cast(Floats, -np.log(labels * yes + (1 - labels) * (1 - yes)))


def fit_noise(covariates: Floats, labels: Labels, rates_of: NoiseModel | None = None) -> NoiseModel:
    """Finds the MAP estimate by Fisher scoring. It keeps the two rates of `rates_of`."""
    # Attribute by attribute, so that one which few crops label keeps them all.
    shuffled = np.random.default_rng(0).permutation(len(labels))
    rows = shuffled[np.isnan(labels[shuffled]).argsort(axis=0, kind="stable")[:_MAX_CROPS]]
    labels = np.take_along_axis(labels, rows, axis=0)
    covariates = np.take_along_axis(covariates, rows[None], axis=1).astype(np.float32)

    attributes = labels.shape[1]
    priors = (_FALSE_POSITIVE, _FALSE_NEGATIVE, _OFFSET, _SLOPE, _SECOND_SLOPE)[
        : 3 + len(covariates)
    ]
    values, centre, lowest, highest = np.repeat(
        [(each.start, each.centre, *each.bounds) for each in priors], attributes, axis=0
    ).T
    if rates_of:
        rates = slice(2 * attributes)
        values[rates] = lowest[rates] = highest[rates] = np.r_[
            rates_of.false_positive, rates_of.false_negative
        ]
    mean = np.full((attributes, attributes), 1 / attributes)
    prior = np.kron(np.diag([each.precision for each in priors]), mean / attributes)
    prior += np.kron(np.diag([b.pooling for b in priors]), np.eye(attributes) - mean)

    def model(values: Floats) -> NoiseModel:
        fields = values.astype(np.float32).reshape(-1, attributes)
        return NoiseModel(fields[0], fields[1], fields[2], fields[3:])

    def cost(values: Floats) -> float:
        loss = np.nansum(model(values).losses(covariates, labels), dtype=np.float64)
        return float(loss + (values - centre) @ prior @ (values - centre) / 2)

    best = cost(values)
    for _ in range(_MAX_STEPS):
        gradient, information = _gradient_and_information(model(values), covariates, labels)
        gradient = gradient + prior @ (values - centre)
        free = np.where(gradient > 0, values > lowest, values < highest)
        step = np.zeros_like(values)
        step[free] = np.linalg.solve((information + prior)[free][:, free], gradient[free])
        tries = [(values - step / 2**halving).clip(lowest, highest) for halving in range(8)]
        before = best
        values, best = next(((v, c) for v in tries if (c := cost(v)) < before), (values, best))
        if before - best < _TOLERANCE:
            break
    return model(values)


def _gradient_and_information(
    model: NoiseModel, covariates: Floats, labels: Labels
) -> tuple[Floats, Floats]:
    """Differentiates the summed loss by the model's fields, laid end to end."""
    scores = expit(model.log_odds(covariates))
    yes, floor, missed = (
        model.positive_label_rates(scores),
        expit(model.false_positive),
        expit(model.false_negative),
    )
    rise = (1 - floor - missed) * scores * (1 - scores)
    by_rates = (1 - scores) * floor * (1 - floor), -scores * missed * (1 - missed)
    changes = np.stack([*by_rates, rise, *(rise * covariates)])
    weighted = changes * (~np.isnan(labels) / (yes * (1 - yes)))
    gradient = np.einsum("ina,na->ia", weighted, np.nan_to_num(yes - labels))
    blocks = np.einsum("ina,jna->iaj", weighted, changes)
    information = blocks[..., None] * np.eye(labels.shape[1])[:, None]
    return gradient.ravel(), information.reshape(gradient.size, gradient.size)
