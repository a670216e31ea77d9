import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

from dropnet.scoring.calibration import _equal_error_threshold
from dropnet.train.loop import clearly_worse


@pytest.mark.parametrize(("rise", "worse"), [([3, -2, 2, -2], False), ([1, 2, 1, 0], True)])
def test_a_rise_within_its_standard_error_is_not_clearly_worse(rise, worse):
    assert clearly_worse(5.0 + np.array(rise), np.full(4, 5.0)) == worse


def test_the_equal_error_threshold_ignores_how_rare_a_class_is():
    negatives = norm.ppf(np.linspace(0.001, 0.999, 900), -1, 1)
    positives = norm.ppf(np.linspace(0.005, 0.995, 100), 5, 2)
    labels = np.r_[np.zeros(900), np.ones(100), np.nan]
    found = _equal_error_threshold(expit(np.r_[negatives, positives, 9]), labels)
    assert found == pytest.approx(expit(1), abs=0.02)  # two standard deviations from each mean
