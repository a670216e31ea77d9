import numpy as np
import pytest
from support import dropnet, figure
from train.training import save

from dropnet import DropnetError, Tagger
from dropnet.data import read_data_set
from dropnet.data.split import training_and_validation
from dropnet.data.summary import describe
from dropnet.runs.inputs import choose_inputs
from dropnet.runs.plan import plan
from dropnet.train.recipe import Recipe

RECIPE = """epochs = 12
batch_size = 16
gates = { legs_visible = ["green_bottom"] }
max_thresholds = { red_top = 0.05 }
distillation = { views = 512, without = ["green_bottom"] }
optimiser = { learning_rate = 0.005 }"""


def drawn(number, rng):
    pixels = figure(number % 2, number // 2 % 2, rng)
    return pixels if number % 8 < 4 else pixels[: len(pixels) * 2 // 5]


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    file = save(tmp_path / "crops", [drawn(n, rng) for n in range(160)]) / "labels.csv"
    rows = [
        f"{n}.png,{int(n % 8 < 4)},{n % 2},{n // 2 % 2 if n % 8 < 4 else ''}" for n in range(160)
    ]
    file.write_text("\n".join(["image,legs_visible,red_top,green_bottom", *rows]))
    return file


@pytest.mark.slow
def test_a_gate_is_learned_with_a_model_as_the_teacher(tiny_model, table, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text(RECIPE)
    run, model = tmp_path / "run", tmp_path / "model"
    dropnet(
        "train",
        recipe,
        "--data",
        table,
        "--from",
        tiny_model,
        "--teacher",
        tiny_model,
        "--out",
        run,
    )
    dropnet("export", run, "--out", model)
    tagger, rng = Tagger(model), np.random.default_rng(1)
    spec = tagger.model.spec
    assert {own["legs_visible"] for own in spec.thresholds.values()} == {0.5}
    assert spec.thresholds["f1"]["red_top"] <= 0.05
    assert [name for name in spec.attributes if name != "is_crop"][-1] == "legs_visible"
    whole, cut = tagger.tag([drawn(3, rng), drawn(7, rng)])
    assert {*whole.tags} == {"red_top", "green_bottom"} and not whole.unknown
    assert cut.tags == ["red_top"] and cut.unknown == ["green_bottom"]


@pytest.mark.parametrize("gates", [{"legs": ("red_top",)}, {"legs_visible": ("jeans",)}])
def test_a_gate_names_attributes_of_the_run(table, gates):
    recipe = Recipe(gates=gates)
    with pytest.raises(DropnetError, match="attribute for"):
        plan(recipe, choose_inputs(recipe, [read_data_set(table)]))


def test_the_summary_names_what_a_set_labels_on_one_side_only(table, tmp_path):
    rng = np.random.default_rng(1)
    other = save(tmp_path / "more", [drawn(n, rng) for n in range(20)]) / "fashion.csv"
    other.write_text(
        "image,red_top,green_bottom\n" + "".join(f"{n}.png,1,{n % 2}\n" for n in range(20))
    )
    sets = [read_data_set(table), read_data_set(other)]
    [line] = (
        line for line in describe(sets, *training_and_validation(sets, 0.1, 0)) if "only" in line
    )
    assert "fashion.csv has only positive" in line and line.endswith(": red_top")
