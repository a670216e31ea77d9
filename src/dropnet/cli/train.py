from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dropnet.cli.console import log, progress_bar
from dropnet.extras import needs_extra


def train(
    data: Annotated[
        list[Path], Option(help="A data set's folder, or a CSV label table. May be repeated.")
    ],
    out: Annotated[Path, Option(help="The run folder. A killed run in it is resumed.")],
    recipe: Annotated[Path | None, Argument(help="A TOML recipe.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Instead of the recipe's.")] = None,
    loss: Annotated[str | None, Option(help="drop, or ce for cross-entropy.")] = None,
    backbone: Annotated[str | None, Option(help="A model name from timm.")] = None,
) -> None:
    """Train a network, calibrate its scores and fit its thresholds."""
    from dropnet.train.recipe import read_recipe

    chosen = read_recipe(recipe, epochs=epochs, loss=loss, backbone=backbone)
    _keep_freed_memory()
    with needs_extra("train"):
        from dropnet.train import job
    with progress_bar() as progress:
        job.train(chosen, data, out, progress)
    log(f"Next: dropnet export {out} --out MODEL_DIR")


def _keep_freed_memory() -> None:
    """glibc returns each large activation to the kernel, and faults it in again a step later."""
    import ctypes
    import platform

    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
