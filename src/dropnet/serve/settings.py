"""What an operator chooses. Each setting has an environment variable: DROPNET_ and its name."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from dropnet.errors import DropnetError

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=3600)]

MIN_KEY_LENGTH = 16


class Limits(Struct, frozen=True):
    # Of one request.
    max_bytes: Count = 32 * 2**20
    max_images: Count = 64
    max_boxes: Count = 256
    max_pixels: Count = 100_000_000
    head_seconds: Seconds = 10
    body_seconds: Seconds = 30
    # Of all requests together.
    max_connections: Count = 900  # Linux allows a process 1,024 open files by default.
    queue_requests: Count = 512
    queue_images: Count = 4096
    queue_pixels: Count = 1_000_000_000
    queue_bytes: Count = 256 * 2**20

    def __post_init__(self) -> None:
        for unit in ("bytes", "images", "pixels"):
            if getattr(self, f"queue_{unit}") < getattr(self, f"max_{unit}"):
                raise DropnetError(
                    f"{_variable(f'queue_{unit}')} must be at least {_variable(f'max_{unit}')}, "
                    "or the largest request would never fit."
                )


class Settings(Struct, frozen=True):
    models: tuple[str, ...] = ()  # None named means all the shipped ones.
    device: str = "auto"
    precision: str = "auto"
    threads: Count | None = None
    api_key: str = ""
    no_api_key: bool = False
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        if self.api_key and self.no_api_key:
            raise DropnetError("DROPNET_API_KEY is set and also turned off. Choose one.")
        if self.api_key and not re.fullmatch(rf"[!-~]{{{MIN_KEY_LENGTH},}}", self.api_key):
            raise DropnetError(
                f"DROPNET_API_KEY needs at least {MIN_KEY_LENGTH} ASCII characters and no spaces. "
                "Make one with: openssl rand -hex 24"
            )

    @classmethod
    def read(cls, environment: Mapping[str, str], **options: Any) -> "Settings":
        """Options that are not None win over the environment."""
        values = _from_variables(cls, environment, but=("models", "limits"))
        values["models"] = tuple(
            filter(None, environment.get("DROPNET_MODELS", "").split(os.pathsep))
        )
        values["limits"] = Limits(**_from_variables(Limits, environment))
        return cls(**values | {name: v for name, v in options.items() if v is not None})


def _variable(setting: str) -> str:
    return f"DROPNET_{setting.upper()}"


def _from_variables(
    kind: type[Struct], environment: Mapping[str, str], but: tuple[str, ...] = ()
) -> dict[str, Any]:
    values = {}
    for field in msgspec.structs.fields(kind):
        # A secret that was read from a file often ends in a newline.
        text = environment.get(_variable(field.name), "").strip()
        if text and field.name not in but:
            try:
                values[field.name] = msgspec.convert(text, field.type, strict=False)
            except msgspec.ValidationError as error:
                raise DropnetError(f"{_variable(field.name)} cannot be {text!r}: {error}") from None
    return values
