import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from rich.progress import Progress

from dropnet import DropnetError
from dropnet.train import cache, loop
from dropnet.train.augment import augment
from dropnet.train.job import train
from dropnet.train.recipe import Augmentation, read_recipe


class Killed(Exception):
    pass


def run(table, out, epochs=2, **options):
    recipe = read_recipe(table.with_name("recipe.toml"), epochs=epochs, **options)
    return train(recipe, [table], out, Progress(disable=True))


def run_until(step, table, out, monkeypatch):
    real = loop.train_step

    def train_step(state, *rest):
        if state.step == step:
            raise Killed
        real(state, *rest)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(loop, "train_step", train_step)
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        run(table, out)


@pytest.fixture
def killed(figures, tmp_path, monkeypatch):
    run_until(10, figures, tmp_path / "killed", monkeypatch)
    return tmp_path / "killed"


def test_a_resumed_run_equals_an_unbroken_one(figures, killed, tmp_path, monkeypatch, capsys):
    unbroken = run(figures, tmp_path / "unbroken")
    monkeypatch.setattr(cache, "load_crop", None)  # The cache is used, not made again.
    assert run(figures, killed) == unbroken
    assert "Resuming at step 10" in capsys.readouterr().out
    weights = [(f / "weights.safetensors").read_bytes() for f in (killed, tmp_path / "unbroken")]
    assert weights[0] == weights[1]
    assert not [*killed.glob("*.cache"), *killed.glob("*.pt")]


def test_a_run_is_not_resumed_with_other_settings(figures, killed):
    with pytest.raises(DropnetError, match="differs in: epochs, loss"):
        run(figures, killed, epochs=3, loss="ce")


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
    del state["network"]["backbone.fc.bias"]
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
    (data / "3-1.png").write_bytes(b"")
    with pytest.raises(DropnetError, match=r"3-1\.png: The file is empty"):
        run(data / "labels.csv", tmp_path / "run")
    shutil.copy(data / "3-0.png", data / "3-1.png")
    assert run(data / "labels.csv", tmp_path / "run", epochs=1).outcome


def test_an_attribute_without_positives_is_named_and_does_no_harm(figures, tmp_path, capsys):
    table = shutil.copytree(figures.parent, tmp_path / "data") / "labels.csv"
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([header + ",cape,mask", *(row + ",0," for row in rows)]))
    outcome = run(table, tmp_path / "run").outcome
    assert "cape, mask" in " ".join(capsys.readouterr().out.split())
    assert all(0 < value < 1 for values in outcome.thresholds.values() for value in values.values())


def test_an_unknown_backbone_is_refused(figures, tmp_path):
    with pytest.raises(DropnetError, match="no backbone named 'resnet51x'"):
        run(figures, tmp_path / "run", backbone="resnet51x")


def test_a_backbone_of_another_fixed_size_is_refused(figures, tmp_path):
    with pytest.raises(DropnetError, match="cannot take crops 32 high"):
        run(figures, tmp_path / "run", backbone="vit_tiny_patch16_224")


def test_augmentation_that_is_turned_off_changes_nothing():
    pixels = 255 * torch.rand(4, 3, 16, 8)
    off = Augmentation(mirror=False, zoom=0, shift=0, rotation=0, light=0, erase=0)
    np.testing.assert_allclose(augment(pixels, off), pixels, atol=1e-3)
