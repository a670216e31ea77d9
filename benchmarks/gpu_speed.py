"""The speed of each back end that works here, as a multiple of FP32 on one CPU thread.

    python benchmarks/gpu_speed.py [MODEL]...

Crops are already decoded, and copies to and from the GPU count. Engines must be in the cache.
Where PyTorch sees a GPU, training steps follow, as a multiple of the same steps in FP32.
"""

import importlib.util
import sys

import numpy as np

from dropnet import DropnetError
from dropnet.export.engine.speed import crops_per_second
from dropnet.export.engine.views import crop_views
from dropnet.model_folder import ModelFolder
from dropnet.runners import open_runner
from dropnet.shipped_files import shipped_models

BACK_ENDS = [("cpu", "fp32"), ("cpu", "int8"), ("cuda", "fp32")]
BACK_ENDS += [("tensorrt", precision) for precision in ("fp32", "fp16", "int8")]


def tagging_speeds(model):
    crops = crop_views([], model.spec.input_size, 32)
    for device, precision in BACK_ENDS:
        try:
            runner = open_runner(model, device, precision)
        except DropnetError as error:
            print(f"Skipped {precision} on {device}: {error}", file=sys.stderr)
            continue
        yield device, precision, crops_per_second(runner, crops, repeats=21)


def training_speeds(model):
    if not importlib.util.find_spec("timm"):
        return
    import torch

    from dropnet.train.loop import Examples, new_state, train_step
    from dropnet.train.network import DropNet
    from dropnet.train.recipe import Recipe

    if not torch.cuda.is_available():
        return
    recipe, attributes = Recipe(backbone=model.spec.provenance.backbone), len(model.spec.attributes)
    crops = crop_views([], model.spec.input_size, 32)
    for precision in ("fp32", "mixed"):
        state = new_state(DropNet(recipe, attributes), recipe, torch.device("cuda"))
        state.scaler = torch.amp.GradScaler("cuda", enabled=precision == "mixed")

        def step(batch, state=state):
            labels = np.zeros((len(batch), attributes), np.float32)
            train_step(state, recipe, Examples(batch, labels))
            torch.cuda.synchronize()

        yield "cuda, training", precision, crops_per_second(step, crops, repeats=21)


def main(names):
    print("| Model | Device | Precision | Crops a second | Ratio |\n|---|---|---|---|---|")
    for model in map(ModelFolder.open, names or shipped_models()):
        for rows in (list(tagging_speeds(model)), list(training_speeds(model))):
            for device, precision, speed in rows:
                ratio = speed / rows[0][2]
                print(f"| {model.name} | {device} | {precision} | {speed:,.0f} | {ratio:.1f} |")


if __name__ == "__main__":
    main(sys.argv[1:])
