from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit, logit

from dropnet.scoring.calibration import (
    fit_calibration,
    fit_thresholds,
    fit_thresholds_under,
    positive_rates,
)


def world(crops, priors, seed=0):
    """Labels, and the logits of their true probabilities."""
    rng = np.random.default_rng(seed)
    labels = (rng.random((crops, len(priors))) < priors).astype(np.float32)
    return labels, 2 * rng.normal(2 * labels - 1) + logit(priors)


def test_the_cap_keeps_a_hard_attribute_off_most_crops():
    labels, true = world(4000, [0.3, 0.3, 0.95, 0.3])
    true[:, 0] = np.random.default_rng(1).normal(logit(0.3), 0.3, 4000)  # It tells nothing.
    scores = expit(true)
    labels[:, 3] = np.nan
    given = "abcd", scores, labels, np.arange(4000), positive_rates(labels)
    rules = (
        SimpleNamespace(
            gates={},
            max_thresholds={},
            tags_per_positive=cap,
            equal_error_rate=(),
            min_thresholds={},
        )
        for cap in (None, 1.2)
    )
    best, raised = ([*fit_thresholds_under(each, *given)["f1"].values()] for each in rules)
    assert (scores[:, 0] >= best[0]).sum() > 1.3 * labels[:, 0].sum()
    assert (scores[:, 0] >= raised[0]).sum() == pytest.approx(1.2 * labels[:, 0].sum(), abs=3)
    assert raised[1:] == best[1:]


def test_calibration_undoes_overconfidence():
    labels, true = world(20_000, [0.5, 0.2, 0.05])
    raw = true * [3, 2, 1] + [1, -2, 0]
    scores = fit_calibration(raw, labels, np.arange(len(raw))).scores(raw)
    assert np.abs(scores - expit(true)).mean() < 0.01


def test_thresholds_find_the_optima_of_decision_theory():
    priors = np.array([0.5, 0.2, 0.05])
    labels, true = world(50_000, priors)
    fitted = fit_thresholds(expit(true), labels, np.arange(len(true)), positive_rates(labels))
    np.testing.assert_allclose(logit(fitted["balanced"]), logit(priors), atol=0.25)
    np.testing.assert_allclose(fitted["accuracy"], 0.5, atol=0.07)
    assert fitted["f1"][2] < fitted["f1"][0] < 0.5


def test_an_attribute_seen_on_one_person_leans_on_the_shared_line():
    priors = np.array([0.5, 0.3, 0.2, 0.1, 0.05, 0.02])
    labels, true = world(4000, priors)
    people, scores = np.arange(4000), expit(true)
    positive = labels[:, 5] == 1
    scores[positive, 5] = 0.9  # Its own best threshold is now far too high.
    one_person = np.where(positive, -1, people)
    of_one, of_many = (
        fit_thresholds(scores, labels, who, priors)["balanced"][5] for who in (one_person, people)
    )
    assert of_one < 0.08 < of_many


def test_unknown_labels_count_nowhere():
    labels, true = world(500, [0.5, 0.2])
    labels[::2] = np.nan
    other = true.copy()
    other[::2] = 9
    people, priors = np.arange(500), positive_rates(labels)
    assert priors == pytest.approx(labels[1::2].mean(axis=0), abs=0.005)
    assert fit_calibration(true, labels, people) == fit_calibration(other, labels, people)
    fits = [fit_thresholds(expit(x), labels, people, priors) for x in (true, other)]
    assert fits[0] == fits[1]


def test_separable_data_gets_thresholds_between_the_classes():
    labels = np.array([[0], [1]] * 10, np.float32)
    raw, people = 40 * labels - 20, np.arange(20)
    scores = fit_calibration(raw, labels, people).scores(raw)
    for [threshold] in fit_thresholds(scores, labels, people, positive_rates(labels)).values():
        assert 0.2 < threshold < 0.8
