"""Opens a model for the commands that vouch for it, or make something of it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dropnet.model_folder import ModelFolder


def verified_model(model: str) -> "ModelFolder":
    """Opens a model, and checks that every file has its hash and that the graph fits the spec."""
    from dropnet.tagger import Tagger

    folder = Tagger(model, device="cpu", precision="fp32").model
    for precision in folder.precisions:
        folder.graph(precision)
    if weights := folder.spec.weights:
        folder.read(weights)
    if (file := folder.spec.fingerprints) and (folder.path / file.name).exists():
        folder.read(file)
    return folder
