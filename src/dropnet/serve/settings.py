"""What an operator chooses. Each setting has an environment variable: DROPNET_ and its name."""

import os
import re
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from dropnet.errors import DropnetError

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=3600)]

MIN_KEY_LENGTH = 16
_ORIGIN = re.compile(r"[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:]+\])(:\d+)?", re.ASCII)


class Limits(Struct, frozen=True):
    # Of one request.
    max_bytes: Count = 32 * 2**20
    max_images: Count = 64
    max_boxes: Count = 256
    max_pixels: Count = 100_000_000
    head_seconds: Seconds = 10
    body_seconds: Seconds = 30
    request_seconds: Seconds | None = None
    # Of all requests together.
    max_connections: Count = 900  # Linux allows a process 1,024 open files by default.
    queue_requests: Count = 512
    queue_images: Count = 4096
    queue_pixels: Count = 1_000_000_000
    queue_bytes: Count = 256 * 2**20

    @property
    def deadline(self) -> float:
        """Seconds from a request's headers to its results."""
        return self.request_seconds or self.body_seconds + 25

    def __post_init__(self) -> None:
        if self.deadline < self.body_seconds:
            raise DropnetError("DROPNET_REQUEST_SECONDS must be at least DROPNET_BODY_SECONDS.")
        for unit in ("bytes", "images", "pixels"):
            if getattr(self, f"queue_{unit}") < getattr(self, f"max_{unit}"):
                raise DropnetError(
                    f"{_variable(f'queue_{unit}')} must be at least {_variable(f'max_{unit}')}, "
                    "or the largest request would never fit."
                )


class Settings(Struct, frozen=True):
    models: tuple[str, ...] = ()  # None named means all the small shipped ones.
    device: str = "auto"
    precision: str = "auto"
    threads: Count | None = None
    detect: bool = False
    detectors: tuple[str, ...] = ()
    subject: str | None = None  # what to detect, for a model that does not say
    api_keys: tuple[str, ...] = ()
    no_api_key: bool = False
    cors_origins: tuple[str, ...] = ()
    request_log: bool = True
    trace_rate: float | None = None  # the fraction of requests that are traced; None for no traces
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        if self.api_keys and self.no_api_key:
            raise DropnetError("An API key is set and also turned off. Choose one.")
        if not all(re.fullmatch(rf"[!-~]{{{MIN_KEY_LENGTH},}}", key) for key in self.api_keys):
            raise DropnetError(
                f"Each key in DROPNET_API_KEY and DROPNET_API_KEYS needs at least {MIN_KEY_LENGTH} "
                "ASCII characters and no spaces. Make one with: openssl rand -hex 24"
            )
        for origin in self.cors_origins:
            if not _ORIGIN.fullmatch(origin):
                raise DropnetError(
                    f"{origin!r} is no CORS origin. Write a scheme and a host, with no path or "
                    "wildcard, like https://shop.example or http://localhost:5173."
                )

    @classmethod
    def read(cls, environment: Mapping[str, str], **options: Any) -> "Settings":
        """Reads the environment's variables. Options that are not None win over them."""

        def split(setting: str, separator: str = r"[\s,]") -> tuple[str, ...]:
            return tuple(filter(None, re.split(separator, environment.get(_variable(setting), ""))))

        first_key = environment.get("DROPNET_API_KEY", "").strip()  # It may hold commas.
        values: dict[str, Any] = {
            "models": split("models", os.pathsep),
            "detectors": split("detectors", os.pathsep),
            "api_keys": (*filter(None, [first_key]), *split("api_keys")),
            "cors_origins": split("cors_origins"),
            "trace_rate": _trace_rate(environment),
            "limits": Limits(**_from_variables(Limits, environment)),
        }
        values |= _from_variables(cls, environment, but=values)
        values |= {name: value for name, value in options.items() if value is not None}
        values["cors_origins"] = tuple(map(_as_browsers_send, values["cors_origins"]))
        return cls(**values)


def _variable(setting: str) -> str:
    return f"DROPNET_{setting.upper()}"


def _as_browsers_send(origin: str) -> str:
    """An origin in lower case, with no closing slash and no default port."""
    origin = origin.lower().removesuffix("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _trace_rate(environment: Mapping[str, str]) -> float | None:
    """Reads OpenTelemetry's standard variables. Naming a collector turns traces on."""

    def otlp(name: str) -> str | None:
        prefix = "OTEL_EXPORTER_OTLP"
        return environment.get(f"{prefix}_TRACES_{name}") or environment.get(f"{prefix}_{name}")

    if not otlp("ENDPOINT") or environment.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    if otlp("PROTOCOL") not in (None, "http/protobuf"):
        raise DropnetError(
            "Traces are sent as OTLP over HTTP. Name the collector's HTTP port (usually 4318) and "
            "set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, or set OTEL_TRACES_EXPORTER=none."
        )
    text = environment.get("OTEL_TRACES_SAMPLER_ARG") or "1"
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise DropnetError(f"OTEL_TRACES_SAMPLER_ARG must be a fraction from 0 to 1, not {text!r}.")


def _from_variables(
    kind: type[Struct], environment: Mapping[str, str], but: Container[str] = ()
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
