import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from export.fine_tunable import network_scores
from msgspec.structs import replace
from PIL import Image
from support import FIXED_MODEL, changed, figure
from typer.testing import CliRunner

from dropnet import DropnetError, Tagger
from dropnet.cli import app
from dropnet.errors import CheckFailed
from dropnet.export.recalibrate import fitting, job
from dropnet.export.tensorrt.fp16 import in_fp16
from dropnet.export.tensorrt.graphs import on_cpu, with_planar_input
from dropnet.images import load_crop
from dropnet.model.spec import Target
from dropnet.model_folder import ModelFolder
from dropnet.scoring.calibration import Calibration

WITHOUT_PYTORCH = "import sys; sys.modules['torch'] = None; from dropnet.cli import main; main()"


def write_table(folder, people=60, **columns):
    """Tops fade from blue to red, and here only the reddest sixth counts as red."""
    rng = np.random.default_rng(7)  # Another seed than that of the training crops.
    folder.mkdir(exist_ok=True)
    with (folder / "mine.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "person_id", "red_top", *columns])
        for person in range(people):
            redness = (0.0, 0.0, 0.0, 0.75, 0.75, 1.0)[person % 6]
            blue, red = (figure(top, person % 2, rng) for top in (0, 1))
            pixels = (1 - redness) * blue + redness * red
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{person}.png")
            table.writerow([f"{person}.png", person, int(redness == 1), *columns.values()])
    return folder / "mine.csv"


def calibrate(model, table, out, *options):
    arguments = ["calibrate", "-m", model, "--data", table, "--out", out, *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def _few_views(monkeypatch):
    monkeypatch.setattr(job, "_INT8_CROPS", 128)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("mine"), green_bottom=1)


@pytest.fixture(scope="module")
def images(table):
    return [table.with_name(f"{person}.png") for person in range(6)]


@pytest.fixture(scope="module")
def calibrated(tiny_model, table):
    out, before = table.with_name("calibrated"), contents(tiny_model)
    arguments = ["calibrate", "-m", tiny_model, "--data", table, "--out", out]
    command = [sys.executable, "-c", WITHOUT_PYTORCH, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "with labels on one side only: green_bottom" in done.stderr
    assert contents(tiny_model) == before
    return out


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_new_model_follows_the_users_labels(tiny_model, calibrated, images, precision):
    old, new = (Tagger(m, precision=precision).tag(images) for m in (tiny_model, calibrated))
    assert [result.vector[0] for result in old] == [0, 0, 0, 1, 1, 1]
    assert [result.vector[0] for result in new] == [0, 0, 0, 0, 0, 1]
    assert new[3].scores["red_top"] < old[3].scores["red_top"]


def test_an_attribute_with_labels_on_one_side_keeps_scores_and_thresholds(
    tiny_model, calibrated, images
):
    old, new = (Tagger(model) for model in (tiny_model, calibrated))
    for before, after in zip(old.tag(images), new.tag(images), strict=True):
        assert after.scores["green_bottom"] == before.scores["green_bottom"]
    for key, thresholds in old.model.spec.thresholds.items():
        assert new.model.spec.thresholds[key]["green_bottom"] == thresholds["green_bottom"]


def test_the_weights_to_fine_tune_from_give_the_new_scores(tiny_run, calibrated, images):
    tagger = Tagger(calibrated, precision="fp32")
    crops = np.stack([load_crop(image, tagger.model.spec.input_size) for image in images])
    np.testing.assert_allclose(
        network_scores(tiny_run, calibrated, crops), tagger.pipeline.runner(crops), atol=0.005
    )


def test_crops_that_trained_the_model_are_left_out(
    tiny_model, calibrated, table, trained_on, tmp_path
):
    done = calibrate(tiny_model, table, tmp_path, "--data", trained_on)
    assert "120 of 180 crops trained model, and are left out" in done.output
    assert contents(tmp_path)["model.onnx"] == contents(calibrated)["model.onnx"]
    new, old = (ModelFolder.open(folder).spec.fingerprints for folder in (tmp_path, tiny_model))
    assert new and new == old


def test_the_cap_on_tags_holds_for_an_attribute_that_the_model_barely_sees():
    spec, rng = ModelFolder.open(FIXED_MODEL).spec, np.random.default_rng(0)
    bag, logits = spec.attributes.index("bag"), rng.normal(size=(2000, 30))
    labels = np.full((2000, 30), np.nan, np.float32)
    labels[:, bag] = logits[:, bag] + 8 * rng.normal(size=2000) > 3
    known = fitting.LabelledLogits(logits, labels, np.arange(2000))
    free, capped = (
        fitting.refit(replace(spec, tags_per_positive=cap), known, {}).decide(logits)["f1"][:, bag]
        for cap in (None, 1.2)
    )
    assert capped.sum() <= 1.21 * labels[:, bag].sum() < free.sum() / 1.5


def test_an_equal_error_rate_holds_after_a_refit():
    spec, rng = ModelFolder.open(FIXED_MODEL).spec, np.random.default_rng(0)
    logits, labels = rng.normal(size=(4000, 30)), np.full((4000, 30), np.nan, np.float32)
    labels[:, 0] = present = logits[:, 0] + rng.normal(size=4000) > 1.8
    known = fitting.LabelledLogits(logits, labels, np.arange(4000))
    gaps = []
    for names in ((), spec.attributes[:1]):
        tagged = fitting.refit(replace(spec, equal_error_rate=names), known, {}).decide(logits)
        wrong = tagged["f1"][:, 0] != present
        gaps.append(abs(wrong[present].mean() - wrong[~present].mean()))
    assert gaps[0] > 0.1
    assert gaps[1] < 0.01


def test_the_rules_for_thresholds_hold_and_pass_to_the_new_model(tiny_model, table, tmp_path):
    rules = {"min_thresholds": {"red_top": 0.97}, "equal_error_rate": ["green_bottom"]}
    model = changed(shutil.copytree(tiny_model, tmp_path / "old"), **rules)
    assert calibrate(model, table, tmp_path / "new").exit_code == 0
    spec = json.loads((tmp_path / "new/spec.json").read_text())
    assert spec["thresholds"]["f1"]["red_top"] == 0.97
    assert {key: spec[key] for key in rules} == rules


def test_the_rejection_threshold_falls_for_the_users_crops_and_never_rises():
    spec = replace(ModelFolder.open(FIXED_MODEL).spec, crop_attribute="bag")
    bag, labels = spec.attributes.index("bag"), np.full((200, 30), np.nan, np.float32)
    labels[:, 0], logits = np.arange(200) % 2, np.random.default_rng(0).normal(size=(200, 30))
    for shift, withheld in ((-3, 2), (9, 0)):
        known = fitting.LabelledLogits(logits + shift, labels, np.arange(200))
        fit = fitting.refit(spec, known, {})
        assert (~fit.decide(known.logits)["f1"][:, bag]).sum() == withheld
    assert fit.rules["f1"].thresholds["bag"] == spec.thresholds["f1"]["bag"]


def test_an_engines_graph_has_the_new_scores(calibrated):
    model = ModelFolder.open(calibrated)
    graph = onnx.load_from_string(model.graph("fp32"))
    onnx.checker.check_model(graph, full_check=True)
    assert set(model.spec.activation_ranges) <= {node.output[0] for node in graph.graph.node}
    crop = figure(1, 0, np.random.default_rng(0))[4:36]
    [expected] = Tagger(calibrated, precision="fp32").tag([crop])
    [found] = on_cpu(in_fp16(with_planar_input(graph)), "fp16")(crop[None])
    assert found == pytest.approx(list(expected.scores.values()), abs=0.01)


def test_a_second_calibration_keeps_the_history_the_terms_and_the_cards_text(
    calibrated, table, tmp_path
):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    for name, content in contents(calibrated).items():
        content = content.replace(b"# calibrated\n", b"# calibrated\n\nFor the east door.\n")
        (first / name).write_bytes(content.replace(b'"terms": "Set by', b'"terms": "Ours. Set by'))
    assert calibrate(first, table, second, "--recall-target", "0.8").exit_code == 0
    card = (second / "README.md").read_text()
    assert card.startswith("# second\n\nFor the east door.\n\nThe scores describe")
    shown = CliRunner().invoke(app, ["info", str(second)]).output
    for text in (card, shown):
        assert "Ours." in text and "recall 80%" in text
        assert "from model, on 60 crops of mine.csv" in text and "from first, on 60" in text


def test_a_target_out_of_reach_is_named_and_recorded(tiny_model, table, tmp_path):
    done = calibrate(tiny_model, table, tmp_path, "--precision-target", "red_top=0.95")
    assert done.exit_code == 1
    assert "red_top: precision 95%, not reached: it takes at least 19 people" in done.output
    assert ModelFolder.open(tmp_path).spec.targets == {"red_top": Target("precision", 0.95, False)}


@pytest.mark.parametrize("broken", ["fp32", "int8"])
def test_a_graph_with_other_scores_fails_its_gate(tiny_model, table, tmp_path, monkeypatch, broken):
    real, wrong = job.recalibrated, ModelFolder.open(tiny_model).graph(broken)
    reverse = Calibration((-1.0, 1.0), (0.0, 0.0))
    monkeypatch.setattr(
        job, "recalibrated", lambda g, calibration: real(g, reverse if g == wrong else calibration)
    )
    if broken == "fp32":
        with pytest.raises(CheckFailed, match="nothing was written"):
            calibrate(tiny_model, table, tmp_path)
        assert not contents(tmp_path)
    else:
        assert "INT8 is left out" in calibrate(tiny_model, table, tmp_path).output
        assert set(contents(tmp_path)) == set(contents(tiny_model)) - {"model.int8.onnx"}


def test_a_table_as_people_keep_it_gives_the_same_model(tiny_model, calibrated, tmp_path):
    table = write_table(tmp_path / "data", green_bottom=1)
    text = table.read_text().replace("red_top", "Red_Top") + "gone.png,99,1,1\n"
    table.write_text(text.replace(",", ";"))
    done = calibrate(tiny_model, table, tmp_path / "out")
    assert done.exit_code == 1 and "gone.png" in done.output
    assert contents(tmp_path / "out")["model.onnx"] == contents(calibrated)["model.onnx"]


def test_an_attribute_that_the_model_cannot_tell_is_named(tiny_model, table, tmp_path):
    arbitrary = table.with_name("arbitrary.csv")
    rows = (f"{n}.png,{n % 2},{n // 6 % 2}\n" for n in range(60) if n % 6 in (0, 1))
    arbitrary.write_text("image,green_bottom,red_top\n" + "".join(rows))
    assert "most crops: red_top." in calibrate(tiny_model, arbitrary, tmp_path).output


def test_what_cannot_be_fitted_is_refused(tiny_model, table, trained_on, tmp_path):
    out = tmp_path / "out"
    for arguments, message in [
        ((tiny_model, table, tiny_model), "not an empty folder"),
        ((FIXED_MODEL, table, out), "None of small's attributes"),
        ((tiny_model, trained_on, out), "All of these"),
        ((tiny_model, table, out, "--recall-target", "green_bottom=0.5"), "these lack them"),
        ((tiny_model, write_table(tmp_path, people=12), out), "shows 12 people"),
    ]:
        with pytest.raises(DropnetError, match=message):
            calibrate(*arguments)
    assert not out.exists()


def test_a_persons_own_labels_never_change_how_they_are_judged(tiny_model):
    spec, rng = ModelFolder.open(tiny_model).spec, np.random.default_rng(0)
    logits = rng.normal(size=(300, 2))
    labels = (logits + rng.normal(size=(300, 2)) > 0).astype(np.float32)
    people = np.r_[np.zeros(200, int), np.arange(1, 101)]
    erased = np.where(people[:, None] == 0, 0, labels).astype(np.float32)
    first, second = (
        fitting.cross_validated(spec, fitting.LabelledLogits(logits, given, people), {}, people)[
            "f1"
        ]
        for given in (labels, erased)
    )
    assert np.array_equal(first[:200], second[:200])
    assert not np.array_equal(first[200:], second[200:])
