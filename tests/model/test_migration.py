"""Format 1's rule for pictures that are no crop. Expected values are that release's own."""

import numpy as np
import pytest
from PIL import Image
from support import PEOPLE, changed, use_runner

from dropnet import Tagger
from dropnet.model.thresholds import DecisionRule
from dropnet.model_folder import ModelFolder


@pytest.mark.parametrize(
    ("floor", "aspect", "top_score", "rejected"),
    [
        (0.08, 0.5, 0.079, True),
        (0.08, 1.29, 0.08, False),
        (0.08, 1.3, 0.39, True),
        (0.08, 2, 0.4, False),
        (0.2, 2, 0.5, False),
        (0, 2, 0, False),
    ],
)
def test_a_picture_must_reach_the_crop_floor_and_a_wide_one_five_times_that(
    model_copy, floor, aspect, top_score, rejected
):
    rule = DecisionRule.choose(ModelFolder.open(changed(model_copy, crop_floor=floor)).spec, "f1")
    scores = np.zeros((1, 30))
    scores[0, 7] = top_score
    assert rule.rejects(scores, np.array([aspect])).tolist() == [rejected]


def test_tagging_withholds_what_is_below_the_crop_floor(model_copy, tagger):
    tops = [max(result.scores.values()) for result in tagger.tag(PEOPLE)]
    floor = float(np.median(tops))
    results = Tagger(changed(model_copy, crop_floor=floor)).tag(PEOPLE)
    assert [bool(result.withheld) for result in results] == [top < floor for top in tops]


def test_tagging_holds_a_wide_picture_to_the_higher_floor(model_copy):
    tagger = Tagger(changed(model_copy, crop_floor=0.08))
    use_runner(tagger, lambda crops: np.full((len(crops), 30), 0.2, np.float32))
    upright = Image.open(PEOPLE[0])
    results = tagger.tag([upright, upright.resize((200, 100))])
    assert [bool(result.withheld) for result in results] == [False, True]


def test_a_missing_subject_is_taken_from_the_training_data(model_copy):
    assert ModelFolder.open(changed(model_copy, subject=None)).spec.subject == "person"
