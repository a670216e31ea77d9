import json

import numpy as np
import pytest
from PIL import Image
from sklearn.calibration import calibration_curve
from support import PEOPLE
from typer.testing import CliRunner

from dropnet import DropnetError
from dropnet.cli import app
from dropnet.data.fingerprints import fingerprints
from dropnet.files import sha256
from dropnet.model.spec import THRESHOLD_SETS, Vocabulary
from dropnet.model.thresholds import rules_by_set
from dropnet.scoring.evaluation import Scored
from dropnet.scoring.metrics import calibration_errors
from dropnet.scoring.seen_crops import SeenCrops


def run_eval(model, *options):
    arguments = ["eval", "-m", model, "--device", "cpu", *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def write_table(path, labels):
    rows = (f"{image},{label},{label},{label}" for image, label in labels.items())
    path.write_text("\n".join(["image,hat,bag,pants", *rows]))
    return path


@pytest.fixture
def tags_everything(model_copy):
    """Two of the attributes are hidden from `tags`, and must be scored all the same."""
    spec = json.loads((model_copy / "spec.json").read_text())
    spec["thresholds"] = {key: dict.fromkeys(spec["attributes"], 0) for key in THRESHOLD_SETS}
    (model_copy / "spec.json").write_text(
        json.dumps(spec | {"marks": {"hat": ["unusable"], "bag": ["subjective"]}})
    )
    return model_copy


def test_calibration_error_weighs_each_bins_gap_by_its_crops():
    rng = np.random.default_rng(0)
    scores = rng.random((500, 2)) ** 2
    labels = (rng.random((500, 2)) < [0.4, 0]).astype(np.float32)
    labels[400:] = np.nan
    shares, means = calibration_curve(labels[:400, 0], scores[:400, 0], n_bins=15)
    crops, _ = np.histogram(scores[:400, 0], 15, range=(0, 1))
    expected = np.average(np.abs(shares - means), weights=crops)
    np.testing.assert_allclose(calibration_errors(scores, labels), [expected, np.nan])


def test_a_group_still_yields_one_tag_when_only_one_member_is_reported():
    vocabulary = Vocabulary(("red", "blue"), {"colour": ("red", "blue")})
    rules = rules_by_set(vocabulary, {key: {"red": 0.5, "blue": 0.5} for key in THRESHOLD_SETS})
    scores, labels = np.array([[0.6, 0.9], [1, 0]]), np.array([[0, 1], [1, 0]], np.float32)
    figures = Scored(scores, labels, np.zeros(2, bool), scores < 0).figures(rules, ["red"])
    assert (figures.means["f1"]["accuracy"], figures.means["balanced"]["accuracy"]) == (100, 50)
    assert figures.calibration_errors == {"red": pytest.approx(0.3)}


def test_a_withheld_crop_is_counted_and_has_no_tags(tags_everything, tmp_path):
    Image.new("RGB", (64, 128), "gray").save(tmp_path / "blank.png")
    table = write_table(tmp_path / "a.csv", {PEOPLE[0]: 1, PEOPLE[1]: 0, "blank.png": 1})
    figures = json.loads(run_eval(tags_everything, "--data", table, "--json"))
    assert (figures["crops"], figures["withheld"]) == (3, 1)
    assert figures["means"]["f1"] == pytest.approx({"balanced": 25, "accuracy": 100 / 3, "f1": 50})
    assert "Withheld: 1 of 3 crops. They have no tags" in run_eval(tags_everything, "--data", table)


def test_crops_that_trained_the_model_are_left_out_or_refused(tags_everything, tmp_path):
    content = SeenCrops(fingerprints(PEOPLE[:2])).to_bytes()
    (tags_everything / "seen.npz").write_bytes(content)
    spec = json.loads((tags_everything / "spec.json").read_text())
    spec["fingerprints"] = {"name": "seen.npz", "sha256": sha256(content)}
    (tags_everything / "spec.json").write_text(json.dumps(spec))
    (tmp_path / "renamed.jpg").write_bytes(PEOPLE[1].read_bytes())
    seen = {PEOPLE[0]: 1, "renamed.jpg": 0}
    table = write_table(tmp_path / "a.csv", seen | {PEOPLE[2]: 1, PEOPLE[3]: 0, PEOPLE[4]: 0})
    figures = json.loads(run_eval(tags_everything, "--data", table, "--json"))
    assert (figures["crops"], figures["trained_on"], figures["positives"]["hat"]) == (3, 2, 1)
    with pytest.raises(DropnetError, match="All of these 2 crops trained"):
        run_eval(tags_everything, "--data", write_table(table, seen))


def test_agreement_with_a_models_labels_is_not_called_accuracy(tags_everything, tmp_path):
    table = write_table(tmp_path / "a.csv", {PEOPLE[0]: 1, PEOPLE[1]: 0})
    table.write_text("# data,a.csv,,,model-labelled by SigLIP 2\n" + table.read_text())
    shown = run_eval(tags_everything, "--data", table)
    assert "model-labelled by SigLIP 2" in shown and "Balanced agreement" in shown
    assert "Balanced accuracy" not in shown and "Accuracy" not in shown
    figures = json.loads(run_eval(tags_everything, "--data", table, "--json"))
    assert figures["labelled_by"] == ["SigLIP 2"] and "means" not in figures
    assert figures["agreement"]["means"]["f1"]["balanced"] == 50


def test_tables_are_pooled_and_means_cover_the_named_attributes(tags_everything, tmp_path):
    first = write_table(tmp_path / "a.csv", {PEOPLE[0]: 1, PEOPLE[1]: 1, PEOPLE[2]: 1})
    second = write_table(tmp_path / "b.csv", {PEOPLE[3]: 0})
    options = ["--data", first, "--data", second, "--attributes"]
    figures = json.loads(run_eval(tags_everything, *options, "bag, hat", "--json"))
    assert figures["positives"] == {"hat": 3, "bag": 3}
    assert (figures["means"]["f1"]["accuracy"], figures["left_out"]) == (75, [])
    with pytest.raises(DropnetError, match="Did you mean hat"):
        run_eval(tags_everything, *options, "bag,hats")
