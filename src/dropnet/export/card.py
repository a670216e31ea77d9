"""The model card: a model folder's README.md."""

import re
from collections.abc import Mapping
from pathlib import Path

from dropnet.metrics import METRIC_TITLES, Confusion, percent_text
from dropnet.spec import ModelSpec

CARD_FILE = "README.md"

_CAUTION = "The scores describe appearance. They are no ground for decisions about a person."
_LOSS_TITLES = {"drop": "the drop loss", "ce": "cross-entropy"}


def model_card(
    name: str, about: str, spec: ModelSpec, counts: Mapping[str, Confusion], crops: int
) -> str:
    """`counts` are by threshold set, on so many `crops`."""
    trained, size = spec.provenance, spec.input_size
    start = "from its pretrained weights from timm" if trained.pretrained else "from random weights"
    if trained.started_from:
        start = f"fine-tuned from the model {_text(trained.started_from)}"
    loss = _LOSS_TITLES.get(trained.loss, f"the {_text(trained.loss)} loss")
    sections = [
        f"# {_text(name)}",
        about.strip(),
        _CAUTION,
        "## Terms",
        f"The weights: {_text(spec.terms)}",
        "## Training",
        f"`{trained.backbone}`, {start}, for {trained.epochs} epochs with {loss}. "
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
        f"{_method(spec, crops)} A dash marks an attribute with no positive or no "
        "negative label there.",
        _table(["Attribute", "Positives", *METRIC_TITLES.values()], _figures(spec, counts)),
    ]
    if spec.targets:
        aims = [[_text(name), target.summary()] for name, target in spec.targets.items()]
        sections += [
            "These attributes' `f1` thresholds were moved as far as a target needed.",
            _table(["Attribute", "Target"], aims),
        ]
    return "\n\n".join(filter(None, sections)) + "\n"


def about_in(folder: Path) -> str:
    """What the model's trainer wrote under the title of its card, if the folder has one."""
    if not (folder / CARD_FILE).is_file():
        return ""
    opening = (folder / CARD_FILE).read_text("utf-8-sig", "replace").partition("\n## Terms")[0]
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


def _figures(spec: ModelSpec, counts: Mapping[str, Confusion]) -> list[list[str]]:
    columns = [[*counts[key].metric(key), counts[key].mean(key)] for key in METRIC_TITLES]
    names = [*map(_text, spec.attributes), "**Mean**"]
    positives = [*(f"{count:,.0f}" for count in counts["f1"].positives), ""]
    return [
        [name, count, *(percent_text(value, decimals=1) for value in values)]
        for name, count, *values in zip(names, positives, *columns, strict=True)
    ]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _text(name: str) -> str:
    """Keeps a user's name from being read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(name.split()))
