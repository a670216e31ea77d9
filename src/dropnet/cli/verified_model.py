"""Opens a model for the commands that vouch for it, or make something of it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dropnet.model_folder import ModelFolder


def verified_model(model: str) -> "ModelFolder":
    from dropnet.model_folder import ModelFolder

    verify(folder := ModelFolder.open(model))
    return folder


def verify(folder: "ModelFolder") -> None:
    """Checks that every file has its hash and that the graph fits the spec."""
    from dropnet.model.thresholds import DecisionRule
    from dropnet.pipeline import Pipeline
    from dropnet.runners import open_runner

    rule = DecisionRule.choose(folder.spec, "f1")
    Pipeline(folder, rule, open_runner(folder, "cpu", "fp32")).check()
    for precision in folder.precisions:
        folder.graph(precision)
    if weights := folder.spec.weights:
        folder.read(weights)
    if (file := folder.spec.fingerprints) and (folder.path / file.name).exists():
        folder.read(file)
