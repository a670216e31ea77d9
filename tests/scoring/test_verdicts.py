import numpy as np

from dropnet.model.spec import THRESHOLD_SETS, Vocabulary
from dropnet.model.thresholds import rules_by_set
from dropnet.scoring.verdicts import marks_by_attribute, verdict_lines, verdicts


def judge(hits, misses, false_tags, rejections, views=1, name="hat"):
    """The verdict on so many people of each kind, with `views` identical crops each."""
    kinds = np.repeat(np.arange(4), [hits, misses, false_tags, rejections])
    people = np.arange(len(kinds)).repeat(views)
    scores, labels = (
        np.array(v, np.float32)[kinds[people], None] for v in ([1, 0] * 2, [1, 1, 0, 0])
    )
    rules = rules_by_set(Vocabulary((name,), {}), {key: {name: 0.5} for key in THRESHOLD_SETS})
    return verdicts([name], scores, labels, people, rules)


def test_each_kind_and_its_marks():
    cases = {
        (27, 3, 3, 27): ("usable", ()),
        (30, 30, 40, 500): ("unreliable", ("unreliable",)),  # Its precision may well be a half.
        (90, 10, 200, 1800): ("unreliable", ("unreliable", "unusable")),
        (95, 5, 150, 1800): ("unreliable", ("unreliable", "unusable")),  # despite an F1 of 55
        (950, 0, 50, 0): ("unreliable", ("unreliable",)),  # always tagged
        (0, 50, 0, 500): ("unreliable", ("unreliable",)),  # never tagged
        (1, 8, 200, 500): ("too few labels", ("unreliable",)),  # and so never hidden
        (500, 0, 0, 9): ("too few labels", ("unreliable",)),
        (0, 0, 0, 3): ("too few labels", ("unreliable",)),
    }
    assert {case: (v.kind, v.marks) for case in cases for v in judge(*case)} == cases


def test_more_crops_of_the_same_people_are_no_more_evidence():
    [once], [often], [more] = (
        judge(20, 5, 5, 50),
        judge(20, 5, 5, 50, 30),
        judge(600, 150, 150, 1500),
    )
    assert str(once.f1) == str(often.f1) and once.f1.value == more.f1.value == 80
    assert more.f1.high - more.f1.low < (once.f1.high - once.f1.low) / 4
    assert judge(3, 0, 0, 3, views=100)[0].kind == "too few labels"


def test_few_people_without_an_error_leave_a_wide_interval():
    [verdict] = judge(3, 0, 0, 3)
    assert verdict.f1.value == verdict.f1.high == 100 and verdict.f1.low < 70


def test_the_interval_covers_the_truth_about_95_times_in_100():
    rng = np.random.default_rng(0)
    samples = rng.multinomial(100, [0.15, 0.05, 0.05, 0.75], 100)  # The true F1 is 75.
    covered = [v.f1.low <= 75 <= v.f1.high for sample in samples for v in judge(*sample)]
    assert 88 <= sum(covered) <= 99


def test_is_crop_takes_no_verdict():
    assert judge(50, 0, 0, 50, name="is_crop") == []


def test_text_and_marks():
    found = judge(27, 3, 3, 27) + judge(0, 0, 0, 3, name="cap")
    _, hat, cap, total = verdict_lines(found)
    assert hat.split()[:3] == ["hat", "usable", "90"] and "people with it: 0, without: 3" in cap
    assert total.startswith("1 usable, 0 unreliable, 1 with too few")
    assert found[0].summary().startswith("usable: F1 90 (")
    assert marks_by_attribute(found, ["cap"]) == {"cap": ("subjective", "unreliable")}
