"""`spec.json`: all that a program must know to use a model."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from dropnet.arrays import InputSize
from dropnet.errors import DropnetError
from dropnet.model.mask import GATE_THRESHOLD, Mask

FORMAT_VERSION = 3
THRESHOLD_SETS = ("f1", "accuracy", "balanced")
SUBJECTS = ("person", "face")
HIDDEN_MARKS = frozenset({"subjective", "unusable"})  # Tags leave such attributes out.
OPEN_TERMS = frozenset({"cc by 4.0", "apache-2.0"})  # They allow commercial use, with credit.
CROP_ATTRIBUTE = "is_crop"  # The output that says whether a picture is a crop at all.

Probability = Annotated[float, Meta(ge=0, le=1)]
Margin = Annotated[float, Meta(ge=0, le=2)]
FileName = Annotated[str, Meta(pattern=r"^\w[\w.-]*$")]
Subject = Literal["person", "face"]
StoredPrecision = Literal["fp32", "int8"]
Mark = Literal["subjective", "unreliable", "unusable"]
Document = TypeVar("Document")

MARK_MEANINGS: dict[Mark, str] = {
    "subjective": "its labels are the labellers' opinions",
    "unreliable": "it was often wrong on validation crops, or had too few labels there to tell",
    "unusable": "its tags were clearly more often wrong than right on validation crops",
}


class Vocabulary(Struct, frozen=True):
    """The attributes in output order, and the groups in which at most one is true."""

    attributes: Annotated[tuple[str, ...], Meta(min_length=1)]
    groups: dict[str, tuple[str, ...]]

    def __post_init__(self) -> None:
        if len(set(self.attributes)) < len(self.attributes):
            raise ValueError("an attribute is named twice")
        members = [name for group in self.groups.values() for name in group]
        if len(set(members)) < len(members) or not set(members) <= set(self.attributes):
            raise ValueError("each member of a group must be an attribute, and in no other group")

    def with_crop_attribute(self) -> "Vocabulary":
        return Vocabulary((*self.attributes, CROP_ATTRIBUTE), self.groups)

    def columns_of(self, names: Collection[str]) -> list[int]:
        return [column for column, name in enumerate(self.attributes) if name in names]

    def mask_for(self, needs_colour: Collection[str], gates: Mapping[str, Collection[str]]) -> Mask:
        behind = {self.attributes.index(gate): self.columns_of(own) for gate, own in gates.items()}
        return Mask(self.columns_of(needs_colour), behind)


class ModelFile(Struct, frozen=True):
    name: FileName
    sha256: str


class Parity(Struct, frozen=True, omit_defaults=True):
    """How one precision compared with its reference, at the worst of the batch sizes."""

    passed: bool
    reference: str
    crops: int
    batch_sizes: tuple[int, ...]
    max_score_difference: float | None  # None if a score was not a number
    agreement: dict[str, float] = {}  # percent of equal decisions, by threshold set
    points_lost: dict[str, float] = {}  # of each threshold set's own metric
    failure: str | None = None

    def summary(self) -> str:
        if not self.passed:
            return f"failed: {self.failure}"
        if not self.agreement:
            return f"scores within {self.max_score_difference:.1e} of {self.reference}"
        lost = max([0.0, *self.points_lost.values()])
        return f"{min(self.agreement.values()):.2f}% of decisions equal to {self.reference}" + (
            f", at most {lost:.2f} points lost" if self.points_lost else ""
        )


class DataSource(Struct, frozen=True, omit_defaults=True):
    name: str
    credit: str
    terms: str
    labelled_by: str = ""  # The model that made the labels. Empty where people did.


class Provenance(Struct, frozen=True):
    data: tuple[DataSource, ...]
    training_crops: int
    validation_crops: int
    backbone: str
    pretrained: bool
    loss: str
    epochs: int
    dropnet_version: str
    started_from: str = ""  # The model that was fine-tuned. Its data is among `data`.
    teacher: str = ""  # The backbone of the teacher that it was distilled from.
    unlabelled_crops: int = 0  # that only the teacher labelled
    # Of the pretrained weights, as timm states them. Empty if there were none.
    backbone_licence: str = ""
    teacher_licence: str = ""

    @property
    def has_seen_imagenet(self) -> bool:
        return self.pretrained and bool(re.search(r"in\d+k", self.backbone))

    def terms(self) -> str:
        terms = [f"{source.terms} ({source.name})." for source in self.data if source.terms]
        terms = terms or ["Set by whoever trained the model, and by their data's terms."]
        for part, licence in (
            ("backbone", self.backbone_licence),
            ("teacher", self.teacher_licence),
        ):
            if licence:
                terms.append(f"The licence of the {part}'s pretrained weights is {licence}.")
        return " ".join(terms)


class Adaptation(Struct, frozen=True):
    """One use of `calibrate` or `extend`. Its data's credit and terms are in the provenance."""

    model: str
    data: tuple[str, ...]
    crops: int
    attributes: tuple[str, ...]

    def summary(self) -> str:
        return (
            f"from {self.model}, on {self.crops:,} crops of {', '.join(self.data)}, "
            f"for {', '.join(self.attributes)}"
        )


class Target(Struct, frozen=True):
    """A floor under which an attribute's `f1` threshold was chosen."""

    metric: Literal["precision", "recall"]
    value: Probability
    reached: bool = True  # If not, the threshold is the one for the best F1 alone.

    def summary(self) -> str:
        return f"{self.metric} {100 * self.value:g}%" + ("" if self.reached else ", not reached")


class ModelSpec(Vocabulary, frozen=True):
    format_version: int
    input_size: InputSize
    thresholds: dict[str, dict[str, Probability]]  # set, then attribute
    files: dict[StoredPrecision, ModelFile]
    parity: dict[str, Parity]
    provenance: Provenance
    terms: str
    # The lowest and highest value to represent in 8 bits, by tensor of model.onnx.
    activation_ranges: dict[str, tuple[float, float]]
    recalibrations: tuple[Adaptation, ...] = ()  # the oldest first
    extensions: tuple[Adaptation, ...] = ()  # the same
    targets: dict[str, Target] = {}  # by attribute
    subject: Subject | None = None  # what a crop shows, if its trainer said so
    marks: dict[str, tuple[Mark, ...]] = {}  # by attribute
    weights: ModelFile | None = None  # PyTorch weights to fine-tune from
    classifier_layers: tuple[str, ...] = ()  # The modules in `weights` that give the logits.
    fingerprints: ModelFile | None = None  # of the crops that trained it, if the folder has them
    crop_attribute: str | None = None  # Below its threshold, a picture is withheld as no crop.
    crop_floor: Probability = 0  # So is a picture whose scores are all below this.
    photo_confidence: Probability | None = None  # The default --min-confidence in photographs.
    margin: Margin | None = None  # The default --margin.
    needs_colour: tuple[str, ...] = ()  # They score exactly 0 on crops without colour.
    gates: dict[str, tuple[str, ...]] = {}  # The attributes that score exactly 0 when each is shut.
    trim_padding: bool = False  # Whether plain bars around a crop are cut off before resizing.
    tags_per_positive: float | None = None  # The cap on predicted over true positives, under `f1`.
    equal_error_rate: tuple[str, ...] = ()  # Their `f1` thresholds treat both classes alike.
    min_thresholds: dict[str, Probability] = {}  # The least that a fit gives, under `f1`.
    max_thresholds: dict[str, Probability] = {}  # The most, likewise.

    def __post_init__(self) -> None:
        super().__post_init__()
        if "fp32" not in self.files:
            raise ValueError("it lists no fp32 file")
        for name in THRESHOLD_SETS:
            if set(self.thresholds.get(name, ())) != set(self.attributes):
                raise ValueError(f"the threshold set {name!r} needs one value for each attribute")
        for role, names in (
            ("it marks", self.marks),
            ("needs_colour names", self.needs_colour),
            ("equal_error_rate names", self.equal_error_rate),
            ("min_thresholds names", self.min_thresholds),
            ("max_thresholds names", self.max_thresholds),
            ("gates names", {*self.gates}.union(*self.gates.values())),
            ("crop_attribute is", [self.crop_attribute] if self.crop_attribute else []),
        ):
            if unknown := sorted(set(names) - set(self.attributes)):
                raise ValueError(f"{role} {unknown[0]!r}, which is no attribute")
        check_gates(self.gates, self.needs_colour)

    @property
    def is_large(self) -> bool:
        """Whether its network is SigLIP's tower, which is hundreds of times slower than ours."""
        return "siglip" in self.provenance.backbone

    def terms_in_brief(self) -> str:
        """One line. It allows commercial use only where all that went in is known to."""
        trained = self.provenance
        if re.search("non-commercial|research only", self.terms, re.IGNORECASE):
            return "For non-commercial research only."
        parts = [source.terms for source in trained.data] or [""]
        parts += [trained.backbone_licence] if trained.pretrained else []
        is_open = {part.lower() for part in parts} <= OPEN_TERMS and self.terms == trained.terms()
        if is_open and not (trained.has_seen_imagenet or trained.teacher):
            return "Commercial use is allowed, with the credits in its card."
        return "Its terms come from its trainer and its data, and are in its card."

    def marked(self, mark: Mark) -> tuple[str, ...]:
        return tuple(name for name in self.attributes if mark in self.marks.get(name, ()))

    def colour_columns(self) -> list[int]:
        return self.columns_of(self.needs_colour)

    def mask(self) -> Mask:
        return self.mask_for(self.needs_colour, self.gates)

    def when_unknown(self) -> dict[str, tuple[str, ...]]:
        """The attributes that may be unknown, by a phrase that says when."""
        cases = {"On a crop without colour": self.needs_colour}
        cases |= {f"When {gate} is below {GATE_THRESHOLD}": own for gate, own in self.gates.items()}
        return {when: names for when, names in cases.items() if names}

    def on_other_pictures(self) -> str:
        """Says what becomes of a picture that is not a crop."""
        if self.crop_floor:
            return (
                f"withheld as not_a_crop when every score is below {self.crop_floor:.2g}, or a "
                "higher floor if they are in landscape format"
            )
        if not self.crop_attribute:
            return "not rejected, so they get tags unless they are blank or tiny"
        return f"withheld as not_a_crop when {self.crop_attribute} is below its threshold"

    def sources(self, name: str) -> tuple[DataSource, ...]:
        """What a model made from this one inherits, with any terms that its owner wrote in."""
        if self.terms == self.provenance.terms():
            return self.provenance.data
        own = DataSource(f"the model {name}", "Its trainer", self.terms.strip().removesuffix("."))
        return (*self.provenance.data, own)


def check_gates(gates: Mapping[str, Collection[str]], needs_colour: Collection[str]) -> None:
    masked = {*needs_colour}.union(*gates.values())
    if both := sorted(masked & {*gates, CROP_ATTRIBUTE}):
        raise ValueError(f"{both[0]!r} is always known, so it cannot need a gate or colour")


class _Versioned(Struct):
    format_version: Annotated[int, Meta(ge=1)]


def read_document(path: Path, kind: type[Document], newest_version: int) -> Document:
    """Reads a JSON file that has a `format_version`, and refuses a newer or a damaged one."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > newest_version:
            raise DropnetError(
                f"{path} has format version {version}, and this dropnet reads up to "
                f"{newest_version}. Upgrade dropnet."
            )
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DropnetError(f"{path} is damaged: {error}. Restore it from a copy.") from error


def document_bytes(document: Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document), indent=2) + b"\n"
