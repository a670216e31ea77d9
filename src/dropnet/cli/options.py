"""Options that several commands share, and how a command's options are read."""

import dataclasses
import inspect
import sys
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand, TyperGroup, TyperOption

from dropnet.errors import DropnetError
from dropnet.scenes.addresses import without_passwords

MODEL_HELP = (
    "pedestrian, pedestrian-fast, pedestrian-large, pedestrian-open, face, face-open, "
    "or a model folder."
)

Model = Annotated[str, Option("--model", "-m", help=MODEL_HELP)]
Device = Annotated[str, Option(help="auto, cpu, cuda or tensorrt.")]
Precision = Annotated[
    str, Option(help="auto, fp32, fp16 or int8. auto takes the fastest that passed parity.")
]
ThresholdSet = Annotated[str, Option(help="The threshold set: f1, accuracy or balanced.")]
Overrides = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="One threshold. May be repeated.")
]

Cores = Annotated[int | None, Option(min=1, help="How many cores to use. Default: all.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]


class StrictCommand(TyperCommand):
    """Refuses a repeated option that takes one value, of which Typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            takes_one = isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
            if takes_one and count > 1:
                raise DropnetError(f"{option.opts[0]} takes one value, and is given {count} times.")
        return super().parse_args(ctx, args)


class Commands(TyperGroup):
    """Keeps a camera's password out of Typer's own errors, which quote the wrong argument."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:  # Typer's versions share no class of usage errors.
            if hasattr(error, "format_message") and hasattr(error, "message"):
                error.message = without_passwords(error.message, sys.argv[1:])
            raise


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Turns each parameter whose type is a dataclass into one option for each of its fields."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def run(**given: Any) -> None:
        built = {
            name: group(**{field: given.pop(field) for field in fields[name]})
            for name, group in groups.items()
        }
        command(**given, **built)

    flat = [
        option.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in parameters
        for option in fields.get(parameter.name, {"": parameter}).values()
    ]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {option.name: option.annotation for option in flat}
    return run
