import json

import numpy as np
import pytest

DEVICE = "cuda"


def test_the_loss_never_waits_for_the_gpu_and_equals_the_cpus(torch):
    from dropnet.train import DropLoss

    draws = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(128, 30, generator=draws)).half()
    labels = (torch.rand(128, 30, generator=draws) < 0.3).float()
    labels[::5, ::3] = torch.nan
    on_cpu, on_gpu = DropLoss(), DropLoss()
    expected = on_cpu(logits, labels, epoch=10)

    logits, labels = logits.to(DEVICE).requires_grad_(), labels.to(DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = on_gpu(logits, labels, epoch=10)
        loss.backward()
        with pytest.raises(RuntimeError, match="synchroniz"):
            loss.item()  # Shows that a wait would have been noticed.
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert on_cpu.dropped.any() and torch.equal(on_gpu.dropped.cpu(), on_cpu.dropped)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("backbone", ["mobilenetv4_conv_small", "resnet50"])
def test_training_runs_in_mixed_precision_and_learns(core, torch, backbone):
    pytest.importorskip("timm")
    from support import figure

    from dropnet.train.checkpoint import Tallies
    from dropnet.train.epoch_end import Examples
    from dropnet.train.loop import new_state, train_step
    from dropnet.train.losses import make_objective
    from dropnet.train.network import DropNet
    from dropnet.train.processes import Team
    from dropnet.train.recipe import Recipe

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, (32, 2)).astype(np.float32)
    rows = np.arange(32)
    batch = Examples(np.stack([figure(*row, rng) for row in labels]), labels, rows)
    recipe = Recipe(backbone=backbone, epochs=1)
    network = DropNet(recipe, 2)
    network.start_at(torch.zeros(2))
    objective = make_objective(recipe, "ab", labels.mean(axis=0))
    tallies = Tallies(torch.from_numpy(labels), 1)
    state = new_state(network, objective, tallies, recipe, Team(torch.device(DEVICE)))
    types, losses = set(), []
    network.register_forward_hook(lambda _, __, logits: types.add(logits.dtype))
    for _ in range(6):
        for _ in range(10):
            train_step(state, recipe, batch, rows, epoch=0)
        losses.append(state.tallies.epoch_loss.item() / 10)
        state.tallies.epoch_loss.zero_()
    print("Loss over 60 steps:", np.round(losses, 3))
    assert losses[-1] < losses[0] / 2
    assert types == {torch.float16}


def test_a_run_trained_on_the_gpu_exports_and_tags_on_the_cpu(torch, python, tmp_path):
    for package in ("timm", "onnxscript", "scipy"):
        pytest.importorskip(package)
    from support import TINY_RECIPE, write_figures

    recipe, run, model = (tmp_path / name for name in ("recipe.toml", "run", "model"))
    recipe.write_text(TINY_RECIPE)
    python("-m", "dropnet", "train", recipe, "--data", write_figures(tmp_path), "--out", run)
    python("-m", "dropnet", "export", run, "--out", model)
    people = [tmp_path / f"{person}-0.png" for person in range(4)]
    lines = python("-m", "dropnet", "tag", *people, "-m", model, "--device", "cpu").splitlines()
    assert [json.loads(line)["vector"] for line in lines] == [[0, 0], [1, 0], [0, 1], [1, 1]]
