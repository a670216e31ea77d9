import numpy as np
import pytest
from scipy.special import expit, logit

from dropnet.label_noise.flip_rates import fit_noise
from dropnet.label_noise.posteriors import Observed, at_most_one, estimate_posteriors
from dropnet.model.spec import Vocabulary
from dropnet.scoring.calibration import fit_thresholds, positive_rates

PRIORS = np.array([0.5, 0.4, 0.3, 0.2, 0.1, 0.05])


def world(crops, seed, views=1, skill=3.0, false_positive=0.0, false_negative=0.0, priors=PRIORS):
    """The truth, and what is observed: the logits of its true probabilities, and noisy labels."""
    draws = np.random.default_rng(seed)
    people = np.arange(crops) // views
    truth = (draws.random((crops, len(priors))) < priors)[people]
    logits = skill * draws.normal(skill * (truth - 0.5)) + logit(priors)
    flips = draws.random(truth.shape) < np.where(truth, false_negative, false_positive)
    return truth, Observed(logits, (truth ^ flips).astype(np.float32), people)


@pytest.mark.parametrize(
    ("false_positive", "false_negative"), [(0, 0), (0.2, 0.2), (0, 0.3), (0.35, 0.1)]
)
def test_the_two_rates_are_recovered(false_positive, false_negative):
    _, seen = world(6000, 0, false_positive=false_positive, false_negative=false_negative)
    model = fit_noise(seen.logits[None] / 2 + 1, seen.labels)
    assert expit(model.false_positive) == pytest.approx(false_positive, abs=0.03)
    assert expit(model.false_negative) == pytest.approx(false_negative, abs=0.04)


def test_a_weak_network_is_not_taken_for_noise():
    parts = [world(crops, crops, skill=1)[1] for crops in (3000, 300)]
    for part, found in zip(parts, estimate_posteriors(*parts, identity_voting=True), strict=True):
        assert (np.abs(found.probabilities - part.labels) > 0.5).mean() < 0.005


def test_unknown_labels_stay_unknown_and_an_unlabelled_attribute_does_no_harm():
    parts = [world(600, seed, views=4, false_positive=0.2)[1] for seed in (0, 1)]
    for part in parts:
        part.labels[::3, 0] = part.labels[:, 1] = np.nan
    for part, found in zip(parts, estimate_posteriors(*parts, identity_voting=True), strict=True):
        assert (np.isnan(found.probabilities) == np.isnan(part.labels)).all()


def test_labels_that_the_network_has_partly_memorised_are_still_found():
    (truth, seen), (_, unseen) = (
        world(6000, seed, skill=2, false_positive=0.2, false_negative=0.2) for seed in (0, 1)
    )
    biased = Observed(seen.logits + (2 * seen.labels - 1), seen.labels, seen.people)
    found, _ = estimate_posteriors(biased, unseen, identity_voting=False)
    best = seen.logits + (2 * seen.labels - 1) * np.log(0.8 / 0.2) > 0
    assert np.abs(found.probabilities - seen.labels).mean() == pytest.approx(0.2, abs=0.025)
    assert ((found.probabilities > 0.5) == truth).mean() > (best == truth).mean() - 0.005


def test_a_persons_other_crops_find_slips_that_a_weak_network_cannot():
    (truth, seen), (_, unseen) = (
        world(2400, seed, views=12, skill=1, false_positive=0.15, false_negative=0.15)
        for seed in (0, 1)
    )
    together, alone = (
        estimate_posteriors(seen, unseen, compare)[0].probabilities > 0.5
        for compare in (True, False)
    )
    assert (together != truth).mean() < 0.02 < 0.08 < (alone != truth).mean()


def test_an_attribute_that_changes_from_crop_to_crop_is_not_outvoted():
    parts = []
    for seed in (0, 1):
        _, part = world(2400, seed, views=12, skill=1, false_positive=0.15, false_negative=0.15)
        _, passing = world(2400, seed + 2, skill=0.1)
        part.logits[:, 4], part.labels[:, 4] = passing.logits[:, 4], passing.labels[:, 4]
        parts.append(part)
    log_ratios = estimate_posteriors(*parts, identity_voting=True)[0].log_ratios[:, 4]
    assert ((log_ratios > 0) == parts[0].labels[:, 4]).all()


def test_a_whole_person_who_is_labelled_wrong_is_still_doubted():
    (truth, seen), (_, unseen) = (world(4000, seed, views=8) for seed in (0, 1))
    for part in (seen, unseen):
        wrong = part.people % 10 == 0
        part.labels[wrong] = 1 - part.labels[wrong]
    found, _ = estimate_posteriors(seen, unseen, identity_voting=True)
    assert ((found.probabilities > 0.5) == truth)[seen.people % 10 == 0].mean() > 0.8


def test_thresholds_from_posteriors_are_those_of_the_truth():
    truth, seen = world(8000, 0, skill=2, false_positive=0.2, false_negative=0.2)
    _, found = estimate_posteriors(seen, seen, identity_voting=False)
    of_truth, of_posteriors, of_labels = (
        np.array(fit_thresholds(expit(seen.logits), y, seen.people, positive_rates(y))["f1"])
        for y in (truth.astype(np.float32), found.probabilities, seen.labels)
    )
    assert np.abs(of_posteriors - of_truth).max() < 0.1 < np.abs(of_labels - of_truth).max()


@pytest.mark.parametrize("seed", [0, 10, 20])
def test_on_clean_labels_a_rare_and_hard_attribute_keeps_its_positives(seed):
    priors = np.array([0.5, 0.4, 0.3, 0.3, 0.2, 0.2, 0.1, 0.03, 0.01])
    skill = np.array([3] * 7 + [1.5] * 2)
    parts = [world(n, seed + i, skill=skill, priors=priors)[1] for i, n in enumerate((3000, 333))]
    for part, found in zip(parts, estimate_posteriors(*parts, identity_voting=True), strict=True):
        assert (found.probabilities.sum(axis=0) >= 0.85 * part.labels.sum(axis=0)).all()


def test_a_placeholder_identity_overrules_no_label():
    parts = [world(3000, seed, views=6, skill=2)[1] for seed in (0, 1)]
    for part in parts:
        part.people[:600] = 0
    log_ratios = estimate_posteriors(*parts, identity_voting=True)[0].log_ratios
    assert ((log_ratios > 0) == parts[0].labels).all()


def test_the_members_of_a_group_share_one_positive():
    truth = np.array([[0.8, 0.6, 0.9], [1, np.nan, 0.9]], np.float32)
    found = at_most_one(truth, Vocabulary(("a", "b", "c"), {"group": ("a", "b")}))
    only_a, only_b, neither = 0.8 * 0.4, 0.2 * 0.6, 0.2 * 0.4
    total = only_a + only_b + neither
    np.testing.assert_allclose(found, [[only_a / total, only_b / total, 0.9], truth[1]], rtol=1e-5)
