import numpy as np
import pytest

from dropnet import DropnetError
from dropnet.model.spec import Vocabulary
from dropnet.model.thresholds import DecisionRule, parse_attributes, parse_overrides

VOCABULARY = Vocabulary(("red", "hat", "blue"), {"colour": ("red", "blue")})
THRESHOLDS = {"red": 0.6, "hat": 0.5, "blue": 0.2}
SCORES = np.array([[0.7, 0.5, 0.3], [0.5, 0.49, 0.3], [0.1, 0.9, 0.1], [0.7, 0, 0.7]])


@pytest.mark.parametrize("name", ["f1", "accuracy"])
def test_a_group_yields_its_best_passing_member_or_none(name):
    decisions = DecisionRule.of(VOCABULARY, name, THRESHOLDS).decide(SCORES)
    assert decisions.tolist() == [[1, 1, 0], [0, 0, 1], [0, 1, 0], [1, 0, 0]]


def test_balanced_decides_each_attribute_alone():
    decisions = DecisionRule.of(VOCABULARY, "balanced", THRESHOLDS).decide(SCORES)
    assert decisions.tolist() == [[1, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1]]


def test_overrides_are_read():
    assert parse_overrides(["hat=0.7", " a=b = .25"]) == {"hat": 0.7, "a=b": 0.25}


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["hat"], "NAME=VALUE"),
        (["0.5"], "NAME=VALUE"),
        (["hat=0,5"], "NAME=VALUE"),
        (["hat=70"], "from 0 to 1"),
        (["hat=nan"], "from 0 to 1"),
        (["hat=0.1", "hat=0.2"], "twice"),
        (["backpak=0.5"], "Did you mean backpack"),
    ],
)
def test_a_bad_override_is_explained(tagger, pairs, message):
    with pytest.raises(DropnetError, match=message):
        DecisionRule.choose(tagger.model.spec, "f1", parse_overrides(pairs))


def test_a_list_of_attributes_is_split_at_commas_unless_it_is_one_name():
    known = ("hat", "bag", "coat, long")
    assert parse_attributes(["coat, long", " bag, hat,"], known) == list(known)
    with pytest.raises(DropnetError, match="Did you mean hat"):
        parse_attributes(["bag,hatt"], known)
