import copy

import pytest
import torch

from dropnet import DropnetError
from dropnet.arrays import InputSize
from dropnet.train.network import DropNet
from dropnet.train.recipe import Augmentation, Recipe


def test_the_bfloat16_layers_compute_the_same_network():
    plain, quick = (DropNet(Recipe(bfloat16=on), 4).eval() for on in (False, True))
    quick.load_state_dict(plain.state_dict())
    pixels = 255 * torch.rand(2, 3, 64, 32)
    exact = plain(pixels).features
    assert torch.equal(quick(pixels).features, exact)
    with torch.autocast("cpu", torch.bfloat16):
        rough = quick(pixels).features
    assert 0 < (rough - exact).norm() < 0.1 * exact.norm()


def test_a_transformer_takes_the_recipes_size_and_learns_from_the_named_module_on():
    network = DropNet(Recipe(backbone="test_vit", patch_size=8, input_size=InputSize(48, 16)), 3)
    network.check_input(InputSize(48, 16))
    network.freeze_until("blocks.5")
    learning = [name for name, w in network.backbone.named_parameters() if w.requires_grad]
    assert {name.rsplit(".", 1)[0][:8] for name in learning} == {"blocks.5", "norm", "head"}
    with pytest.raises(DropnetError, match="block5"):
        network.freeze_until("block5")


def test_both_classifiers_of_a_distilled_backbone_are_apart_from_it():
    with torch.device("meta"):
        network = DropNet(Recipe(backbone="efficientformerv2_s0"), 3)
    backbone = network.backbone_parameters()
    names = {name for name, w in network.backbone.named_parameters() if w not in backbone}
    assert names == {"head.weight", "head.bias", "head_dist.weight", "head_dist.bias"}


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50", "vgg16"])
def test_the_papers_backbones_give_one_logit_for_each_attribute(backbone):
    with torch.device("meta"):
        backbone = DropNet(Recipe(backbone=backbone), 30).backbone
        assert backbone(torch.zeros(2, 3, 128, 64)).shape == (2, 30)


@pytest.mark.parametrize(
    "backbone", ["test_resnet", "test_convnext", "test_efficientnet", "dla46_c"]
)
def test_the_logits_are_those_of_the_backbone_that_is_exported(backbone):
    network, pixels = DropNet(Recipe(backbone=backbone), 3).eval(), 255 * torch.rand(2, 3, 32, 32)
    # In one layout, since two round differently. Random weights give dla46_c sums in the thousands,
    # whose rounding is large beside a logit that happens to be near 0.
    normalised = (pixels - network.mean) / network.std
    expected = network.backbone(normalised.contiguous(memory_format=torch.channels_last))
    assert torch.equal(network(pixels).logits, expected)


def test_adopted_statistics_keep_the_features_in_both_modes():
    recipe = Recipe(backbone="test_efficientnet", dropout=0, augmentation=Augmentation(noise=0))
    network, pixels = DropNet(recipe, 3).eval(), 255 * torch.rand(16, 3, 32, 32)
    before = network(pixels).features
    assert (copy.deepcopy(network).train()(pixels).features - before).norm() > before.norm() / 2
    network.adopt_statistics(pixels)
    for training in (False, True):
        assert (network.train(training)(pixels).features - before).norm() < before.norm() / 1000


def test_standardised_features_fold_into_the_classifier():
    network = DropNet(Recipe(backbone="test_resnet", standardise_features=True), 3)
    pixels = 255 * torch.rand(16, 1, 1, 1) * torch.rand(16, 3, 32, 32)
    network.fit_standardisation(pixels)
    logits, features = network(pixels)
    assert features.mean(0).abs().max() < 1e-3 and features.std(0).max().item() == pytest.approx(
        1, abs=1e-3
    )
    network.fold_standardisation()
    torch.testing.assert_close(network(pixels).logits, logits, atol=1e-3, rtol=0)
