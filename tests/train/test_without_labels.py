import shutil

import numpy as np
import pytest
from PIL import Image
from support import TINY_RECIPE, changed, dropnet, figure

from dropnet import Tagger
from dropnet.data import read_data_set
from dropnet.export.adapting import read_labelled
from dropnet.model_folder import ModelFolder
from dropnet.runs.inputs import choose_inputs
from dropnet.train.recipe import read_recipe


@pytest.mark.slow
def test_a_model_teaches_from_unlabelled_crops_and_passes_on_its_terms(
    tiny_model, figures, tmp_path
):
    teacher = shutil.copytree(tiny_model, tmp_path / "shop")
    changed(teacher, terms="Only in our shops", subject="person")
    (crops := tmp_path / "crops").mkdir()
    rng, kinds = np.random.default_rng(1), [(n % 2, n // 2 % 2) for n in range(160)]
    for number, kind in enumerate(kinds):
        Image.fromarray(figure(*kind, rng)).save(crops / f"{number}.png")
    (crops / "empty.jpg").touch()
    train = ["train", figures.with_name("recipe.toml"), "--teacher", teacher, "--unlabelled", crops]
    done = dropnet(*train, "--out", tmp_path / "run")
    assert done.returncode == 0 and "empty.jpg is left out" in done.stderr, done.stderr
    [outputs] = map(np.load, (tmp_path / "run/teacher").glob("*.npz"))
    tagger, first = Tagger(teacher), [crops / "0.png"]
    np.testing.assert_allclose(outputs["features"][:1], tagger.embed(first), atol=0.01, rtol=0.01)
    assert outputs["scores"][0].tolist() == pytest.approx([*tagger.tag(first)[0].scores.values()])
    assert "already trained" in dropnet(*train, "--out", tmp_path / "run").stderr
    assert dropnet("export", tmp_path / "run", "--out", tmp_path / "student").returncode == 0

    results = Tagger(tmp_path / "student").tag([figure(*kind, rng) for kind in kinds[:4]])
    assert [tuple(result.vector) for result in results] == kinds[:4]
    assert ModelFolder.open(tmp_path / "student").spec.subject == "person"
    card = (tmp_path / "student/README.md").read_text("utf-8")
    assert "Only in our shops" in card and "model-labelled by shop" in card


@pytest.mark.parametrize(
    ("options", "message"), [((), "Give labels with --data"), (("--unlabelled", "."), "--teacher")]
)
def test_without_labels_it_needs_a_teacher_and_crops(options, message, tmp_path):
    done = dropnet("train", "--out", tmp_path / "run", *options)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize("heading", ["is_crop", "Is Crop"])
def test_rows_that_a_table_calls_no_crop_are_negatives(heading, figures, tmp_path):
    header, *rows = figures.read_text().splitlines()
    rows = [f"{figures.parent}/{row},{int(number >= 4)}" for number, row in enumerate(rows)]
    (table := tmp_path / "labels.csv").write_text("\n".join([f"{header},{heading}", *rows]))
    inputs = choose_inputs(read_recipe(None), [read_data_set(table)])
    assert [[path.name for path in own] for own in inputs.negatives] == [
        [f"0-{view}.png" for view in range(4)]
    ]
    assert inputs.training.vocabulary.attributes == ("red_top", "green_bottom")
    assert len(inputs.training) + len(inputs.validation) == len(rows) - 4

    # `calibrate` and `extend` would take them for crops, and so stop withholding.
    model = ModelFolder.open("pedestrian")
    labelled, _ = read_labelled(model, [table], lambda data: [data.train], print)
    assert len(labelled) == len(rows) - 4


def test_a_teacher_that_shares_only_is_crop_is_refused(figures, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(TINY_RECIPE.replace("synthetic_negatives = false", ""))
    done = dropnet("train", recipe, "--data", figures, "--teacher", "face", "--out", tmp_path / "r")
    assert done.returncode == 2 and "knows none" in done.stderr
