"""Fits a linear head for each attribute on frozen features (a linear probe).

The heads are ridge regressions on the labels. Cross-validation chooses each one's penalty, and its
held-out predictions fit the calibration, so no labels are set aside.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dropnet.arrays import Floats, Indices, Labels, Rows
from dropnet.scoring.calibration import fit_calibration, logit

FOLDS = 5
_CHUNK = 1024  # rows of features that are in memory at once
_PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0)  # For features with a mean squared norm of 1.
_DAMPING = 0.2  # of the mean deviation. Standardising a nearly dead feature would amplify noise.
_MIN_SPREAD = 0.25  # In logits. A head without signal still ranks crops.
_MAX_GAP = 12  # between the classes' mean logits. Separable data would make it infinite.


@dataclass(frozen=True)
class Heads:
    """`features @ weights + biases` are calibrated logits."""

    weights: Floats  # [D, A]
    biases: Floats  # [A]
    held_out: Floats  # [N, A]: each labelled crop's logits from a fit without its fold

    def logits(self, features: Floats) -> Floats:
        return np.asarray(features @ self.weights + self.biases)


def fold_numbers(units: Indices) -> Indices:
    """Each crop's cross-validation fold. The crops of a unit, such as a person, stay together."""
    distinct, numbers = np.unique(units, return_inverse=True)
    return np.random.default_rng(0).permutation(len(distinct))[numbers] % FOLDS


def fit_heads(blocks: Sequence[Rows], labels: Labels, people: Indices, folds: Indices) -> Heads:
    """Fits heads on the blocks of features [N, D_i] side by side. Each block weighs the same.

    Every attribute needs a positive and a negative label.
    """
    features = _Standardised(blocks)
    weights = np.zeros((len(features.means), labels.shape[1]))
    held_out = np.zeros(labels.shape)
    patterns, pattern_of = np.unique(~np.isnan(labels.T), axis=0, return_inverse=True)
    for number, known in enumerate(patterns):  # Attributes with the same known rows share the work.
        columns = pattern_of.ravel() == number
        weights[:, columns], predicted = _cross_validated(
            features, np.flatnonzero(known), labels[:, columns], folds
        )
        held_out[:, columns] = features.times(np.arange(len(labels)), weights[:, columns])
        held_out[np.ix_(known, columns)] = predicted

    slopes, offsets = np.array(list(map(_discriminant, held_out.T, labels.T))).T
    platt = fit_calibration(held_out * slopes + offsets, labels, people)
    slopes, offsets = slopes * platt.slopes, offsets * platt.slopes + platt.offsets
    weights *= features.scales[:, None] * slopes
    return Heads(weights, offsets - features.means @ weights, held_out * slopes + offsets)


class _Standardised:
    """Reads the blocks a few rows at a time, so that memory does not grow with their number."""

    def __init__(self, blocks: Sequence[Rows]) -> None:
        self._blocks = blocks
        means, scales = zip(*map(_mean_and_scales, blocks), strict=True)
        self.means = np.concatenate(means, dtype=np.float32)
        self.scales = (np.concatenate(scales) / np.sqrt(len(blocks))).astype(np.float32)

    def __getitem__(self, rows: Indices) -> Floats:
        joined = np.hstack([block[rows] for block in self._blocks], dtype=np.float32)
        return np.asarray((joined - self.means) * self.scales)

    def times(self, rows: Indices, weights: Floats) -> Floats:
        return np.concatenate([self[part] @ weights for part in _chunks(rows)], axis=-2)


def _chunks(rows: Indices) -> Iterator[Indices]:
    return (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))


def _mean_and_scales(block: Rows) -> tuple[Floats, Floats]:
    """The scales standardise each feature, and give the block a mean squared norm of 1."""
    parts = list(_chunks(np.arange(len(block))))
    mean = sum(block[part].sum(axis=0, dtype=np.float64) for part in parts) / len(block)
    squares = sum(np.square(block[part] - mean).sum(axis=0) for part in parts)
    deviations = np.sqrt(squares / len(block))
    factors = 1 / (deviations + _DAMPING * deviations.mean() + 1e-12)
    return np.asarray(mean), factors / max(float(np.linalg.norm(deviations * factors)), 1e-6)


def _cross_validated(
    features: _Standardised, rows: Indices, labels: Labels, folds: Indices
) -> tuple[Floats, Floats]:
    """The weights under each attribute's best penalty, and the rows' held-out predictions."""
    predicted = np.zeros((len(_PENALTIES), len(rows), labels.shape[1]))
    for tested in (folds[rows] == fold for fold in np.unique(folds[rows])):
        if not tested.all():
            fitted = _ridge(features, rows[~tested], labels)
            predicted[:, tested] = features.times(rows[tested], fitted)
    errors = (predicted - labels[rows]).var(axis=1)  # The calibration supplies the intercept.
    best, columns = errors.argmin(axis=0), np.arange(labels.shape[1])
    return _ridge(features, rows, labels)[best, :, columns].T, predicted[best, :, columns].T


def _ridge(features: _Standardised, rows: Indices, labels: Labels) -> Floats:
    """Weights [penalties, D, A], solved in the dual or the primal form, whichever is smaller."""
    mean = sum(features[part].sum(axis=0) for part in _chunks(rows)) / len(rows)
    y, width = labels - labels[rows].mean(axis=0), len(features.means)
    if len(rows) <= width:
        x = features[rows] - mean
        return x.T @ _solutions(x @ x.T, y[rows])
    gram, targets = np.zeros((width, width), np.float32), np.zeros((width, y.shape[1]), np.float32)
    for part in _chunks(rows):
        x = features[part] - mean
        gram += x.T @ x
        targets += x.T @ y[part]
    return _solutions(gram, targets)


def _solutions(gram: Floats, targets: Floats) -> Floats:
    """One for each penalty. It overwrites the diagonal, since a copy of `gram` would be large."""
    diagonal, solved = gram.diagonal().copy(), []
    for penalty in _PENALTIES:
        np.fill_diagonal(gram, diagonal + penalty)
        solved.append(np.linalg.solve(gram, targets))
    return np.stack(solved)


def _discriminant(predicted: Floats, labels: Floats) -> tuple[float, float]:
    """The slope and offset that make log odds of the predictions, if each class is Gaussian."""
    yes, no = predicted[labels == 1], predicted[labels == 0]
    prior, gap = len(yes) / (len(yes) + len(no)), yes.mean() - no.mean()
    variance = prior * yes.var() + (1 - prior) * no.var() + 1e-12
    slope = min(max(gap / variance, _MIN_SPREAD / np.sqrt(variance)), _MAX_GAP / max(gap, 1e-3))
    return float(slope), float(logit(np.array(prior)) - slope * (yes.mean() + no.mean()) / 2)
