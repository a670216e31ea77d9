"""Writes into the current, empty folder the runs that a user of format 2 would have stored.

`format_2/runs/` is its output under commit 6ff3b52, with its paths moved to /srv/shop. Never write
that folder again: a new format gets a folder of its own.

    PYTHONPATH=RELEASE/src:CLONE/tests python -m system.formats.write_format_2_runs
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import system.formats.small_backbone  # noqa: F401
from PIL import Image
from system.formats.stored import draw_figures

from dropnet import Tagger
from dropnet.cli import app
from dropnet.train import loop

WRITTEN_IN = "/srv/shop"
KILLED_AT = 84
TRAIN = "train recipe.toml --data figures/labels.csv --others others --out"
RECIPE = """\
about = "Two-coloured figures."
backbone = "small_resnet"
pretrained = false
input_size = { height = 32, width = 16 }
epochs = 30
dropout = 0
batch_size = 12
validation_share = 0.25
optimiser = { learning_rate = 0.02 }
augmentation = { erase = 0, noise = 0.05, dusk = 0.05, roughen = 0.2 }
lessons = { views = 128, features = 0.5 }

[teacher]
backbone = "small_resnet"
pretrained = false
epochs = 30
dropout = 0
batch_size = 12
optimiser = { learning_rate = 0.02 }
augmentation = { erase = 0, noise = 0, roughen = 0.1 }
"""


class Killed(Exception):
    pass


def draw_data():
    draw_figures()
    Path("others").mkdir()
    for number, grey in enumerate(np.random.default_rng(0).integers(0, 256, (12, 8, 4), np.uint8)):
        Image.fromarray(grey.repeat(4, 0).repeat(4, 1)).save(f"others/{number}.png")


def _dropnet(command):
    with suppress(Killed):
        app(command.split(), standalone_mode=False)


def _write_runs():
    def train_step(state, *rest, real=loop.train_step):
        if state.step == KILLED_AT:
            raise Killed
        loop.CHECKPOINT_SECONDS = 0 if state.step == KILLED_AT - 1 else 600
        real(state, *rest)

    Path("recipe.toml").write_text(RECIPE)
    _dropnet(f"{TRAIN} run")
    shutil.move("run/teacher", "killed-run/teacher")
    with patch.multiple(loop, train_step=train_step, CHECKPOINT_SECONDS=600):
        _dropnet(f"{TRAIN} killed-run")


def _write_what_they_give():
    _dropnet("audit run --out audit")
    _dropnet("export run --out model")
    crops = [f"figures/{person}-0.png" for person in range(4)] + ["others/0.png"]
    results = Tagger("model", precision="fp32").tag(crops)
    spec = json.loads(Path("model/spec.json").read_text())
    scores = {crop: result.scores for crop, result in zip(crops, results, strict=True)}
    Path("exported.json").write_text(json.dumps({"scores": scores, "spec": spec}, indent=1))


def _tidy():
    # The images stay, since a run holds their hash, and Pillow's releases encode them differently.
    for folder in ("model", "killed-run/scratch/synthetic"):
        shutil.rmtree(folder)
    for pattern in (".lock", "*.cache", "*.html"):
        for unneeded in Path().rglob(pattern):
            unneeded.unlink()
    here, there = str(Path.cwd()).encode(), WRITTEN_IN.encode()
    listed = Path("audit/suspects.csv")
    listed.write_bytes(listed.read_bytes().replace(here, there))
    for file in Path().rglob("evidence.npz"):
        arrays = dict(np.load(file))
        paths = np.frombuffer(arrays["paths"].tobytes().replace(here, there), np.uint8)
        np.savez(file, **arrays | {"paths": paths})


if __name__ == "__main__":
    draw_data()
    _write_runs()
    _write_what_they_give()
    _tidy()
