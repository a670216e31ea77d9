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
def test_a_step_with_every_term_runs_as_a_cuda_graph_and_learns(
    core, torch, backbone, tmp_path, monkeypatch
):
    pytest.importorskip("timm")
    from rich.progress import Progress
    from support import write_figures
    from train.training import save

    from dropnet.data import read_data_set
    from dropnet.runs.inputs import choose_inputs
    from dropnet.runs.run_folder import read_scored_labels
    from dropnet.runs.training import Trainer
    from dropnet.train import loop
    from dropnet.train.distributed import ProcessGroup
    from dropnet.train.recipe import Augmentation, Distillation, Recipe

    steps, real = [], loop.train_step
    monkeypatch.setattr(loop, "train_step", lambda *given: (steps.append(1), real(*given)))
    recipe = Recipe(
        backbone=backbone,
        pretrained=False,
        epochs=30,
        batch_size=32,
        augmentation=Augmentation(degrade=0.2, sharpen=0.2, low_light=0.1, reframe=0.2),
        teacher=Recipe(backbone="test_resnet", pretrained=False, epochs=30, batch_size=32),
        distillation=Distillation(views=1024, recolour=0.1),
    )
    noise = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)
    sets, others = (
        [read_data_set(write_figures(tmp_path / "data"))],
        save(tmp_path / "others", noise),
    )
    inputs, group = choose_inputs(recipe, sets, [], [others]), ProcessGroup(torch.device(DEVICE))
    run = Trainer(group, Progress(disable=True)).train(recipe, inputs, tmp_path / "run")
    # A step that waited for the host could not have been captured.
    assert len(steps) == 2 * 4  # Three steps warm up, and the fourth is captured and replayed.
    scored = read_scored_labels(tmp_path / "run", run)
    assert ((scored.scores > 0.5) == scored.labels).mean() > 0.95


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
