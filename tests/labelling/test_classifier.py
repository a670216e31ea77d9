import numpy as np
from numpy import nan
from numpy.testing import assert_array_equal

from dropnet.labelling.classifier import Classifier, decide
from dropnet.model.spec import Vocabulary


def test_questions_are_doubtful_unanswered_and_unlike_each_other():
    # Three kinds of crop, ten of each, and the last kind is beyond doubt.
    kinds = np.arange(30) // 10
    logits = np.float32([0, 0.3, -9])[kinds]
    classifier = Classifier("whole", np.eye(3)[kinds], logits)
    answers = np.full(30, nan, np.float32)
    assert sorted(kinds[classifier.most_informative(logits, answers, 2)]) == [0, 1]
    answers[:9] = 1
    asked = classifier.most_informative(logits, answers, 100)
    assert kinds[asked[0]] == 1
    assert sorted(asked) == list(range(9, 30))


def test_each_class_keeps_its_more_confident_half_even_if_no_score_is_sure():
    scores = np.array([[0.18, 0.2, 0.24, 0.45, 0.52, 0.55, 0.6, 0.62]]).T
    labels = decide(scores, np.full((8, 1), nan, np.float32), Vocabulary(("hat",), {}))
    assert_array_equal(labels.ravel(), [0, 0, nan, nan, nan, nan, 1, 1])


def test_a_group_with_exactly_one_yes_is_never_all_noes():
    vocabulary = Vocabulary(("red", "blue", "green"), {"top": ("red", "blue", "green")})
    scores, corrections = np.array([[0.98, 0.01, 0.01]]), np.float32([[0, nan, nan]])
    assert_array_equal(decide(scores, corrections, vocabulary), [[0, 0, 0]])
    assert_array_equal(decide(scores, corrections, vocabulary, {"top"}), [[0, nan, nan]])
