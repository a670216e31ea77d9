"""The attributes to label, each described in words, from a prompts file and from options."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from dropnet.data.names import plain_name
from dropnet.errors import DropnetError, unknown_name
from dropnet.files import read_text
from dropnet.model.spec import CROP_ATTRIBUTE, Vocabulary

Part = Literal["whole", "head", "upper", "middle", "lower", "feet"]
# Each part of a crop is a horizontal band: its top and bottom, as fractions of the height.
BANDS: dict[Part, tuple[float, float]] = {
    "whole": (0, 1),
    "head": (0, 0.25),
    "upper": (0.125, 0.5625),
    "middle": (0.25, 0.75),
    "lower": (0.5, 1),
    "feet": (0.8125, 1),
}
_NAME = re.compile(r"\w([\w .-]*\w)?")
_Description = Annotated[str, Meta(pattern=r"[^\W_]")]
_Descriptions = _Description | Annotated[list[_Description], Meta(min_length=1)]


@dataclass(frozen=True)
class Prompt:
    yes: tuple[str, ...]  # descriptions of a crop that has the attribute
    no: tuple[str, ...] = ()  # of one that lacks it. Empty: a person in general
    part: Part | None = None  # None: chosen from the words
    common: bool = False  # whether most people have it


@dataclass(frozen=True)
class Prompts:
    vocabulary: Vocabulary
    by_attribute: dict[str, Prompt]
    exhaustive: frozenset[str] = frozenset()  # the groups in which exactly one member is true


class _Entry(Struct, forbid_unknown_fields=True):
    yes: _Descriptions
    no: _Descriptions | None = None
    part: Part | None = None
    common: bool = False


class _File(Struct, forbid_unknown_fields=True):
    attributes: dict[str, Any] = {}
    groups: dict[str, list[str]] = {}
    one_of: dict[str, list[str]] = {}


def read_prompts(
    file: str | None = None,
    attributes: Sequence[str] = (),
    groups: Sequence[str] = (),
    one_of: Sequence[str] = (),
) -> Prompts:
    """Joins a prompts file, or a shipped one's name, with options of the form NAME=VALUE.

    An option replaces the file's entry of the same name.
    """
    given = _read_file(file) if file else _File()
    given.attributes |= _by_name("--attribute", "NAME=WORDS", attributes)
    given.groups |= _members_by_name("--group", groups)
    given.one_of |= _members_by_name("--one-of", one_of)
    if not given.attributes:
        raise DropnetError(
            'Say what to label, as in --attribute "hi_vis=a person in a high-visibility vest", '
            "or with --prompts."
        )
    _check_names("attribute", list(given.attributes))
    _check_names("group", [*given.groups, *given.one_of])
    by_attribute = {name: _prompt(name, entry) for name, entry in given.attributes.items()}
    members = {name: tuple(group) for name, group in (given.groups | given.one_of).items()}
    _check_members(members, list(by_attribute))
    return Prompts(Vocabulary(tuple(by_attribute), members), by_attribute, frozenset(given.one_of))


def _read_file(name: str) -> _File:
    shipped = {path.stem: path for path in Path(__file__).parent.glob("*.toml")}
    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise DropnetError(f"There is no file {name}. Shipped prompts: {', '.join(shipped)}.")
    try:
        return msgspec.toml.decode(read_text(path), type=_File)
    except msgspec.DecodeError as error:
        raise DropnetError(
            f"{path} is no valid prompts file: {error}. It is TOML, with the tables [attributes], "
            "[groups] and [one_of]."
        ) from error


def _by_name(option: str, form: str, values: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for value in values:
        name, equals, rest = (piece.strip() for piece in value.partition("="))
        if not equals:
            raise DropnetError(f"{option} takes {form}, and got {value!r}.")
        if name in found:
            raise DropnetError(f"{option} names {name!r} twice.")
        found[name] = rest
    return found


def _members_by_name(option: str, values: Sequence[str]) -> dict[str, list[str]]:
    lists = _by_name(option, "NAME=ATTRIBUTE,ATTRIBUTE,...", values)
    return {name: [member.strip() for member in text.split(",")] for name, text in lists.items()}


def _prompt(name: str, given: object) -> Prompt:
    def several(descriptions: str | list[str] | None) -> tuple[str, ...]:
        return (descriptions,) if isinstance(descriptions, str) else tuple(descriptions or ())

    try:
        entry = msgspec.convert(given if isinstance(given, dict) else {"yes": given}, _Entry)
    except msgspec.ValidationError as error:
        raise DropnetError(
            f"The attribute {name!r} needs a description in words, or a table with yes and "
            f"optionally no, common and part ({', '.join(BANDS)}): {error}."
        ) from error
    return Prompt(several(entry.yes), several(entry.no), entry.part, entry.common)


def _check_names(kind: str, names: list[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if not _NAME.fullmatch(name) or not plain_name(name):
            raise DropnetError(f"{name!r} cannot name the {kind}. Use letters, digits and _.")
        if plain_name(name) == CROP_ATTRIBUTE:
            raise DropnetError(f"The name {CROP_ATTRIBUTE} is reserved. Choose another.")
        if plain_name(name) in seen:
            raise DropnetError(f"The {kind} {name!r} is named twice.")
        seen.add(plain_name(name))


def _check_members(groups: dict[str, tuple[str, ...]], attributes: list[str]) -> None:
    seen: set[str] = set()
    for group, members in groups.items():
        if len(members) < 2:
            raise DropnetError(f"The group {group!r} needs two attributes or more.")
        for name in members:
            if name not in attributes:
                raise unknown_name("attribute", name, attributes)
            if name in seen:
                raise DropnetError(f"{name!r} is listed twice. An attribute has at most one group.")
            seen.add(name)
