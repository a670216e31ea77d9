"""The model card: a model folder's README.md."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from dropnet.model.spec import MARK_MEANINGS, DataSource, ModelSpec, Provenance
from dropnet.scoring.verdicts import VERDICT_RULE, Verdict

CARD_FILE = "README.md"
MEASURED_HEADING = "## Measured on test sets"  # Its part holds for these weights alone.

_CAUTION = "The scores describe appearance. They are no ground for decisions about a person."
WITHOUT_VNNI = (
    "In your own ONNX Runtime session on an x86 CPU without VNNI, the INT8 file gives wrong scores "
    'unless you call `options.add_session_config_entry("session.x64quantprecision", "1")`. '
    "dropnet does that by itself, and `model.onnx` needs nothing."
)
_LOSS_TITLES = {
    "drop": "the drop loss",
    "robust": "the drop loss and noise-corrected soft labels",
    "ce": "cross-entropy",
}


def model_card(
    name: str, about: str, verdicts: Sequence[Verdict], method: str, spec: ModelSpec
) -> str:
    """Writes the card. `method` says on which crops the verdicts were measured."""
    size, subject = spec.input_size, spec.subject
    sections = [
        f"# {markdown_text(name)}",
        about.strip(),
        _CAUTION,
        "## Terms",
        f"The weights: {markdown_text(spec.terms)}",
        _pretraining(spec.provenance),
        "## Pictures",
        (f"It takes a crop of one {subject}. " if subject else "")
        + f"Other pictures are {spec.on_other_pictures()}.",
        *(
            f"{markdown_text(when)}, these are unknown, and the graphs score them exactly 0: "
            f"{_names(names)}."
            for when, names in spec.when_unknown().items()
        ),
        "## Training",
        _training(spec.provenance),
        _distillation(spec.provenance),
        *(f"It was extended {markdown_text(step.summary())}." for step in spec.extensions),
        *(f"It was recalibrated {markdown_text(step.summary())}." for step in spec.recalibrations),
        markdown_table(["Data", "Credit"], map(_credit, spec.provenance.data)),
        "## Files",
        f"Each takes `uint8 [N, {size.height}, {size.width}, 3]` RGB crops, and returns "
        f"`[N, {len(spec.attributes)}]` probabilities in the order of the table below.",
        files_table(spec),
        spec.weights and f"`{spec.weights.name}` holds the weights for `dropnet train --from`.",
        "## Attributes",
        f"{method} Each metric is under its own threshold set. {VERDICT_RULE} A dash marks an "
        "attribute that was not measured there.",
        any(source.labelled_by for source in spec.provenance.data)
        and "Where the labels were model-labelled, these figures are agreement with the labelling "
        "model, and not accuracy.",
        markdown_table(
            ["Attribute", "People with it", "Balanced accuracy", "F1", "Verdict", "Marks"],
            _attribute_rows(spec, verdicts),
        ),
        "\n".join(f"- {mark}: {why}." for mark, why in MARK_MEANINGS.items() if spec.marked(mark)),
    ]
    if spec.targets:
        aims = [[markdown_text(name), target.summary()] for name, target in spec.targets.items()]
        sections += [
            "These attributes' `f1` thresholds were moved as far as a target needed.",
            markdown_table(["Attribute", "Target"], aims),
        ]
    return "\n\n".join(text for text in sections if isinstance(text, str) and text) + "\n"


def files_table(spec: ModelSpec) -> str:
    rows = [[f"`{file.name}`", spec.parity[key].summary()] for key, file in spec.files.items()]
    return markdown_table(["File", "Parity"], rows)


def about_in(folder: Path) -> str:
    """What the model's trainer wrote under the title of its card, if the folder has one."""
    if not (folder / CARD_FILE).is_file():
        return ""
    card = (folder / CARD_FILE).read_text("utf-8-sig", "replace")
    opening = card.partition("\n## Terms")[0].partition(f"\n{MEASURED_HEADING}")[0]
    return re.sub(r"\A# .*", "", opening).replace(_CAUTION, "").strip()


def _pretraining(trained: Provenance) -> str:
    if not trained.pretrained:
        return ""
    text = (
        f"The backbone, `{trained.backbone}`, started from timm's pretrained weights. Their "
        "licence applies too, and so may the terms of the data that they were pretrained on."
    )
    if trained.has_seen_imagenet:
        text += " That data includes ImageNet, which is offered for non-commercial research only."
    return text


def _training(trained: Provenance) -> str:
    start = "from pretrained weights" if trained.pretrained else "from random weights"
    if trained.started_from:
        start = f"fine-tuned from the model {markdown_text(trained.started_from)}"
    loss = _LOSS_TITLES.get(trained.loss, f"the {markdown_text(trained.loss)} loss")
    length = f"for {trained.epochs} epochs" if trained.epochs else "to convergence"
    return (
        f"`{trained.backbone}`, {start}, {length} with {loss}. "
        f"{trained.training_crops:,} crops trained it, and {trained.validation_crops:,} others "
        "calibrated its scores (Platt scaling) and fitted its thresholds."
    )


def _distillation(trained: Provenance) -> str:
    if not trained.teacher:
        return ""
    text = f"It is the student of a teacher, `{trained.teacher}`, by knowledge distillation."
    if trained.unlabelled_crops:
        text += (
            f" {trained.unlabelled_crops:,} more crops were model-labelled: their only labels were "
            "the teacher's scores (pseudo-labels)."
        )
    return text


def _credit(source: DataSource) -> list[str]:
    labeller = source.labelled_by and f"model-labelled by {source.labelled_by}"
    return [
        markdown_text(source.name),
        markdown_text("; ".join(filter(None, (source.credit, labeller)))),
    ]


def _attribute_rows(spec: ModelSpec, verdicts: Sequence[Verdict]) -> list[list[str]]:
    figures = {
        v.attribute: [f"{v.positive_people:,}", str(v.balanced), str(v.f1), v.kind]
        for v in verdicts
    }
    return [
        [markdown_text(name), *figures.get(name, "----"), ", ".join(spec.marks.get(name, ()))]
        for name in spec.attributes
    ]


def _names(names: Iterable[str]) -> str:
    return ", ".join(map(markdown_text, names))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def markdown_text(name: str) -> str:
    """Keeps a user's name from being read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(name.split()))
