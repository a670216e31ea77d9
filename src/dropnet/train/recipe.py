"""A recipe: all that decides a training run, apart from its data.

Each field is a key of the TOML file, and train/default.toml explains them all.
"""

import math
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from dropnet.arrays import InputSize
from dropnet.errors import DropnetError
from dropnet.files import read_text
from dropnet.model.spec import DataSource, Margin, Probability, Subject, check_gates

_RENAMED_KEYS = {"lessons": "distillation", "dusk": "low_light", "roughen": "sharpen"}
_EPOCHS = 6
_MIN_STEPS = 200

Positive = Annotated[float, Meta(gt=0, le=1e6)]
NotNegative = Annotated[float, Meta(ge=0, le=1e6)]
Fraction = Annotated[float, Meta(gt=0, lt=1)]
Count = Annotated[int, Meta(ge=0, le=10**9)]
LossName = Literal[
    "robust", "drop", "ce", "moon", "cost", "downsample", "oversample", "ghm", "gce", "scn"
]


class _Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the TOML file."""


class Loss(_Section, frozen=True):
    name: LossName = "robust"
    lam: Probability = 0.3
    beta: Probability = 1.0
    ramp_epochs: Positive | None = None  # None: the whole run
    drop_rate: Probability | None = None  # None: by each attribute's difficulty
    balance: Probability = 0.5  # for "robust"
    compare_people: bool = True
    set_priors: Probability = 0
    target: Fraction | Literal["source"] | dict[str, Fraction] = 0.5  # for "moon"
    q: Annotated[float, Meta(gt=0, le=1)] = 0.7  # for "gce"


class Optimiser(_Section, frozen=True):
    learning_rate: Positive | None = None  # None: by where the weights start
    # None: a tenth if a starting model's outputs are kept by distillation, and else 1
    backbone_share: Annotated[float, Meta(gt=0, le=1)] | None = None
    head_epochs: NotNegative = 0  # Linear probing: the backbone starts to learn after these.
    weight_decay: NotNegative = 0.05
    warmup_epochs: NotNegative = 0.5
    schedule: Literal["cosine", "steps"] = "cosine"
    steps: tuple[Positive, ...] = ()  # The epochs after which "steps" divides the rate by ten.
    average_epochs: NotNegative = 0.5
    keep_best: bool = True


class Augmentation(_Section, frozen=True):
    mirror: bool = True
    zoom: Annotated[float, Meta(ge=0, le=0.5)] = 0.12
    shift: Annotated[float, Meta(ge=0, le=0.5)] = 0.06
    rotation: Annotated[float, Meta(ge=0, le=180)] = 5
    reframe: Probability = 0
    letterbox: Probability = 0
    light: Annotated[float, Meta(ge=0, le=0.9)] = 0.15
    cast: Annotated[float, Meta(ge=0, le=0.2)] = 0
    degrade: Probability = 0
    sharpen: Probability = 0
    low_light: Probability = 0
    erase: Probability = 0.25
    noise: Probability = 0.15


class Distillation(_Section, frozen=True):
    labels: NotNegative = 1.0
    scores: NotNegative = 1.0
    features: NotNegative = 1.0
    unlabelled: Annotated[float, Meta(ge=0, le=16)] = 0.25  # crops for each labelled one
    views: Count = 0  # 0: one for each crop, and at least a few thousand
    batch_size: Count = 0  # 0: the labelled batch, and its unlabelled crops
    without: tuple[str, ...] = ()  # The attributes that the teacher must not teach.
    # These may change what a view shows, so only a teacher can label it.
    mixup: Probability = 0.1
    cutmix: Probability = 0.1
    recolour: Probability = 0
    truncate: Probability = 0
    greyscale: Probability = 0


class Recipe(_Section, frozen=True):
    about: str = ""  # For the model card.
    subject: Subject | None = None  # What --detect looks for. None: by the data sets
    subjective: tuple[str, ...] = ()  # The attributes whose labels are opinions.
    needs_colour: tuple[str, ...] = ()  # The attributes that a grey crop cannot show.
    gates: dict[str, tuple[str, ...]] = {}  # For each gate, the attributes that need it.
    trim_padding: bool = False
    photo_confidence: Probability | None = None  # None: the detector's own default
    margin: Margin | None = None
    credits: tuple[DataSource, ...] = ()  # For the pictures that come without labels.
    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    pretrained: bool = True
    weights_repository: str = ""  # Empty: the one that timm takes
    weights_file: str = ""  # In that repository. Empty: the one that timm takes
    activation: str = ""  # Empty: the backbone's own
    patch_size: Annotated[int, Meta(ge=0, le=64)] = 0  # For a vision transformer. 0: as it is
    frozen_until: str = ""  # The first of the backbone's modules that learns.
    standardise_features: bool = False
    start_from: str = ""  # A model to fine-tune, which then sets the backbone and the input size.
    keep_attributes: bool = True  # Those of the starting model that the data does not label.
    attributes: tuple[str, ...] = ()  # Empty: all that the data labels
    synthetic_negatives: bool = True  # They train `is_crop`, even without --others.
    input_size: InputSize | None = None  # None: by the shape of the crops
    epochs: Annotated[int, Meta(ge=0, le=100_000)] = 0  # 0: by the number of crops
    batch_size: Annotated[int, Meta(ge=2)] = 64
    by_person: Probability = 0
    by_set: Probability = 0
    bfloat16: bool = False  # On a CPU. A GPU uses it wherever it can.
    cuda_graph: bool = True
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.2
    validation_share: Fraction = 0.1
    tags_per_positive: Positive | None = None  # The most, under `f1`. None: no limit
    equal_error_rate: tuple[str, ...] = ()  # Their `f1` thresholds treat both classes alike.
    min_thresholds: dict[str, Probability] = {}  # under `f1`, by attribute
    max_thresholds: dict[str, Probability] = {}  # likewise
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    loss: Loss = Loss()
    optimiser: Optimiser = Optimiser()
    augmentation: Augmentation = Augmentation()
    teacher: "Recipe | None" = None
    teacher_run: str = ""  # A finished run folder or a model, in place of `teacher`.
    distillation: Distillation = Distillation()

    def __post_init__(self) -> None:
        check_gates(self.gates, self.needs_colour)
        if twice := [name for name, count in Counter(self.attributes).items() if count > 1]:
            raise ValueError(f"attributes names {twice[0]!r} twice")
        if self.teacher and (self.teacher.has_teacher or self.teacher.attributes):
            raise ValueError("a teacher has no teacher or attributes of its own")
        if self.start_from and self.standardise_features:
            raise ValueError("a fine-tuned model keeps its classifier, without standardisation")
        if self.teacher and self.teacher_run:
            raise ValueError("it has a [teacher] to train, and also a teacher's run. Keep one")

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher or self.teacher_run)

    def sized_for(self, crops: int) -> "Recipe":
        """Fills in the number of epochs. A few hundred crops need many, to make enough steps."""
        steps = max(crops // self.batch_size, 1)
        return replace(self, epochs=self.epochs or max(_EPOCHS, math.ceil(_MIN_STEPS / steps)))

    @property
    def learning_rate(self) -> float:
        return self.optimiser.learning_rate or (6e-4 if self.start_from else 8e-4)

    @property
    def backbone_share(self) -> float:
        return self.optimiser.backbone_share or 1

    @property
    def label_weight(self) -> float:
        return self.distillation.labels if self.has_teacher else 1

    @property
    def ramp_epochs(self) -> float:
        return self.loss.ramp_epochs or self.epochs


def read_recipe(
    path: Path | None,
    *,
    epochs: int | None = None,
    loss: str | None = None,
    backbone: str | None = None,
    start_from: str | None = None,
    teacher_run: str | None = None,
    drop_attributes: bool = False,
) -> Recipe:
    """The file's recipe, or the default one, with the command line's options laid over it."""
    fields = msgspec.to_builtins(_read(path) if path else Recipe())
    options = {"backbone": backbone, "start_from": start_from, "teacher_run": teacher_run}
    fields |= {key: value for key, value in options.items() if value}
    fields["epochs"] = fields["epochs"] if epochs is None else epochs
    fields["keep_attributes"] &= not drop_attributes
    fields["loss"]["name"] = loss or fields["loss"]["name"]
    if backbone and fields["start_from"]:
        raise DropnetError("A fine-tuned model keeps its backbone, so leave out --backbone.")
    if loss and loss not in (names := get_args(LossName)):
        raise DropnetError(f"There is no loss {loss!r}. Choose from: {', '.join(names)}.")
    try:
        return msgspec.convert(fields, Recipe)
    except msgspec.ValidationError as error:
        raise DropnetError(f"An option is not valid: {error}.") from error


def _read(path: Path) -> Recipe:
    text = read_text(path, "Save it as UTF-8. If it is data and no recipe, put it after --data.")
    try:
        return msgspec.convert(with_renamed_keys(msgspec.toml.decode(text)), Recipe)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        advice = "train/default.toml shows each setting."
        raise DropnetError(f"{path} is not a valid recipe: {error}. {advice}") from error


def with_renamed_keys(table: Any) -> Any:
    """Reads the keys of format 2. One beside its new name stays, and is then refused as unknown."""
    if not isinstance(table, dict):
        return table
    names = {old: new for old, new in _RENAMED_KEYS.items() if new not in table}
    # The keys of other tables may be the names of attributes.
    own = {key: with_renamed_keys(table[key]) for key in table.keys() & {"teacher", "augmentation"}}
    return {names.get(key, key): field for key, field in (table | own).items()}
