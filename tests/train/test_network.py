import importlib

import pytest
import torch
from support import ROOT

from dropnet import DropnetError
from dropnet.model_folder import ModelFolder
from dropnet.spec import InputSize
from dropnet.train.loop import _weight_groups
from dropnet.train.network import DropNet
from dropnet.train.recipe import Optimiser, Recipe


def test_the_bfloat16_layers_compute_the_same_network():
    plain, quick = (DropNet(Recipe(bfloat16=on), 4).eval() for on in (False, True))
    quick.load_state_dict(plain.state_dict())
    pixels = 255 * torch.rand(2, 3, 64, 32)
    exact = plain(pixels)
    assert torch.equal(quick(pixels), exact)
    with torch.autocast("cpu", torch.bfloat16):
        rough = quick(pixels)
    assert rough.dtype == torch.bfloat16
    assert (rough - exact).norm() < 0.1 * exact.norm()


def test_a_transformer_takes_the_recipes_size_and_learns_from_the_named_module_on():
    network = DropNet(Recipe(backbone="test_vit", patch_size=8, input_size=InputSize(48, 16)), 3)
    network.check_input(InputSize(48, 16))
    network.freeze_until("blocks.5")
    learning = [name for name, w in network.backbone.named_parameters() if w.requires_grad]
    assert {name.rsplit(".", 1)[0][:8] for name in learning} == {"blocks.5", "norm", "head"}
    with pytest.raises(DropnetError, match="block5"):
        network.freeze_until("block5")


def test_both_classifiers_of_a_distilled_backbone_learn_at_the_full_rate():
    recipe = Recipe(backbone="efficientformerv2_s0", optimiser=Optimiser(backbone_share=0.1))
    with torch.device("meta"):
        network = DropNet(recipe, 3)
    groups = _weight_groups(network, network, recipe)
    fast = {id(weights) for group in groups if group["share"] == 1 for weights in group["params"]}
    names = {name for name, weights in network.backbone.named_parameters() if id(weights) in fast}
    assert names == {"head.weight", "head.bias", "head_dist.weight", "head_dist.bias"}


def test_the_gpu_benchmarks_training_step_runs_on_a_cpu_too(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    speeds = importlib.import_module("gpu_speed").training_speeds
    assert next(speeds(ModelFolder.open("face"), "cpu", repeats=1))[:2] == ("cpu, training", "fp32")
