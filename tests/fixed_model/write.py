"""Trains and exports the small model that the unit tests use, in about a minute.

    python tests/fixed_model/write.py MARKET_1501 NEW_FOLDER

`small/` is its output. Tests rely on that folder's scores, so it is not written again.
"""

import sys
import tempfile
from pathlib import Path

from timm.models import build_model_with_cfg, register_model
from timm.models.resnet import BasicBlock, ResNet

from dropnet.cli import app

RECIPE = """
about = "A very small network for dropnet's unit tests. It tells little more than colours."
subject = "person"
subjective = ["age_young", "age_teenager", "age_adult", "age_old"]
backbone = "narrow_resnet"
pretrained = false
input_size = { height = 128, width = 64 }
epochs = 4
dropout = 0
synthetic_negatives = false
validation_share = 0.08
tags_per_positive = 1.1
optimiser = { learning_rate = 0.02 }
augmentation = { erase = 0, noise = 0.05, rotation = 0 }
"""


@register_model
def narrow_resnet(pretrained=False, **options):
    shape = {"layers": (1,) * 4, "channels": (8, 8, 16, 24), "stem_type": "deep", "stem_width": 4}
    return build_model_with_cfg(
        ResNet, "narrow_resnet", pretrained, block=BasicBlock, **shape, **options
    )


if __name__ == "__main__":
    market, out = sys.argv[1:]
    with tempfile.TemporaryDirectory() as work:
        recipe, run = Path(work, "recipe.toml"), f"{work}/run"
        recipe.write_text(RECIPE)
        app(["train", str(recipe), "--data", market, "--out", run], standalone_mode=False)
        app(["export", run, "--out", out], standalone_mode=False)
