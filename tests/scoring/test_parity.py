import numpy as np
import pytest

from dropnet.model.spec import Vocabulary
from dropnet.model.thresholds import rules_by_set
from dropnet.scoring.parity import Reference, check_decisions, check_scores

RULES = rules_by_set(
    Vocabulary(("hat",), {}),
    {"f1": {"hat": 0.5}, "accuracy": {"hat": 0.5}, "balanced": {"hat": 0.2}},
)
NUMBERS = np.arange(1000)  # In place of crops: each runner looks its scores up.
SCORES = np.where(NUMBERS < 20, 0.9, 0.1)[:, None]


def changed(rows, score):
    scores = SCORES.copy()
    scores[rows] = score
    return scores.__getitem__


@pytest.mark.parametrize(("score", "passes"), [(0.10009, True), (0.10011, False), (np.nan, False)])
def test_fp32_must_be_within_1e_4(score, passes):
    assert check_scores(changed(999, score), Reference("ours", NUMBERS, SCORES)).passed == passes


@pytest.mark.parametrize(("flips", "passes"), [(10, True), (11, False)])
def test_99_percent_of_decisions_must_be_equal_under_every_set(flips, passes):
    runner = changed(slice(-flips, None), 0.3)
    parity = check_decisions(runner, Reference("ours", NUMBERS, SCORES), RULES)
    assert parity.agreement == pytest.approx(
        {"f1": 100, "accuracy": 100, "balanced": 100 - flips / 10}
    )
    assert parity.passed == passes


def test_lost_points_fail_though_nearly_all_decisions_are_equal():
    reference = Reference("ours", NUMBERS, SCORES, labels=SCORES.round())
    parity = check_decisions(changed(0, 0.1), reference, RULES)
    assert parity.points_lost["balanced"] == pytest.approx(2.5)
    assert "Balanced accuracy falls by 2.50" in parity.failure


def test_of_a_withheld_picture_only_the_rejection_must_be_equal():
    names = ("hat", "is_crop")
    rules = rules_by_set(Vocabulary(names, {}), dict.fromkeys(RULES, dict.fromkeys(names, 0.5)))
    scores = np.column_stack([SCORES, NUMBERS < 500])
    changed = scores.copy()
    changed[600:, 0] = changed[500:503, 1] = 0.6
    changed[:3, 0] = 0
    parity = check_decisions(changed.__getitem__, Reference("ours", NUMBERS, scores), rules)
    assert parity.agreement["f1"] == pytest.approx(100 - 100 * 6 / 1500)


@pytest.mark.parametrize("size", [1, 7, 64])
def test_a_fault_at_one_batch_size_is_found_with_few_crops(size):
    def runner(rows):
        return SCORES[rows] * (np.nan if len(rows) == size else 1)

    reference = Reference("ours", NUMBERS[:30], SCORES[:30])
    assert not check_scores(runner, reference).passed
    assert "not numbers" in check_decisions(runner, reference, RULES).failure
