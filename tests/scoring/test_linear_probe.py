import tracemalloc

import numpy as np
import pytest
from scipy.special import expit

from dropnet.scoring.linear_probe import fit_heads, fold_numbers


def world(crops, width, seed):
    """Features, labels, and the labels' true probabilities."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(crops, width))
    chances = expit(2 * features[:, :2] - [0, 2])
    return 3 * features + 10, (rng.random((crops, 2)) < chances).astype(np.float32), chances


def test_scores_are_near_the_true_probabilities_and_unknown_labels_count_nowhere():
    (features, labels, _), (others, _, chances) = world(8000, 10, 0), world(500, 10, 1)
    labels[::2, 1], people = np.nan, np.arange(8000)
    heads = fit_heads([features[:, :4], features[:, 4:]], labels, people, fold_numbers(people))
    assert np.abs(expit(heads.logits(others)) - chances).mean(axis=0).max() < 0.03


def test_held_out_scores_do_not_profit_from_a_persons_other_crops():
    features, people = world(60, 300, 0)[0].repeat(4, axis=0), np.arange(60).repeat(4)
    labels = np.random.default_rng(1).integers(2, size=(60, 8)).repeat(4, axis=0).astype("f4")
    heads = fit_heads([features], labels, people, fold_numbers(people))
    assert ((heads.held_out > 0) == labels).mean() == pytest.approx(0.5, abs=0.08)


def test_the_fit_never_holds_all_the_features_at_once():
    (features, labels, _), people = world(30_000, 200, 0), np.arange(30_000)
    folds = fold_numbers(people)
    tracemalloc.start()
    fit_heads([features], labels, people, folds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * features.size  # one copy in float32


def test_one_positive_and_constant_features_give_finite_heads():
    labels, people = np.eye(30, 1, dtype=np.float32), np.arange(30)
    heads = fit_heads([np.ones((30, 5))], labels, people, fold_numbers(people))
    assert expit(heads.logits(np.ones((1, 5)))).item() == pytest.approx(1 / 30, abs=0.01)
