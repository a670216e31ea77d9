"""Finds each label's posterior, from the network's logits and the same person's other labels."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from dropnet.arrays import Floats, Indices, Labels
from dropnet.label_noise.flip_rates import NoiseModel, fit_noise
from dropnet.model.spec import Vocabulary

_VOTES_TO_SATURATE = 4
_MIN_VOTE_WEIGHT = 2.0  # Above this fitted weight, an attribute stays with its person.
_PLACEHOLDER_SIZE = 20  # An identity with this many times the usual crops is no one person.
_MAX_BIAS = 2.0  # in logits
_MAX_BIAS_PER_NOISE = 12  # With little noise, a large bias would condemn rare true positives.
_BISECTIONS = 6
_BISECTION_CROPS = 32_768


@dataclass(frozen=True)
class Observed:
    logits: Floats  # [N, A]
    labels: Labels
    people: Indices  # [N], from 0


@dataclass(frozen=True)
class Posterior:
    """Each is [N, A], and NaN where the label is unknown."""

    log_ratios: Floats  # what the labels add to the network's log odds
    probabilities: Labels  # that the attribute is present


def estimate_posteriors(
    training: Observed, validation: Observed, identity_voting: bool
) -> tuple[Posterior, Posterior]:
    debiased = _without_memorisation(training, validation)
    if identity_voting and (outvoted := _outvoted(debiased, validation)):
        validation = replace(validation, labels=outvoted[1])
        debiased = _without_memorisation(replace(training, labels=outvoted[0]), validation)
    of_training = fit_noise(debiased.logits[None], debiased.labels)
    of_validation = fit_noise(validation.logits[None], validation.labels, rates_of=of_training)
    return _posterior(debiased, of_training), _posterior(validation, of_validation)


def at_most_one(probabilities: Labels, vocabulary: Vocabulary) -> Labels:
    """Conditions the probabilities on no two members of an exclusive group being present."""
    found = probabilities.copy()
    for members in vocabulary.groups.values():
        columns = [vocabulary.attributes.index(name) for name in members]
        odds = found[:, columns] / (1 - found[:, columns]).clip(min=1e-7)
        found[:, columns] = odds / (1 + np.nansum(odds, axis=1, keepdims=True))
    return found


def _outvoted(*parts: Observed) -> list[Labels]:
    """Returns each part's labels after identity voting, or nothing if no label is overruled.

    The votes' weight is fitted for each attribute: it is high for a coat, and low for a smile.
    """
    votes = np.concatenate([_votes(part) for part in parts])
    if not votes.any():
        return []
    labels = np.concatenate([part.labels for part in parts])
    voted = np.where(votes == 0, np.nan, labels)
    # Centred, so that votes cannot stand in for the offset of an attribute that no person keeps.
    mean_vote = votes.sum(axis=0) / (votes != 0).sum(axis=0).clip(min=1)
    covariates = np.stack([np.concatenate([part.logits for part in parts]), votes - mean_vote])
    model = fit_noise(covariates, voted)
    overruled = np.abs(model.posterior(covariates, voted) - labels) > 0.5
    overruled &= (votes * (labels - 0.5) < 0) & (model.slopes[1] > _MIN_VOTE_WEIGHT)
    starts = np.cumsum([len(part.labels) for part in parts[:-1]])
    return np.split(np.where(overruled, 1 - labels, labels), starts) if overruled.any() else []


def _votes(part: Observed) -> Floats:
    """Returns, from -1 to 1, how far positives outnumber negatives in the person's other crops."""
    signs = np.nan_to_num(2 * part.labels - 1)
    totals = np.zeros((part.people.max() + 1, signs.shape[1]), np.float32)
    np.add.at(totals, part.people, signs)
    sizes = np.bincount(part.people)
    one_person = (sizes <= _PLACEHOLDER_SIZE * np.median(sizes[sizes > 0]))[part.people, None]
    return cast(Floats, one_person * np.tanh((totals[part.people] - signs) / _VOTES_TO_SATURATE))


def _without_memorisation(training: Observed, validation: Observed) -> Observed:
    """Removes the bias of the training logits toward their own labels, which hides wrong ones.

    The bias is the shift at which they show as much noise as the validation logits do.
    """
    expected = _noise_rates(validation)
    rows = slice(None, None, len(training.labels) // _BISECTION_CROPS + 1)
    sample = Observed(training.logits[rows], training.labels[rows], training.people[rows])

    def without(bias: float, part: Observed) -> Observed:
        return replace(part, logits=part.logits - bias * np.nan_to_num(2 * part.labels - 1))

    def excess(bias: float) -> float:
        return float(np.nansum(_noise_rates(without(bias, sample)) - expected))

    excesses, low = {0.0: excess(0)}, 0.0
    high = min(_MAX_BIAS_PER_NOISE * float(np.nanmean(expected)), _MAX_BIAS)
    for _ in range(_BISECTIONS if excesses[0] < 0 else 0):
        bias = ((low**0.5 + high**0.5) / 2) ** 2  # Small biases need the finer steps.
        excesses[bias] = excess(bias)
        low, high = (bias, high) if excesses[bias] < 0 else (low, bias)
    return without(min(excesses, key=lambda bias: abs(excesses[bias])), training)


def _posterior(part: Observed, model: NoiseModel) -> Posterior:
    return Posterior(model.log_ratios(part.labels), model.posterior(part.logits[None], part.labels))


def _noise_rates(part: Observed) -> Floats:
    """Returns each attribute's expected fraction of wrong labels. NaN for one without labels."""
    found = _posterior(part, fit_noise(part.logits[None], part.labels))
    wrong = np.abs(found.probabilities - part.labels)
    with np.errstate(invalid="ignore"):
        return cast(Floats, np.nansum(wrong, axis=0) / (~np.isnan(wrong)).sum(axis=0))
