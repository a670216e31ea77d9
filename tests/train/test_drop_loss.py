import math

import pytest
import torch

from dropnet.train import DropLoss


def by_the_paper(logits, labels, t, lam=0.3, beta=1.0, ramp=10):
    """Equations 1 to 10 as plain loops. Returns the loss, its gradient and the dropped places."""
    n, m = len(logits), len(logits[0])
    p = [[1 / (1 + math.exp(-x)) for x in row] for row in logits]
    known = [[i for i in range(n) if not math.isnan(labels[i][j])] for j in range(m)]
    g = [{i: abs(p[i][j] - labels[i][j]) for i in known[j]} for j in range(m)]
    alpha = 1 - lam * min(t / ramp, 1)
    mean = {j: sum(g[j].values()) / len(g[j]) for j in range(m) if g[j]}
    loss, gradient, dropped = 0.0, [[0.0] * m for _ in range(n)], set()
    for j in mean:
        low, high = min(mean.values()), max(mean.values())
        rate = (mean[j] - low) / (high - low) if high > low else 0
        candidates = sorted((i for i in g[j] if g[j][i] >= alpha), key=g[j].get, reverse=True)
        drop = candidates[: math.floor(beta * rate * len(candidates))]
        dropped |= {(i, j) for i in drop}
        kept = [i for i in known[j] if i not in drop]
        for i in kept:
            y = labels[i][j]
            loss -= (y * math.log(p[i][j]) + (1 - y) * math.log(1 - p[i][j])) / len(kept)
            gradient[i][j] = (p[i][j] - y) / len(kept)
    return loss, gradient, dropped


def random_batch(seed, crops=48, attributes=7, unknown=0.2):
    torch.manual_seed(seed)
    logits = 3 * torch.randn(crops, attributes)
    labels = (torch.rand(crops, attributes) < torch.rand(attributes)).float()
    labels[torch.rand(crops, attributes) < unknown] = math.nan
    return logits.requires_grad_(), labels


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    ("epoch", "lam", "beta", "ramp"),
    [(0, 0.3, 1.0, 10), (4, 0.3, 1.0, 10), (25, 0.3, 1.0, 10), (2, 0.5, 0.5, 2.5)],
)
def test_it_equals_the_papers_equations(seed, epoch, lam, beta, ramp):
    logits, labels = random_batch(seed)
    if seed % 3 == 0:
        labels[:, 2] = math.nan
    criterion = DropLoss(lam=lam, beta=beta, ramp_epochs=ramp)
    loss = criterion(logits, labels, epoch=epoch)
    loss.backward()
    expected, gradient, dropped = by_the_paper(
        logits.tolist(), labels.tolist(), epoch, lam, beta, ramp
    )
    assert bool(dropped) == (epoch > 0)
    assert set(map(tuple, criterion.dropped.nonzero().tolist())) == dropped
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(logits.grad, torch.tensor(gradient))


def test_the_defaults_are_the_papers():
    criterion = DropLoss()
    assert (criterion.lam, criterion.beta, criterion.ramp_epochs) == (0.3, 1.0, 10)


def test_the_count_is_rounded_down():
    # Mean norms are 0, 1/2 and 1, so the middle column drops floor(0.5 * 3) of its candidates.
    middle = [-32.0, -30, -31, 30, 30, 30]
    logits = torch.tensor([[30.0] * 6, middle, [-30.0] * 6]).T
    criterion = DropLoss()
    criterion(logits, torch.ones(6, 3), epoch=10)
    assert criterion.dropped.sum(0).tolist() == [0, 1, 6]
    assert criterion.dropped[0, 1]


@pytest.mark.parametrize(
    ("logits", "labels"),
    [
        ([[5.0], [-5.0]], [[0.0], [0.0]]),
        ([[5.0, 5.0], [-1.0, -1.0]], [[0.0, 0.0], [0.0, 0.0]]),
        ([[9.0, -9.0]], [[0.0, 0.0]]),
        ([[1.0, math.nan], [2.0, math.inf]], [[1.0, math.nan], [0.0, math.nan]]),
        ([[1.0, 2.0]], [[math.nan, math.nan]]),
    ],
    ids=["one attribute", "equal means", "one crop", "unknown column", "all unknown"],
)
def test_edge_cases_are_finite(logits, labels):
    tensor = torch.tensor(logits, requires_grad=True)
    loss = DropLoss()(tensor, torch.tensor(labels), epoch=10)
    loss.backward()
    assert loss.item() == pytest.approx(by_the_paper(logits, labels, 10)[0], abs=1e-5)
    assert tensor.grad.isfinite().all()


def test_means_that_differ_only_by_rounding_drop_nothing():
    torch.manual_seed(0)
    column = 3 * torch.randn(101)
    logits = torch.stack([column[torch.randperm(101)] for _ in range(8)], dim=1)
    assert not DropLoss().drop_mask(logits, torch.ones(101, 8), epoch=10).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_it_computes_in_float32(dtype):
    logits, labels = random_batch(0)
    logits = logits.detach().to(dtype)
    with torch.autocast("cpu", dtype):
        loss = DropLoss()(logits, labels, epoch=10)
    assert loss.item() == pytest.approx(by_the_paper(logits.tolist(), labels.tolist(), 10)[0], 1e-5)


def test_it_never_reads_a_value_back_from_the_device():
    # Meta tensors hold no data, so any step that would wait for the device raises.
    logits = torch.empty(8, 3, device="meta", requires_grad=True)
    DropLoss()(logits, torch.empty(8, 3, device="meta"), epoch=3).backward()
    assert logits.grad.shape == (8, 3)


def test_labels_may_be_integers():
    logits, labels = random_batch(1, unknown=0)
    assert DropLoss()(logits, labels.long(), epoch=5) == DropLoss()(logits, labels, epoch=5)


def test_wrong_shapes_and_settings_are_refused():
    with pytest.raises(ValueError, match=r"\[N, A\]"):
        DropLoss()(torch.zeros(4, 3), torch.zeros(4, 1), epoch=1)
    with pytest.raises(ValueError, match="lam"):
        DropLoss(lam=30)
