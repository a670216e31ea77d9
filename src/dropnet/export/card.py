"""The model card: a model folder's README.md."""

import re

from dropnet.evaluation import Evaluation
from dropnet.metrics import METRIC_TITLES, percent_text
from dropnet.spec import ModelSpec

_CAUTION = "The scores describe appearance. They are no ground for decisions about a person."
_LOSS_TITLES = {"drop": "the drop loss", "ce": "cross-entropy"}


def model_card(name: str, about: str, spec: ModelSpec, validation: Evaluation) -> str:
    trained, size = spec.provenance, spec.input_size
    start = "its pretrained weights from timm" if trained.pretrained else "random weights"
    if trained.started_from:
        start = f"the model {_text(trained.started_from)} (fine-tuned)"
    loss = _LOSS_TITLES.get(trained.loss, f"the {_text(trained.loss)} loss")
    sections = [
        f"# {_text(name)}",
        about.strip(),
        _CAUTION,
        "## Terms",
        f"The weights: {_text(spec.terms)}",
        "## Training",
        f"`{trained.backbone}`, from {start}, for {trained.epochs} epochs with {loss}. "
        f"{trained.training_crops:,} crops trained it, and {trained.validation_crops:,} others "
        "calibrated its scores and fitted its thresholds.",
        *(f"Then it was recalibrated {_text(step.summary())}." for step in spec.recalibrations),
        _table(["Data", "Credit"], [[_text(s.name), _text(s.credit)] for s in trained.data]),
        "## Files",
        f"Each takes `uint8 [N, {size.height}, {size.width}, 3]` RGB crops, and returns "
        f"`[N, {len(spec.attributes)}]` probabilities in the order of the table below.",
        _table(
            ["File", "Parity"],
            [[f"`{file.name}`", spec.parity[key].summary()] for key, file in spec.files.items()],
        ),
        "## Attributes",
        f"{_method(spec, validation.crops)} A dash marks an attribute with no positive or no "
        "negative label there.",
        _table(["Attribute", "Positives", *METRIC_TITLES.values()], _figures(validation)),
    ]
    if spec.targets:
        aims = [[_text(name), target.summary()] for name, target in spec.targets.items()]
        sections += [
            "These attributes' `f1` thresholds were moved as far as a target needed.",
            _table(["Attribute", "Target"], aims),
        ]
    return "\n\n".join(filter(None, sections)) + "\n"


def about_in(card: str) -> str:
    """What the model's trainer wrote under the title."""
    opening = card.partition("\n## Terms")[0]
    return re.sub(r"\A# .*", "", opening).replace(_CAUTION, "").strip()


def _method(spec: ModelSpec, crops: int) -> str:
    if spec.recalibrations:
        return (
            f"Figures of `model.onnx` on the {crops:,} crops of its last recalibration, each under "
            "its own threshold set. They are cross-validated by person."
        )
    return (
        f"Figures of `model.onnx` on {crops:,} validation crops, each under its own threshold set. "
        "The thresholds were fitted on these crops, so measure on your own with `dropnet eval`."
    )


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
