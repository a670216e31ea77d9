import re

import numpy as np
import pytest
from msgspec.structs import replace
from numpy import nan

from dropnet.model.spec import DataSource, Vocabulary
from dropnet.reports.run_report import REPORT_FILE, write_report
from dropnet.train.history import Epoch


def report_of(folder, run, _scored):
    write_report(folder, run)
    return folder / REPORT_FILE


def cells(page, row, table="figures"):
    return page.locator(f"#{table} tr").nth(row).locator("th, td").all_inner_texts()


def test_each_figure_is_under_its_own_thresholds_and_of_validation_crops(make_run, open_file):
    sets = {"balanced": {"hat": 0.3}, "accuracy": {"hat": 0.95}, "f1": {"hat": 0.7}}
    made = make_run(
        ["hat"],
        labels=[[1], [1], [1], [0], [0], [0]],
        doubts=[[0.9], [0], [0.3], [0.3], [0], [0]],
        scores=np.array([[0.1], [0.9], [0.4], [0.6], [0.1], [0.1]]),
        held_out=np.arange(6) > 0,
        outcome={"thresholds": sets},
    )
    page = open_file(report_of(*made))
    assert dict(zip(cells(page, 0), cells(page, 1), strict=True)) == {
        "Attribute": "hat",
        "Validation positives": "2",
        "Balanced accuracy": "83.3",  # both positives, and two of three negatives
        "Accuracy": "60.0",  # the three negatives
        "F1": "66.7",  # one hit, one miss
        "Labels": "6",
        "Noise %": "25.0",
        "Wrong positives %": "40.0",
        "Wrong negatives %": "10.0",
        "Suspects": "1",
    }


def test_the_pictures_show_training_labels_and_the_kept_epoch(make_run, open_file):
    history = (Epoch(3, 4, 0, (0,)), Epoch(2, 2, 0.1, (0.1,)), Epoch(1, 3, 0.4, (0.4,)))
    made = make_run(
        ["hat"],
        labels=[[1], [0], [0], [nan], [1]],
        doubts=[[0.02], [0.97], [0.98], [nan], [0.52]],
        times_dropped=np.array([[0], [2], [1], [0], [0]]),
        outcome={"history": history, "kept_epoch": 2},
    )
    page = open_file(report_of(*made))
    bars = page.locator("rect title").all_text_contents()
    assert bars == ["0.00 to 0.05: 1", "0.95 to 1.00: 2"]
    lines = page.eval_on_selector_all(
        "polyline", "all => all.map(line => [...line.points].map(point => point.y))"
    )
    assert lines == [[100, 50, 0], [100, 0, 50], [0, 25, 100], [0, 25, 100]]
    assert page.locator(".kept").first.get_attribute("d") == "M50.0 0V100"
    assert page.locator(".dropped figcaption").all_inner_texts() == ["no, 2×", "no, 1×"]  # noqa: RUF001
    assert page.evaluate("[...document.images].map(i => [i.alt, i.naturalHeight])") == [
        ["1.png", 32],
        ["2.png", 32],
    ]


def test_an_odd_run_has_a_report(make_run, open_file):
    names = ["帽子", "$x^$ {{ 1 }}", "<img src=x>", *(f"a{number}" for number in range(97))]
    labels = np.ones((3, 100))
    labels[:, 1] = nan
    times = np.zeros((3, 100), np.intp)
    times[0, 0] = 1
    outcome = {"history": (Epoch(np.inf, nan, 0),)}
    folder, run, scored = make_run(names, labels, labels * 0, times_dropped=times, outcome=outcome)
    scored.paths[0].unlink()
    page = open_file(report_of(folder, run, scored))
    assert page.locator("h3").all_inner_texts() == names
    assert cells(page, 2)[1:] == ["0", "-", "-", "-", "0", "-", "-", "-", "0"]
    assert page.get_by_text("0.png cannot be read").count() == 1
    assert page.get_by_text("No label was dropped").count() == 99


def test_the_report_opens_with_a_verdict_on_each_attribute(make_run, open_file):
    rows = np.arange(121)
    person = rows // 2  # Two crops each. The last crop is for training, and is scored wrongly.
    labels = np.column_stack([person % 2, person % 2, person < 9]).astype(float)
    scores = np.column_stack([labels[:, 0], person % 4 == 0, labels[:, 2]])
    scores[-1] = 1 - labels[-1]
    folder, run, scored = make_run(
        ["hat", "bag", "scarf"],
        labels,
        labels * 0,
        scores=scores,
        held_out=rows < 120,
        identities=[f"p{number}" for number in person],
    )
    with_is_crop = Vocabulary(("hat", "bag", "scarf", "is_crop"), {})
    page = open_file(report_of(folder, replace(run, vocabulary=with_is_crop), scored))
    assert page.locator("h2").first.inner_text() == "Verdicts"
    assert "1 usable, 1 unreliable, 1 with too few labels to tell" in page.inner_text("#summary")
    hat, bag, scarf = (cells(page, row, "verdicts") for row in (1, 2, 3))
    assert hat[:2] + hat[4:] == ["hat", "usable", "30", "30"]
    assert re.fullmatch(r"100 \(9\d-100\)", hat[2])
    assert bag[1] == "unreliable: most of its tags are wrong"
    assert scarf[1:2] + scarf[4:] == ["too few labels to tell", "9", "51"]  # in 18 crops
    assert "is_crop" not in page.inner_text("body")
    assert page.locator("#overfitted, #model-labelled").count() == 0


def test_agreement_with_a_labelling_model_is_not_called_accuracy(make_run, open_file):
    folder, run, scored = make_run(["hat"], [[1], [0]], [[0], [0]])
    data = (DataSource("Yard", "", "", labelled_by="SigLIP 2"),)
    run = replace(run, provenance=replace(run.provenance, data=data))
    page = open_file(report_of(folder, run, scored))
    assert "Data: Yard · model-labelled by SigLIP 2" in page.inner_text("body")
    assert "agreement with that model, and not accuracy" in page.inner_text("#model-labelled")


@pytest.mark.parametrize(("kept", "advice"), [(2, "did no harm"), (None, "with --epochs 2")])
def test_an_overfitted_run_says_so(kept, advice, make_run, open_file):
    history = tuple(Epoch(1, loss, 0, (0,)) for loss in (2, 1, 2, 3))
    outcome = {"history": history, "overfitted_after": 2, "kept_epoch": kept}
    page = open_file(report_of(*make_run(["hat"], [[1], [0]], [[0], [0]], outcome=outcome)))
    assert "overfitted after epoch 2 of 4" in page.inner_text("#overfitted")
    assert advice in page.inner_text("#overfitted")
