"""A recipe: all that decides a training run, apart from its data."""

import math
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from dropnet.errors import DropnetError
from dropnet.spec import InputSize, Probability

_EPOCHS = 10
_LEAST_STEPS = 200

Positive = Annotated[float, Meta(gt=0, le=1e6)]
NotNegative = Annotated[float, Meta(ge=0, le=1e6)]


class _Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Loss(_Section, frozen=True):
    name: Literal["drop", "ce"] = "drop"
    lam: Probability = 0.3
    beta: Probability = 1.0
    ramp_epochs: Positive | None = None  # None: the whole run


class Optimiser(_Section, frozen=True):
    learning_rate: Positive = 6e-4
    weight_decay: NotNegative = 0.05
    warmup_epochs: NotNegative = 1
    schedule: Literal["cosine", "steps"] = "cosine"
    steps: tuple[Positive, ...] = ()  # The epochs after which "steps" divides the rate by ten.


class Augmentation(_Section, frozen=True):
    mirror: bool = True
    zoom: Annotated[float, Meta(ge=0, le=0.5)] = 0.12
    shift: Annotated[float, Meta(ge=0, le=0.5)] = 0.06
    rotation: Annotated[float, Meta(ge=0, le=180)] = 5
    light: Annotated[float, Meta(ge=0, le=0.9)] = 0.15
    erase: Probability = 0.25
    noise: Probability = 0.15


class Recipe(_Section, frozen=True):
    about: str = ""  # For the model card.
    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    pretrained: bool = True
    input_size: InputSize | None = None  # None: by the shape of the crops
    epochs: Annotated[int, Meta(ge=0, le=100_000)] = 0  # 0: by the number of crops
    batch_size: Annotated[int, Meta(ge=2)] = 64
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.2
    validation_share: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    loss: Loss = Loss()
    optimiser: Optimiser = Optimiser()
    augmentation: Augmentation = Augmentation()

    def sized_for(self, crops: int) -> "Recipe":
        """With a number of epochs. A few hundred crops need many, to make enough steps."""
        steps = max(crops // self.batch_size, 1)
        return replace(self, epochs=self.epochs or max(_EPOCHS, math.ceil(_LEAST_STEPS / steps)))

    @property
    def ramp_epochs(self) -> float:
        return self.loss.ramp_epochs or self.epochs


def read_recipe(
    path: Path | None,
    *,
    epochs: int | None = None,
    loss: str | None = None,
    backbone: str | None = None,
) -> Recipe:
    """The file's recipe, or the default one, with the command line's options laid over it."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path else ""
        recipe = msgspec.toml.decode(text, type=Recipe)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DropnetError(f"{path} is not a valid recipe: {error}.") from error
    fields = msgspec.to_builtins(recipe)
    fields["epochs"] = recipe.epochs if epochs is None else epochs
    fields["backbone"] = backbone or recipe.backbone
    fields["loss"]["name"] = loss or recipe.loss.name
    try:
        return msgspec.convert(fields, Recipe)
    except msgspec.ValidationError as error:
        raise DropnetError(f"An option is not valid: {error}.") from error
