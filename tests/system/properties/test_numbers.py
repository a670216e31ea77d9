"""The loss, thresholds, metrics and calibration, beside plain loops and scikit-learn."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from system.properties.seeded import seeded

from dropnet.model.spec import Vocabulary
from dropnet.model.thresholds import DecisionRule, parse_overrides
from dropnet.scoring.calibration import fit_calibration, fit_thresholds, positive_rates
from dropnet.scoring.metrics import Confusion, calibration_errors
from dropnet.train import DropLoss

SHARES = st.floats(0, 1)
ORACLES = {
    "balanced": metrics.balanced_accuracy_score,
    "accuracy": metrics.accuracy_score,
    "f1": metrics.f1_score,
}


@st.composite
def batches(draw):
    """Logits and labels [N, A]. An attribute may be unknown throughout, or of one class."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    shape = draw(st.integers(1, 40)), draw(st.integers(1, 4))
    labels = (rng.random(shape) < rng.choice([0, 0.2, 0.5, 0.5], shape[1])).astype(np.float32)
    labels[rng.random(shape) < rng.choice([0, 0.3, 0.3, 1], shape[1])] = np.nan
    return rng.normal(0, draw(st.sampled_from([1, 3])), shape), labels


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@seeded(60)
@given(batches(), st.sampled_from([0, 0.3, 0.6, 1]), st.sampled_from([1, 0.5]), st.integers(0, 20))
def test_the_loss_drops_the_papers_count_of_the_worst_labels(batch, lam, beta, epoch):
    logits, labels = batch
    norms = np.abs(sigmoid(logits) - labels)
    means = {a: np.nanmean(column) for a, column in enumerate(norms.T) if np.isfinite(column).any()}
    dropped, gradient, expected = np.zeros(labels.shape, bool), np.zeros(labels.shape), 0
    for a, mean in means.items():
        low, high = min(means.values()), max(means.values())
        candidates = (norms[:, a] >= 1 - lam * min(epoch / 10, 1)).sum()
        count = math.floor(beta * ((mean - low) / (high - low or 1)) * candidates)
        dropped[np.argsort(-norms[:, a])[:count], a] = True
        if (kept := ~np.isnan(labels[:, a]) & ~dropped[:, a]).any():
            expected -= np.log(1 - norms[kept, a]).mean()
            gradient[kept, a] = (sigmoid(logits) - labels)[kept, a] / kept.sum()

    tensor, criterion = torch.tensor(logits, requires_grad=True), DropLoss(lam, beta)
    loss = criterion(tensor, torch.tensor(labels), epoch)
    loss.backward()
    np.testing.assert_array_equal(criterion.dropped, dropped)
    assert loss.item() == pytest.approx(expected)
    np.testing.assert_allclose(tensor.grad, gradient, atol=1e-9)


@seeded(20)
@given(batches(), st.sampled_from([1, 1000]))
def test_the_loss_is_finite_and_treats_yes_and_no_alike(batch, scale):
    logits, labels = scale * torch.tensor(batch[0]), torch.tensor(batch[1])
    loss = DropLoss()(logits, labels, 10).item()
    assert 0 <= loss < math.inf
    assert DropLoss()(-logits, 1 - labels, 10).item() == pytest.approx(loss)


LEVELS = st.sampled_from([0, 0.00001, 0.25, 0.5, 0.75, 0.99999, 1])  # few, so that they tie


@seeded(60)
@given(
    st.lists(st.tuples(LEVELS, LEVELS, st.sampled_from("ab-")), min_size=1, max_size=6),
    st.sampled_from(list(ORACLES)),
)
def test_a_tag_reaches_its_threshold_and_is_the_best_of_its_group(attributes, threshold_set):
    scores, thresholds, groups = (
        dict(zip("uvwxyz", c, strict=False)) for c in zip(*attributes, strict=True)
    )
    members = {group: tuple(n for n in groups if groups[n] == group) for group in "ab"}
    tags = [name for name in scores if scores[name] >= thresholds[name]]
    for group in () if threshold_set == "balanced" else members.values():
        best = max((name for name in tags if name in group), key=scores.get, default=None)
        tags = [name for name in tags if name == best or name not in group]

    rule = DecisionRule.of(Vocabulary(tuple(scores), members), threshold_set, thresholds)
    (decisions,) = rule.decide(np.array([list(scores.values())], np.float32))
    assert decisions.tolist() == [name in tags for name in scores]


@seeded(20)
@given(st.dictionaries(st.text("aé_=5", min_size=1), SHARES, max_size=3))
def test_typed_thresholds_are_read_exactly(thresholds):
    assert parse_overrides(f"{name} = {value}" for name, value in thresholds.items()) == thresholds


@seeded(30)
@given(batches(), st.sampled_from(list(ORACLES)))
def test_metrics_equal_scikit_learns_on_the_known_labels(batch, name):
    decisions, labels = batch[0] > 0, batch[1]
    expected = [
        100 * ORACLES[name](truth[known], decided[known]) if {0, 1} <= set(truth) else np.nan
        for truth, decided, known in zip(labels.T, decisions.T, ~np.isnan(labels.T), strict=True)
    ]
    np.testing.assert_allclose(Confusion.count(decisions, labels).metric(name), expected)


@seeded(30)
@given(batches())
def test_the_calibration_error_is_the_weighted_gap_of_fifteen_bins(batch):
    scores, labels = sigmoid(batch[0]), batch[1]
    for error, column, truth in zip(
        calibration_errors(scores, labels), scores.T, labels.T, strict=True
    ):
        pairs = [(score, yes) for score, yes in zip(column, truth, strict=True) if yes in (0, 1)]
        bins = [np.array([p for p in pairs if int(15 * p[0]) == index]) for index in range(15)]
        gaps = [abs(b[:, 0].mean() - b[:, 1].mean()) * len(b) / len(pairs) for b in bins if len(b)]
        assert error == pytest.approx(sum(gaps) if {0, 1} <= set(truth) else np.nan, nan_ok=True)


@seeded(15)
@given(batches())
def test_any_labels_give_a_rising_calibration_and_usable_thresholds(batch):
    logits, labels = batch
    people = np.arange(len(labels)) // 2
    calibration = fit_calibration(logits, labels, people)
    assert min(calibration.slopes) > 0
    fitted = fit_thresholds(calibration.scores(logits), labels, people, positive_rates(labels))
    assert all(0 < value < 1 for values in fitted.values() for value in values)
