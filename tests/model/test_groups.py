import pytest
from msgspec.structs import replace
from support import FIXED_MODEL

from dropnet.model.groups import new_members, widened_gates, widened_groups
from dropnet.model.spec import Vocabulary
from dropnet.model_folder import ModelFolder

FIXED = ModelFolder.open(FIXED_MODEL).spec
UPPER = FIXED.groups["upper"]


def column(name, *categories):
    return Vocabulary(categories, {name: categories})


@pytest.mark.parametrize("new", ["upper_other", "upper_sonstige", "upper_dark"])
def test_a_category_that_may_cover_old_members_does_not_compete_with_them(new):
    groups = widened_groups(FIXED, column("upper", "upper_red", "upper_blue", new))
    assert groups == FIXED.groups | {"upper_2": (new,)}


def test_a_category_joins_a_group_whose_members_are_all_labelled():
    groups = widened_groups(FIXED, column("upper", *UPPER, "upper_lime"))
    assert groups == FIXED.groups | {"upper": (*UPPER, "upper_lime")}


def test_an_unrelated_column_is_a_group_under_its_own_name():
    groups = widened_groups(FIXED, column("shoes", "shoes_tan", "shoes_teal"))
    assert groups == FIXED.groups | {"shoes": ("shoes_tan", "shoes_teal")}


def test_only_the_categories_of_a_colour_column_need_colour():
    spec = replace(FIXED, needs_colour=UPPER)
    assert new_members(spec, UPPER, column("upper", "upper_red", "upper_other")) == ("upper_other",)
    assert new_members(spec, UPPER, column("upper", "upper_lime")) == ("upper_lime",)
    assert new_members(spec, UPPER, column("age", "age_old", "age_other")) == ()


def test_a_new_category_needs_the_gate_of_its_column():
    spec, given = replace(FIXED, gates={"hat": UPPER}), column("upper", "upper_lime")
    outputs = (*FIXED.attributes, "upper_lime")
    assert widened_gates(spec, given, outputs) == {"hat": (*UPPER, "upper_lime")}
    assert widened_gates(spec, given, UPPER) == {}
