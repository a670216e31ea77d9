import pytest
from support import ROOT

from dropnet import DropnetError
from dropnet.train.loop import learning_rate
from dropnet.train.recipe import Recipe, read_recipe


def test_the_default_file_states_the_defaults():
    assert read_recipe(ROOT / "train/default.toml") == Recipe()


@pytest.mark.parametrize(
    ("name", "size"),
    [("pedestrian", (128, 64)), ("pedestrian-fast", (128, 64)), ("face", (128, 128))],
)
def test_each_shipped_model_has_its_recipe(name, size):
    from dropnet.model_folder import ModelFolder

    recipe, spec = read_recipe(ROOT / f"train/{name}.toml"), ModelFolder.open(name).spec
    assert (spec.input_size.height, spec.input_size.width) == size
    assert recipe.input_size in (None, spec.input_size)  # A fine-tuned model keeps its size.
    assert (recipe.epochs, recipe.gates) == (spec.provenance.epochs, spec.gates)
    assert recipe.min_thresholds == spec.min_thresholds


def test_the_papers_recipe_follows_its_schedule():
    recipe = read_recipe(ROOT / "train/paper.toml")
    assert (recipe.backbone, recipe.batch_size, recipe.ramp_epochs) == ("resnet50", 128, 10)
    rates = [learning_rate(recipe, epoch) for epoch in (5, 9.9999, 10, 29, 30)]
    assert rates == pytest.approx([5e-4, 1e-3, 1e-4, 1e-4, 1e-5], rel=1e-3)


@pytest.mark.parametrize(("crops", "epochs"), [(30, 200), (130, 100), (50_000, 6)])
def test_a_small_table_gets_enough_steps_unless_epochs_are_given(crops, epochs):
    assert Recipe().sized_for(crops).epochs == epochs
    assert Recipe(epochs=3).sized_for(crops).epochs == 3


def test_the_default_ramp_scales_with_the_run():
    assert read_recipe(None, epochs=30).ramp_epochs == 10 * read_recipe(None, epochs=3).ramp_epochs


@pytest.mark.parametrize(
    ("text", "message"),
    [("epoch = 3", "unknown field `epoch`"), ("[loss]\nlam = 3", "loss.lam"), ("a b", "line 1")],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(DropnetError, match=message):
        read_recipe(tmp_path / "recipe.toml")


def test_an_unknown_loss_is_refused():
    with pytest.raises(DropnetError, match="focal"):
        read_recipe(None, loss="focal")


def test_a_teacher_has_no_teacher(tmp_path):
    (tmp_path / "recipe.toml").write_text("[teacher.teacher]")
    with pytest.raises(DropnetError, match="no teacher"):
        read_recipe(tmp_path / "recipe.toml")


def test_the_keys_of_format_2_are_read_unless_their_new_names_are_there_too(tmp_path):
    path = tmp_path / "recipe.toml"
    old = "lessons.views = 96\naugmentation.dusk = 0.1\nteacher.augmentation.roughen = 0.2\n"
    path.write_text(old)
    recipe = read_recipe(path)
    assert (recipe.distillation.views, recipe.augmentation.low_light) == (96, 0.1)
    assert recipe.teacher.augmentation.sharpen == 0.2
    path.write_text(f"{old}augmentation.low_light = 0.3")
    with pytest.raises(DropnetError, match="unknown field `dusk`"):
        read_recipe(path)
