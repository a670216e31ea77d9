"""Runs of format 2 still open whole. Expected values are those of the release that wrote them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from system.formats.stored import dropnet
from system.formats.write_format_2_runs import KILLED_AT, TRAIN, WRITTEN_IN

from dropnet import Tagger
from dropnet.runs.run_folder import read_run

NEW_NAMES = {"lessons": "distillation", "dusk": "low_light", "roughen": "sharpen"}


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format_2") / "runs", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dropnet.train.cpu.keep_freed_memory", lambda: None)


def rename_the_recipes_keys():
    text = Path("recipe.toml").read_text()
    for old, new in NEW_NAMES.items():
        text = text.replace(old, new)
    Path("recipe.toml").write_text(text)


def test_the_run_exports_to_the_same_model():
    assert dropnet("export run --out model").returncode == 0
    old = json.loads(Path("exported.json").read_text())
    results = Tagger("model", precision="fp32").tag(list(old["scores"]))
    for result, scores in zip(results, old["scores"].values(), strict=True):
        assert result.scores == pytest.approx(scores, abs=2e-4)
    spec = json.loads(Path("model/spec.json").read_text())
    for field in ("attributes", "groups", "input_size", "thresholds", "provenance", "terms"):
        assert spec[field] == old["spec"][field]


def test_the_run_is_audited_to_the_same_list():
    assert dropnet("audit run --data figures --out again").returncode == 0
    listed = Path("again/suspects.csv").read_text().replace(str(Path.cwd()), WRITTEN_IN)
    assert listed == Path("audit/suspects.csv").read_text()


def test_the_stored_recipe_keeps_its_values_under_the_new_names():
    recipe = read_run(Path("run")).recipe
    assert (recipe.augmentation.low_light, recipe.augmentation.sharpen) == (0.05, 0.2)
    assert (recipe.distillation.views, recipe.teacher.augmentation.sharpen) == (128, 0.1)


@pytest.mark.parametrize("renamed", [False, True])
def test_the_finished_run_is_left_alone(renamed):
    if renamed:
        rename_the_recipes_keys()
    before = Path("run/run.json").read_bytes()
    assert "already trained" in dropnet(TRAIN, "run").stderr
    assert Path("run/run.json").read_bytes() == before


@pytest.mark.parametrize("stored_targets", [True, False])
def test_the_killed_student_goes_on_without_training_its_teacher_again(stored_targets):
    if not stored_targets:
        shutil.rmtree("killed-run/scratch")
    done = dropnet(TRAIN, "killed-run")
    assert done.returncode == 0 and f"Resuming at step {KILLED_AT}" in done.stderr
    assert "Training small_resnet" not in done.stderr
    new, old = (json.loads(Path(run, "run.json").read_text()) for run in ("killed-run", "run"))
    assert new["format_version"] == 3
    assert new["outcome"]["history"][:27] == old["outcome"]["history"][:27]
    resumed, unbroken = (np.load(f"{run}/evidence.npz")["scores"] for run in ("killed-run", "run"))
    np.testing.assert_allclose(resumed[:, :3], unbroken, atol=0.02)
