"""The model card: a model folder's README.md."""

import re

from dropnet.evaluation import Evaluation
from dropnet.metrics import METRIC_TITLES, percent_text
from dropnet.spec import ModelSpec, Provenance


def weights_terms(provenance: Provenance) -> str:
    restricted = [f"{source.terms} ({source.name})." for source in provenance.data if source.terms]
    return " ".join(restricted) or "Set by whoever trained the model, and by their data's terms."


def model_card(name: str, about: str, spec: ModelSpec, validation: Evaluation) -> str:
    trained, size = spec.provenance, spec.input_size
    start = "its pretrained weights from timm" if trained.pretrained else "random weights"
    loss = {"drop": "the drop loss", "ce": "cross-entropy"}[trained.loss]
    sections = [
        f"# {_text(name)}",
        about.strip(),
        "The scores describe appearance. They are no ground for decisions about a person.",
        "## Terms",
        f"The weights: {_text(spec.terms)}",
        "## Training",
        f"`{trained.backbone}`, from {start}, for {trained.epochs} epochs with {loss}. "
        f"{trained.training_crops:,} crops trained it, and {trained.validation_crops:,} others "
        "calibrated its scores and fitted its thresholds.",
        _table(["Data", "Credit"], [[_text(s.name), _text(s.credit)] for s in trained.data]),
        "## Files",
        f"Each takes `uint8 [N, {size.height}, {size.width}, 3]` RGB crops, and returns "
        f"`[N, {len(spec.attributes)}]` probabilities in the order of the table below.",
        _table(
            ["File", "Parity"],
            [[f"`{file.name}`", spec.parity[key].summary()] for key, file in spec.files.items()],
        ),
        "## Attributes",
        f"Figures of `model.onnx` on {validation.crops:,} validation crops, each under its own "
        "threshold set. The thresholds were fitted on these crops, so measure on your own with "
        "`dropnet eval`. A dash marks an attribute with no positive or no negative label there.",
        _table(["Attribute", "Positives", *METRIC_TITLES.values()], _figures(validation)),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _figures(validation: Evaluation) -> list[list[str]]:
    def own(by_set: dict[str, dict[str, float]]) -> list[str]:
        return [percent_text(by_set[metric][metric], decimals=1) for metric in METRIC_TITLES]

    rows = [
        [_text(name), f"{validation.positives[name]:,}", *own(by_set)]
        for name, by_set in validation.by_attribute.items()
    ]
    return [*rows, ["**Mean**", "", *own(validation.means)]]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _text(name: str) -> str:
    """Keeps a user's name from being read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(name.split()))
