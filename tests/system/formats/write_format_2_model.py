"""Writes into the current, empty folder a model, and the scores that this dropnet gives with it.

`format_2/model` and `format_2/model_scores.npz` are its output under commit 6ff3b52. Never write
them again.

    PYTHONPATH=RELEASE/src:CLONE/tests python -m system.formats.write_format_2_model
"""

from pathlib import Path

import numpy as np
import system.formats.small_backbone  # noqa: F401
from PIL import Image
from support import figure, write_figures

from dropnet import Tagger
from dropnet.cli import app

RECIPE = """\
about = "Two-coloured figures."
backbone = "small_resnet"
pretrained = false
input_size = { height = 32, width = 16 }
epochs = 30
dropout = 0
batch_size = 12
validation_share = 0.25
needs_colour = ["red_top"]
optimiser = { learning_rate = 0.02 }
augmentation = { erase = 0, noise = 0.1 }
"""


def noise(rng):
    return rng.integers(60, 120, size=(40, 32, 3), dtype=np.uint8)


def write_model(rng):
    write_figures(Path("figures"))
    Path("others").mkdir()
    for number in range(24):
        Image.fromarray(noise(rng)).save(f"others/{number}.png")
    Path("recipe.toml").write_text(RECIPE)
    train = "train recipe.toml --data figures/labels.csv --others others --out run"
    for command in (train, "export run --out model"):
        app(command.split(), standalone_mode=False)


def write_scores(rng):
    """Of four figures, then a grey copy of each, and then a picture that is no crop."""
    figures = [figure(top, bottom, rng) for top in (0, 1) for bottom in (0, 1)]
    greys = [np.asarray(Image.fromarray(each).convert("L").convert("RGB")) for each in figures]
    stored = {"pictures": [*figures, *greys, noise(rng)]}
    for precision in ("fp32", "int8"):
        results = Tagger("model", precision=precision).tag(stored["pictures"])
        stored[precision] = [list(result.scores.values()) for result in results]
        stored[f"{precision}_tags"] = [
            result.withheld.code if result.withheld else " ".join(result.tags) for result in results
        ]
    np.savez_compressed("model_scores.npz", **stored)


if __name__ == "__main__":
    write_model(np.random.default_rng(0))
    write_scores(np.random.default_rng(1))
