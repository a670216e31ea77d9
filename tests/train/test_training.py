import shutil
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from sklearn.metrics import f1_score
from support import TINY_RECIPE, dropnet
from train.training import kill_when, run_recipe, scored_labels

from dropnet import DropnetError
from dropnet.data import cache, read_data_set
from dropnet.reports.audit.estimates import suspects
from dropnet.runs.inputs import choose_inputs
from dropnet.runs.run_folder import read_run
from dropnet.runs.weights import read_network
from dropnet.train import loop
from dropnet.train.recipe import LossName, Recipe, read_recipe

pytestmark = pytest.mark.slow

MEMORISING_RECIPE = """
backbone = "test_resnet"
pretrained = false
input_size = { height = 32, width = 32 }
batch_size = 32
dropout = 0
validation_share = 0.3
loss = { name = "ce" }
optimiser = { learning_rate = 0.01, weight_decay = 0, keep_best = false }
[augmentation]
mirror = false
zoom = 0
shift = 0
rotation = 0
light = 0
erase = 0
noise = 0
"""


def run(table, out, epochs=4, **options):
    recipe = read_recipe(table.with_name("recipe.toml"), epochs=epochs, **options)
    return run_recipe(recipe, [table], out)


@pytest.fixture
def killed(figures, tmp_path, monkeypatch):
    kill_when(
        lambda state: state.step == 24, lambda: run(figures, tmp_path / "killed"), monkeypatch
    )
    return tmp_path / "killed"


def test_a_resumed_run_equals_an_unbroken_one(figures, killed, tmp_path, monkeypatch, capsys):
    unbroken = run(figures, tmp_path / "unbroken")
    monkeypatch.setattr(cache, "load_crop", None)  # The cache is used, not made again.
    assert run(figures, killed) == unbroken
    assert "Resuming at step 24" in capsys.readouterr().out
    weights = [(f / "weights.safetensors").read_bytes() for f in (killed, tmp_path / "unbroken")]
    assert weights[0] == weights[1]
    assert not [*killed.rglob("*.cache"), *killed.rglob("*.pt")]


def test_a_run_is_not_resumed_with_other_settings(figures, killed):
    with pytest.raises(DropnetError, match="differs in: epochs, loss"):
        run(figures, killed, epochs=3, loss="ce")


def test_a_run_takes_over_new_descriptions_and_keeps_its_provenance(figures, killed, monkeypatch):
    started = read_run(killed).provenance
    monkeypatch.setattr("dropnet.runs.plan.__version__", "later")
    for about, subject in (("At first", "face"), ("In the end", "person")):  # resumed, finished
        recipe = read_recipe(figures.with_name("recipe.toml"), epochs=4)
        recipe = replace(recipe, about=about, subject=subject, subjective=("red_top",))
        run_recipe(recipe, [figures], killed)
        stored = read_run(killed)
        completed = replace(recipe, optimiser=replace(recipe.optimiser, backbone_share=1))
        assert (stored.recipe, stored.provenance) == (completed, started)
        assert len(stored.outcome.history) == 4


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_runs_no_code(figures, killed):
    torch.save({"network": Payload(killed / "ran")}, killed / "checkpoint.pt")
    with pytest.raises(DropnetError, match="more than tensors"):
        run(figures, killed)
    assert not (killed / "ran").exists()


def test_a_checkpoint_loads_strictly(figures, killed):
    state = torch.load(killed / "checkpoint.pt")
    del state["modules"]["network.backbone.fc.bias"]
    torch.save(state, killed / "checkpoint.pt")
    with pytest.raises(DropnetError, match=r"backbone\.fc\.bias"):
        run(figures, killed)


def test_a_folder_with_other_files_is_left_alone(figures, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(DropnetError, match="not a run folder"):
        run(figures, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_bad_images_are_named_and_the_mended_run_starts(figures, tmp_path):
    data = shutil.copytree(figures.parent, tmp_path / "data")
    (data / "recipe.toml").write_text(TINY_RECIPE.replace("synthetic_negatives = false", ""))
    (data / "3-1.png").write_bytes(b"")
    with pytest.raises(DropnetError, match=r"3-1\.png: The file is empty"):
        run(data / "labels.csv", tmp_path / "run")
    shutil.copy(data / "3-0.png", data / "3-1.png")
    assert run(data / "labels.csv", tmp_path / "run", epochs=1).outcome


def test_an_attribute_without_positives_is_named_and_does_no_harm(figures, tmp_path):
    table = shutil.copytree(figures.parent, tmp_path / "data") / "labels.csv"
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([header + ",cape,mask", *(row + ",0," for row in rows)]))
    done = dropnet(
        "train", table.with_name("recipe.toml"), "--data", table, "--out", tmp_path / "r"
    )
    assert "cannot be learned: cape" in done.stderr
    outcome = read_run(tmp_path / "r").outcome
    assert all(0 < value < 1 for values in outcome.thresholds.values() for value in values.values())


@pytest.mark.parametrize("loss", get_args(LossName))
def test_every_loss_learns_the_figures(figures, tmp_path, loss):
    run(figures, tmp_path / "run", epochs=6, loss=loss)
    scored = scored_labels(tmp_path / "run")
    assert ((scored.scores > 0.5) == scored.labels).mean() > 0.95
    assert not suspects(scored).any()


def test_flipped_labels_are_found_and_not_learned(figures, tmp_path, capsys):
    draws = np.random.default_rng(0)
    truth = draws.random((2400, 2)) < 0.5  # With a third of these, the seed decides the outcome.
    labels = truth ^ (draws.random(truth.shape) < 0.2)
    # Some crops show more than others, as real ones do.
    shades = (128 + 30 * draws.normal(3 * truth - 1.5)).clip(0, 255).astype(int)
    lines = ["image,red,green"]
    for row, (red, green) in enumerate(shades.tolist()):
        Image.new("RGB", (32, 32), (red, green, 128)).save(tmp_path / f"{row}.png")
        lines.append(f"{row}.png,{labels[row, 0]},{labels[row, 1]}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    recipe = figures.with_name("recipe.toml").read_text()
    (tmp_path / "recipe.toml").write_text(recipe.replace("batch_size = 16", "batch_size = 64"))
    history = run(tmp_path / "labels.csv", tmp_path / "run").outcome.history
    scored = scored_labels(tmp_path / "run")
    flips = (labels != truth)[[int(path.stem) for path in scored.paths]]
    assert f1_score(flips.ravel(), suspects(scored).ravel()) > 0.8
    assert scored.doubts.mean() == pytest.approx(0.2, abs=0.04)
    assert history[-1].dropped_share == pytest.approx(0.2, abs=0.05)
    assert (tmp_path / "run/report.html").is_file()
    estimate = f"{scored.doubts.mean():.1%} of all labels are wrong. That is a lower bound"
    assert estimate in capsys.readouterr().out


def test_the_run_keeps_an_earlier_epoch_if_the_last_is_clearly_worse(
    figures, tmp_path, monkeypatch, capsys
):
    real = loop.end_epoch

    def end_epoch(state, *rest):
        if len(state.history) == 5:
            state.ema.backbone.fc.weight.data.zero_()
        real(state, *rest)

    monkeypatch.setattr(loop, "end_epoch", end_epoch)
    outcome = run(figures, tmp_path / "run", epochs=6).outcome
    assert outcome.overfitted_after <= outcome.kept_epoch < 6
    assert "The network overfitted" in capsys.readouterr().out
    scored = scored_labels(tmp_path / "run")
    assert ((scored.scores > 0.5) == scored.labels).all()


def test_a_recipe_chooses_its_attributes(figures):
    sets = [read_data_set(figures)]
    training = choose_inputs(Recipe(attributes=("green_bottom",)), sets).training
    assert training.vocabulary.attributes == ("green_bottom",)
    with pytest.raises(DropnetError, match="Did you mean red_top"):
        choose_inputs(Recipe(attributes=("red_tpo",)), sets)


def test_an_unknown_backbone_is_refused(figures, tmp_path):
    with pytest.raises(DropnetError, match="no backbone named 'resnet51x'"):
        run(figures, tmp_path / "run", backbone="resnet51x")


def test_a_backbone_of_another_fixed_size_is_refused(figures, tmp_path):
    with pytest.raises(DropnetError, match="cannot take crops 32 high"):
        run(figures, tmp_path / "run", backbone="vit_tiny_patch16_224")


def test_a_finished_run_notices_that_its_images_were_replaced(figures, tmp_path):
    data = shutil.copytree(figures.parent, tmp_path / "data")
    run(data / "labels.csv", tmp_path / "run", epochs=1)
    shutil.copy(data / "3-0.png", data / "4-0.png")
    with pytest.raises(DropnetError, match="differs in: the content of its images"):
        run(data / "labels.csv", tmp_path / "run", epochs=1)


def test_a_few_validation_crops_give_no_verdict_of_success(figures, tmp_path, capsys):
    run(figures, tmp_path / "run")
    assert "0 usable, 0 unreliable, 2 with too few labels to tell" in capsys.readouterr().out


def test_memorised_flips_are_still_found(tmp_path, capsys):
    draws = np.random.default_rng(0)
    truth = draws.random((900, 4)) < 0.5
    labels = truth ^ (draws.random(truth.shape) < 0.2)
    lines = ["image,a,b,c,d"]
    for row, present in enumerate(truth):
        pixels = draws.integers(0, 256, (8, 8, 3))  # a pattern by which to memorise the crop
        pixels[:4] = (128 + 25 * draws.normal(4 * present - 2)).repeat(2)[:, None]
        crop = pixels.clip(0, 255).astype(np.uint8).repeat(4, 0).repeat(4, 1)
        Image.fromarray(crop).save(tmp_path / f"{row}.png")
        lines.append(",".join([f"{row}.png", *map(str, labels[row].astype(int))]))
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    (tmp_path / "recipe.toml").write_text(MEMORISING_RECIPE)
    outcome = run(tmp_path / "labels.csv", tmp_path / "run", epochs=25).outcome
    assert outcome.history[-1].training_loss < 0.5  # Without memorising, 2.0 is the least.
    assert outcome.overfitted_after < outcome.kept_epoch == 25
    assert "The network overfitted" in capsys.readouterr().out
    scored = scored_labels(tmp_path / "run")
    flips = (labels != truth)[[int(path.stem) for path in scored.paths]]
    assert scored.doubts.mean() == pytest.approx(0.2, abs=0.05)
    assert f1_score(flips.ravel(), suspects(scored).ravel()) > 0.7


@pytest.mark.parametrize(("strength", "low", "high"), [(0, 3, 9), (1, -2, 2)])
def test_logit_adjustment_keeps_the_background_from_telling_an_attribute(
    strength, low, high, tmp_path
):
    rng, summer, winter = np.random.default_rng(0), (60, 180, 60), (220, 220, 230)

    def view(background):
        return (rng.normal(0, 10, (32, 32, 3)) + background).clip(0, 255).astype(np.uint8)

    for name, background, rate in (("summer", summer, 0.9), ("winter", winter, 0.1)):
        lines = ["image,shorts"]
        for number in range(400):
            Image.fromarray(view(background)).save(tmp_path / f"{name}{number}.png")
            lines.append(f"{name}{number}.png,{int(rng.random() < rate)}")
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
    (tmp_path / "r.toml").write_text(f"{TINY_RECIPE}[loss]\nname = 'ce'\nset_priors = {strength}")
    recipe = read_recipe(tmp_path / "r.toml", epochs=2)
    done = run_recipe(recipe, sorted(tmp_path.glob("*.csv")), tmp_path / "run")
    logits = read_network(tmp_path / "run", done).predict(np.stack([view(summer), view(winter)]))
    assert low < logits[0, 0] - logits[1, 0] < high  # The two sets' log odds are 4.4 apart.


def test_a_least_threshold_holds_under_the_default_set_alone(figures, tmp_path):
    recipe = read_recipe(figures.with_name("recipe.toml"), epochs=1)
    recipe = replace(recipe, min_thresholds={"red_top": 0.97})
    thresholds = run_recipe(recipe, [figures], tmp_path / "run").outcome.thresholds
    assert thresholds["f1"]["red_top"] == 0.97 > thresholds["balanced"]["red_top"]


def test_a_short_run_on_hard_crops_does_not_vouch_for_wrong_labels(figures, tmp_path, capsys):
    draws = np.random.default_rng(0)
    truth = draws.random((400, 2)) < 0.5
    labels = truth ^ (draws.random(truth.shape) < 0.1)
    shades = (128 + 20 * draws.normal(1.5 * truth - 0.75)).clip(0, 255).astype(int)
    for row, (red, green) in enumerate(shades.tolist()):
        Image.new("RGB", (32, 32), (red, green, 128)).save(tmp_path / f"{row}.png")
    lines = [f"{row}.png,{red},{green}" for row, (red, green) in enumerate(labels)]
    (tmp_path / "labels.csv").write_text("\n".join(["image,red,green", *lines]))
    shutil.copy(figures.with_name("recipe.toml"), tmp_path)
    run(tmp_path / "labels.csv", tmp_path / "run", epochs=3)
    assert "too early to tell" in capsys.readouterr().out
    audited = dropnet("audit", tmp_path / "run")
    assert "too early to tell" in audited.stderr and "probably right" not in audited.stderr
