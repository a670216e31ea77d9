import subprocess
import sys

import pytest
from support import TINY_RECIPE

from dropnet.runs.run_folder import read_run

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


@pytest.mark.slow
def test_two_processes_learn_what_one_does(figures, tmp_path):
    # Without batch normalisation or random draws, nothing may differ but rounding.
    still = "mirror = false, zoom = 0, shift = 0, rotation = 0, light = 0, erase = 0"
    recipe = TINY_RECIPE.replace("erase = 0", still).replace("test_resnet", "test_convnext")
    recipe = recipe.replace("0.01", "0.001").replace("batch_size = 16", "batch_size = 15")
    (tmp_path / "recipe.toml").write_text(recipe + "dropout = 0\n")
    command = ["-m", "dropnet", "train", "recipe.toml", "--data", figures, "--epochs", "4", "--out"]
    for start, out in (([sys.executable], "one"), (TORCHRUN, "two")):
        done = subprocess.run(
            [*start, *command, out], cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
    assert done.stderr.count("in 2 processes") == done.stderr.count("Epoch 4/4") == 1
    one, two = (read_run(tmp_path / out).outcome.history for out in ("one", "two"))
    assert one[-1].training_loss < 0.75 * one[0].training_loss
    for alone, together in zip(one, two, strict=True):
        assert together.training_loss == pytest.approx(alone.training_loss, rel=0.01, abs=1e-4)
