"""Each loss against its published formula, written as plain loops."""

import math
from math import exp, log

import numpy as np
import pytest
import torch

from dropnet import DropnetError
from dropnet.train import DropLoss
from dropnet.train.losses import make_criterion
from dropnet.train.losses.base import Targets
from dropnet.train.pictures import epoch_batches, oversampling_weights
from dropnet.train.recipe import Loss, Recipe

PRIORS = np.array([0.1, 0.5, 0.8])


def criterion_for(name, **settings):
    return make_criterion(Recipe(epochs=7, loss=Loss(name, **settings)), "abc", PRIORS, lambda _: 3)


def apply(name, logits, batch, **settings):
    return criterion_for(name, **settings)(logits, logits[:, :0], batch)


def example(crops=40, outputs=3):
    torch.manual_seed(0)
    labels = (torch.rand(crops, 3) < torch.tensor(PRIORS)).float()
    labels[torch.rand(crops, 3) < 0.2] = math.nan
    return (2 * torch.randn(crops, outputs)).requires_grad_(), Targets(labels, labels.logit(), 7)


def columns(outputs, batch):
    """For each attribute: its prior, and (output, label) for each known label."""
    for prior, xs, ys in zip(PRIORS, outputs.T.tolist(), batch.labels.T.tolist(), strict=True):
        yield prior, [(x, y) for x, y in zip(xs, ys, strict=True) if not math.isnan(y)]


def chance(x, y):
    return 1 / (1 + exp(-x if y else x))


def moon(x, y, source, target):
    s_yes, s_no, t_yes, t_no = source, 1 - source, target, 1 - target
    if y:
        return (1 if t_yes > s_yes else s_no * t_yes / (s_yes * t_no)) * (x - 1) ** 2
    return (1 if t_no > s_no else s_yes * t_no / (s_no * t_yes)) * (x + 1) ** 2


@pytest.mark.parametrize(
    ("name", "settings", "formula"),
    [
        ("ce", {}, lambda x, y, s: -log(chance(x, y))),
        ("cost", {}, lambda x, y, s: -log(chance(x, y)) / (2 * (s if y else 1 - s))),
        ("gce", {"q": 0.4}, lambda x, y, s: (1 - chance(x, y) ** 0.4) / 0.4),
        ("moon", {}, lambda x, y, s: moon(x, y, s, 0.5)),
        ("moon", {"target": 0.3}, lambda x, y, s: moon(x, y, s, 0.3)),
        ("moon", {"target": "source"}, lambda x, y, s: (x - (1 if y else -1)) ** 2),
        ("moon", {"target": {"a": 0.7}}, lambda x, y, s: moon(x, y, s, 0.7 if s == 0.1 else s)),
    ],
)
def test_a_loss_of_single_labels_equals_its_formula(name, settings, formula):
    outputs, batch = example()
    expected = sum(
        np.mean([formula(x, y, prior) for x, y in pairs])
        for prior, pairs in columns(outputs, batch)
    )
    loss = apply(name, outputs, batch, **settings).value
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    loss.backward()
    assert not outputs.grad[batch.labels.isnan()].any()


def test_a_target_for_an_unknown_attribute_is_refused():
    with pytest.raises(DropnetError, match="no attribute named 'z'"):
        criterion_for("moon", target={"z": 0.5})


def test_ghm_divides_each_loss_by_its_gradient_density():
    outputs, batch = example()
    expected = 0
    for _, pairs in columns(outputs, batch):
        bins = [int(10 * (1 - chance(x, y))) for x, y in pairs]
        for (x, y), place in zip(pairs, bins, strict=True):
            expected -= log(chance(x, y)) / (bins.count(place) / 0.1)
    assert apply("ghm", outputs, batch).value.item() == pytest.approx(expected, rel=1e-5)


def test_down_sampling_keeps_the_rarer_class_and_as_many_of_the_other():
    outputs, batch = example(crops=40_000)
    apply("downsample", outputs, batch).value.backward()
    yes, no = (((outputs.grad != 0) & (batch.labels == y)).sum(0) for y in (1, 0))
    assert (yes / no).tolist() == pytest.approx([1, 1, 1], abs=0.06)
    assert (yes[0], no[2]) == ((batch.labels[:, 0] == 1).sum(), (batch.labels[:, 2] == 0).sum())


def test_over_sampling_draws_the_two_classes_equally_often():
    labels = (np.arange(20_000) < 400).astype(np.float32)[:, None]
    batches = epoch_batches(Recipe(), oversampling_weights(labels), epoch=0)
    assert labels[batches].mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("epoch", [0, 1])
def test_scn_weighs_ranks_and_later_relabels(epoch):
    outputs, batch = example(outputs=6)
    outputs = outputs * torch.tensor([2, 2, 2, 1, 0.05, 1])  # One attribute misses the margin.
    expected, changes = 0, 0
    logits, weights = (columns(half, batch) for half in outputs.chunk(2, dim=1))
    for (_, pairs), (_, raw) in zip(logits, weights, strict=True):
        alphas = [chance(a, 1) for a, _ in raw]
        ranked, high = sorted(alphas, reverse=True), int(0.7 * len(alphas))
        expected += max(0, 0.15 - (np.mean(ranked[:high]) - np.mean(ranked[high:]))) / 2
        for (x, y), alpha in zip(pairs, alphas, strict=True):
            lead = chance(alpha * x, 1 - y) - chance(alpha * x, y)
            change = epoch > 0 and alpha <= ranked[high] and lead > 0.2
            expected -= log(chance(alpha * x, 1 - y if change else y)) / len(pairs) / 2
            changes += change
    scn = criterion_for("scn")
    scn.importance = torch.nn.Identity()
    loss, changed = scn(*outputs.chunk(2, dim=1), batch._replace(epoch=epoch))
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    assert changed.sum() == changes and bool(changes) == (epoch > 0)


@pytest.mark.parametrize("rate", [0.8, 0.9, 1.0])
def test_a_fixed_rate_drops_that_share_of_every_attributes_candidates(rate):
    outputs, batch = example(crops=200)
    dropped = apply("drop", outputs, batch, drop_rate=rate).dropped
    for mask, (_, pairs) in zip(dropped.T, columns(outputs, batch), strict=True):
        candidates = sum(1 - chance(x, y) >= 0.7 for x, y in pairs)
        assert mask.sum() == math.floor(rate * candidates) > 0


@pytest.mark.parametrize(("name", "settings"), [("drop", {}), ("robust", {"balance": 0})])
def test_with_sure_labels_and_no_balancing_it_is_the_drop_loss(name, settings):
    outputs, batch = example()
    criterion = DropLoss(ramp_epochs=7)
    loss, dropped = apply(name, outputs, batch, **settings)
    torch.testing.assert_close(loss, criterion(outputs, batch.labels, epoch=7))
    assert dropped.any() and torch.equal(dropped, criterion.dropped)


def test_the_default_follows_the_likelihood_of_noisy_labels():
    outputs, batch = example()
    log_ratios = torch.where(batch.labels == 1, log(0.7 / 0.1), log(0.3 / 0.9))
    loss = apply("robust", outputs, batch._replace(log_ratios=log_ratios), balance=0, lam=0).value
    yes, known = 0.1 + (0.7 - 0.1) * outputs.sigmoid(), ~batch.labels.isnan()
    likelihoods = torch.where(batch.labels == 1, yes, 1 - yes).log() * known / known.sum(0)
    found, expected = (torch.autograd.grad(x, outputs)[0] for x in (loss, -likelihoods.sum()))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["robust", "ce", "cost", "moon"])
def test_the_prior_outputs_are_the_best_blind_answer(name):
    labels = (torch.arange(10)[:, None] < torch.tensor(10 * PRIORS)).float()
    loss = criterion_for(name)
    outputs = loss.prior_outputs().clone().requires_grad_()
    loss(outputs.expand(10, 3), None, Targets(labels, labels.logit(), 0)).value.backward()
    assert outputs.grad.abs().max() < 1e-6
    assert loss.log_odds(outputs).sigmoid().tolist() == pytest.approx(PRIORS, abs=1e-6)
