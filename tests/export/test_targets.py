import numpy as np
import pytest

from dropnet import DropnetError
from dropnet.export.recalibrate.targets import fit_to_targets, parse_targets
from dropnet.model.spec import Target, Vocabulary
from dropnet.model.thresholds import DecisionRule

HAT = DecisionRule.of(Vocabulary(("hat",), {}), "f1", {"hat": 0.5})


def calibrated(count, seed):
    """Uniform true chances. A threshold t has the precision (1 + t) / 2, and the recall 1 - t²."""
    rng = np.random.default_rng(seed)
    scores = rng.random((count, 1))
    return scores, (rng.random((count, 1)) < scores).astype(np.float32), np.arange(count)


@pytest.mark.parametrize(
    ("target", "threshold"), [(Target("precision", 0.9), 0.8), (Target("recall", 0.91), 0.3)]
)
def test_the_threshold_is_the_one_that_theory_gives(target, threshold):
    rule, missed = fit_to_targets(HAT, {"hat": target}, *calibrated(50_000, seed=0))
    assert (rule.thresholds["hat"], missed) == (pytest.approx(threshold, abs=0.02), {})


@pytest.mark.parametrize("metric", ["precision", "recall"])
def test_a_threshold_that_reaches_its_target_stays(metric):
    assert fit_to_targets(HAT, {"hat": Target(metric, 0.6)}, *calibrated(500, seed=0)) == (HAT, {})


def test_most_small_samples_give_a_threshold_that_truly_reaches_the_target():
    targets = {"hat": Target("precision", 0.85)}
    found = [
        fit_to_targets(HAT, targets, *calibrated(300, seed))[0].thresholds["hat"]
        for seed in range(100)
    ]
    assert np.mean(np.array(found) >= 0.7) > 0.7


@pytest.mark.parametrize("metric", ["precision", "recall"])
def test_many_crops_of_few_people_support_no_target(metric):
    people = np.arange(400) // 10
    labels = (people < 3).astype(np.float32)[:, None]
    rule, missed = fit_to_targets(HAT, {"hat": Target(metric, 0.9)}, labels, labels, people)
    assert rule == HAT
    assert missed == {"hat": "it takes at least 9 people with the attribute, and there are 3"}


def test_unknown_labels_are_no_mistakes():
    labels = np.repeat([1, np.nan, 0], 30).astype(np.float32)[:, None]
    scores = np.repeat([0.8, 0.9, 0.1], 30)[:, None]
    assert fit_to_targets(
        HAT, {"hat": Target("precision", 0.9)}, scores, labels, np.arange(90)
    ) == (HAT, {})


def colours(red, blue, is_red):
    """100 people for each value."""
    vocabulary = Vocabulary(("red", "blue"), {"colour": ("red", "blue")})
    rule = DecisionRule.of(vocabulary, "f1", {"red": 0.5, "blue": 0.5})
    scores, labels = np.c_[red, blue], np.c_[is_red, np.logical_not(is_red)].astype(np.float32)
    return rule, scores.repeat(100, 0), labels.repeat(100, 0), np.arange(100 * len(red))


def test_recall_does_not_count_crops_that_another_member_of_the_group_wins():
    rule, *data = colours(red=[0.9, 0.6, 0.1], blue=[0.1, 0.7, 0.9], is_red=[1, 1, 0])
    _, missed = fit_to_targets(rule, {"red": Target("recall", 0.9)}, *data)
    assert missed == {"red": "the most that any threshold shows is 46%"}


def test_a_target_still_holds_after_another_member_gives_crops_up():
    # Blue is wrong on the middle 100. When it gives them up, they fall to red, which is wrong too.
    rule, scores, labels, people = colours([0.9, 0.6, 0.1], [0.1, 0.7, 0.9], is_red=[1, 0, 0])
    labels[100:200] = 0
    targets = dict.fromkeys(("red", "blue"), Target("precision", 0.9))
    rule, missed = fit_to_targets(rule, targets, scores, labels, people)
    assert not missed
    assert np.array_equal(rule.decide(scores), labels == 1)


def test_targets_are_read_as_shares_or_percentages():
    assert parse_targets(["0.9"], [" hat = 75% "], ["hat"]) == {
        "": Target("precision", 0.9),
        "hat": Target("recall", 0.75),
    }


@pytest.mark.parametrize(
    ("precision", "recall", "message"),
    [
        *((text, "hat=0.5", "as a share") for text in ("90", "1", "0", "nan", "0,9", "int8", "")),
        ("hats=0.9", "0.9", "Did you mean hat"),
        ("0.9", "0.9", "two targets for all attributes"),
        ("hat=0.9", "hat=0.9", "two targets for hat"),
    ],
)
def test_a_bad_target_is_refused(precision, recall, message):
    with pytest.raises(DropnetError, match=message):
        parse_targets([precision], [recall], ["hat"])
