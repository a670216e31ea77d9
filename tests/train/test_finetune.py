import json
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from support import FACES, FIXED_MODEL, PEOPLE, changed, dropnet, figure
from train.training import kill_when, run_text, save

from dropnet import DropnetError, Tagger
from dropnet.data import read_data_set
from dropnet.distillation.teacher import SoftTargets, Teacher
from dropnet.distillation.term import DistillationTerm
from dropnet.images import load_crop
from dropnet.model.shipped_files import shipped_models
from dropnet.model_folder import ModelFolder
from dropnet.runs.inputs import choose_inputs
from dropnet.runs.plan import plan
from dropnet.runs.run_folder import read_run
from dropnet.runs.weights import load_model, read_network
from dropnet.train.losses import make_criterion
from dropnet.train.network import DropNet, Outputs
from dropnet.train.recipe import Loss, Recipe

pytestmark = pytest.mark.slow

RECIPE = """epochs = 30
batch_size = 16
synthetic_negatives = false
distillation = { views = 512 }
optimiser = { learning_rate = 0.005 }"""
KINDS = [(0, 0), (0, 1), (1, 0), (1, 1)]


def figures_of(kinds):
    rng = np.random.default_rng(3)
    return [figure(*kind, rng) for kind in kinds]


def with_stripe(pixels):
    return np.concatenate([pixels[:14], np.full_like(pixels[:10], 250), pixels[24:]])


@pytest.fixture
def stripes(tmp_path):
    """A table with one new attribute, and none of the model's."""
    crops = [with_stripe(p) if n % 8 < 4 else p for n, p in enumerate(figures_of(KINDS * 30))]
    table = save(tmp_path / "stripes", crops) / "labels.csv"
    table.write_text("image,stripe\n" + "".join(f"{n}.png,{int(n % 8 < 4)}\n" for n in range(120)))
    return table


@pytest.mark.parametrize("loss", ["ce", "robust", "moon"])
def test_the_network_starts_with_the_models_scores_matched_by_name(tiny_model, loss):
    recipe = Recipe(backbone="test_resnet", epochs=1, loss=Loss(loss))
    names = ["Green Bottom", "umbrella", "red_top"]
    network = DropNet(recipe, 3)
    untouched = network.classifier.weight[1].clone()
    criterion = make_criterion(recipe, names, np.array([0.1, 0.5, 0.7]), network.feature_count)
    load_model(network, ModelFolder.open(tiny_model), names, criterion)
    crops = np.stack([pixels[4:36] for pixels in figures_of(KINDS)])
    found = criterion.log_odds(torch.from_numpy(network.predict(crops)))
    expected = (
        torch.from_numpy(Tagger(tiny_model, precision="fp32").pipeline.runner(crops))
        .double()
        .logit()
    )
    np.testing.assert_allclose(found[:, [2, 0]], expected, rtol=0.02)
    assert torch.equal(network.classifier.weight[1], untouched)


@pytest.mark.parametrize("name", shipped_models())
def test_a_shipped_models_8_bit_weights_give_its_scores(name):
    model = ModelFolder.open(name)
    names = model.spec.attributes
    recipe = Recipe(backbone=model.spec.provenance.backbone, epochs=1, loss=Loss("ce"))
    network = DropNet(recipe, len(names))
    criterion = make_criterion(recipe, names, np.full(len(names), 0.5), network.feature_count)
    load_model(network, model, names, criterion)
    examples = FACES if model.spec.subject == "face" else PEOPLE
    crops = np.stack([load_crop(path, model.spec.input_size) for path in examples])
    found = criterion.log_odds(torch.from_numpy(network.predict(crops))).sigmoid().numpy()
    differences = np.abs(found - Tagger(name, precision="fp32").pipeline.runner(crops))
    assert differences.max() < 0.05 and differences.mean() < 0.005

    # In a network as shallow as face-open's, a leaky ReLU changes too little to matter.
    activation = "gelu" if name == "face-open" else "leaky_relu"
    nearly_the_same = DropNet(replace(recipe, activation=activation), len(names))
    with pytest.raises(DropnetError, match="set the same"):
        load_model(nearly_the_same, model, names, criterion)


def test_the_old_attributes_are_kept_with_their_thresholds_and_terms(tiny_model, stripes, tmp_path):
    start = shutil.copytree(tiny_model, tmp_path / "shop")
    spec = json.loads((start / "spec.json").read_text())
    (start / "spec.json").write_text(json.dumps(spec | {"terms": "In-house only."}))
    run_text(RECIPE, stripes, tmp_path / "run", start_from=str(start))
    assert dropnet("export", tmp_path / "run", "--out", tmp_path / "model").returncode == 0

    tagger, plain = Tagger(tmp_path / "model"), figures_of(KINDS)
    assert tagger.attributes == ("red_top", "green_bottom", "stripe")
    assert [r.vector for r in tagger.tag(plain)] == [[*kind, 0] for kind in KINDS]
    assert all("stripe" in r.tags for r in tagger.tag(map(with_stripe, plain)))
    new = tagger.model.spec
    assert new.thresholds["f1"]["red_top"] == spec["thresholds"]["f1"]["red_top"]
    assert new.provenance.started_from == "shop" and "In-house only (the model shop)" in new.terms


def test_the_old_attributes_go_when_asked(tiny_model, stripes, tmp_path):
    options = {"start_from": str(tiny_model), "drop_attributes": True, "epochs": 1}
    assert run_text(RECIPE, stripes, tmp_path / "run", **options).vocabulary.attributes == (
        "stripe",
    )


def test_a_run_that_keeps_outputs_moves_the_backbone_less(tiny_model, stripes, tmp_path):
    start = ModelFolder.open(tiny_model).weights().tensors
    kernel = max((name for name in start if start[name].ndim == 4), key=lambda n: start[n].size)

    def moved(name, **optimiser):
        options = "".join(f", {key} = {value}" for key, value in optimiser.items())
        recipe = RECIPE.replace("0.005", f"0.005{options}")
        run = run_text(recipe, stripes, tmp_path / name, start_from=str(tiny_model), epochs=2)
        weights = read_network(tmp_path / name, run).state_dict()
        return np.abs(weights[kernel].numpy() - start[kernel]).mean()

    assert moved("default") < moved("free", backbone_share=1) / 3


def test_frozen_statistics_survive_a_training_step():
    network = DropNet(Recipe(backbone="test_resnet"), 2)
    network.frozen_statistics = True
    before = [buffer.clone() for buffer in network.buffers()]
    network.train()(torch.rand(4, 3, 32, 32) * 255)
    assert network.training and all(map(torch.equal, before, network.buffers()))


def test_a_model_without_weights_is_refused_with_the_way_out(stripes, tmp_path):
    with pytest.raises(DropnetError, match=r"(?i)export"):
        run_text(RECIPE, stripes, tmp_path / "run", start_from=str(FIXED_MODEL))


def test_a_network_that_computes_something_else_is_refused(tiny_model):
    recipe, names = Recipe(backbone="test_resnet", activation="tanh"), ["red_top", "green_bottom"]
    network = DropNet(recipe.sized_for(9), 2)
    criterion = make_criterion(recipe.sized_for(9), names, np.full(2, 0.5), network.feature_count)
    with pytest.raises(DropnetError, match="set the same"):
        load_model(network, ModelFolder.open(tiny_model), names, criterion)


def test_a_catch_all_category_keeps_the_old_colours_and_needs_colour(stripes):
    rows = [f"{n}.png,{('red', 'blue', 'other')[n % 3]}" for n in range(120)]
    stripes.write_text("\n".join(["image,upper", *rows]))
    recipe, old = Recipe(start_from="pedestrian"), ModelFolder.open("pedestrian").spec
    run = plan(recipe, choose_inputs(recipe, [read_data_set(stripes)]))
    assert run.vocabulary.groups["upper"] == old.groups["upper"] and "upper_black" in run.inherited
    assert set(run.recipe.needs_colour) == {*old.needs_colour, "upper_other"}


def test_the_models_rules_for_thresholds_carry_over(tiny_model, stripes, tmp_path):
    rules = {"min_thresholds": {"red_top": 0.9}, "equal_error_rate": ["green_bottom"]}
    start = changed(shutil.copytree(tiny_model, tmp_path / "shop"), **rules)
    recipe = Recipe(start_from=str(start), min_thresholds={"stripe": 0.6})
    planned = plan(recipe, choose_inputs(recipe, [read_data_set(stripes)])).recipe
    assert planned.min_thresholds == {"red_top": 0.9, "stripe": 0.6}
    assert planned.equal_error_rate == ("green_bottom",)


def test_a_grey_view_teaches_nothing_about_colours():
    teacher = Teacher.of_model(ModelFolder.open("pedestrian"), ["female", "upper_red"])
    crop = torch.tensor(load_crop(PEOPLE[0], teacher.size)).float().permute(2, 0, 1)
    logits = teacher.predict(torch.stack([crop, crop.mean(0).expand_as(crop)])).logits
    assert logits.isnan().tolist() == [[False, False], [False, True]]

    recipe = Recipe(epochs=1)
    criterion = make_criterion(recipe, teacher.attributes, np.full(2, 0.5), None)
    targets = SoftTargets(None, torch.arange(2), torch.zeros(2), logits, torch.zeros(2, 0))
    term = DistillationTerm(targets, criterion, SimpleNamespace(unlabelled=()), 0)
    student = torch.zeros(2, 2, requires_grad=True)
    term(Outputs(student, None), slice(2), torch.arange(2)).backward()
    assert (student.grad == 0).tolist() == [[False, False], [False, True]]


def test_fine_tuning_goes_on_learning_what_is_no_crop(stripes, tmp_path, monkeypatch):
    def due(state):
        negatives = state.terms["negatives"].pictures.negatives
        assert len(negatives) == 300 and state.recipe.backbone_share == 0.1
        return state.step == 1

    text = "batch_size = 8\ndistillation = { views = 16 }"
    train = partial(run_text, text, stripes, tmp_path / "run", start_from="pedestrian-fast")
    kill_when(due, train, monkeypatch)
    assert read_run(tmp_path / "run").learns_is_crop
