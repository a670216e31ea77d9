"""Reads what a column's heading says about it, before its cells are seen."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from dropnet.data.names import plain_name, snake_case

LEARN = "label:"
SKIP = "note:"
TAGS = "tags:"

# These lists are complete. A labelling tool's own columns are known by the tool (other_tools.py),
# and for any other heading the user has the prefixes above.
# The first words tell of the recording or the labelling, whatever else the heading holds.
_TELLING_WORDS = frozenset(
    {"camera", "cameras", "cam", "kamera", "caméra", "cámara", "time", "timestamp", "datetime"}
    | {"date", "note", "notes", "comment", "comments", "remark", "remarks", "annotator"}
    | {"labeller", "labeler", "reviewer"}
)
# These do so alone: `frame`, but not `frame colour`.
_BOOKKEEPING_WORDS = _TELLING_WORDS | (
    {"frame", "video", "clip", "sequence", "scene", "session", "batch", "fold", "source", "url"}
    | {"site", "location", "store", "zone", "channel", "sensor", "device", "day", "weekday"}
    | {"hour", "month", "year", "checked", "reviewed", "verified", "done", "status", "description"}
    | {"confidence", "score", "row", "index", "unnamed", "file", "filename", "path", "folder"}
    | {"camid", "cameraid", "dataset", "set", "no", "nr", "number"}
)
_FILLER_WORDS = frozenset({"id", "name", "of", "the", "image", "capture", "utc", "my"})


class Role(Enum):
    LABEL = auto()
    PERSON = auto()
    TRACK = auto()
    TAGS = auto()  # a list of attributes in each cell
    PERHAPS_PERSON = auto()
    SPLIT = auto()
    BOOKKEEPING = auto()
    PERHAPS_BOOKKEEPING = auto()  # `holding camera` if it holds yes and no, else `entrance camera`


_ID = "(id|no|nr|num|number|index|name)"
_PEOPLE = "customer|client|visitor|shopper|guest|user|member|employee|worker|patient|student"
_PEOPLE += "|participant|volunteer|actor|player|passenger"
_THINGS = frozenset({"image", "img", "photo", "box", "class", "category", "label", "task", "job"})
_ROLE_PATTERNS = {
    f"identity|pid|reid|(person|subject|identity|pedestrian|ped|individual){_ID}": Role.PERSON,
    f"track(let|er|ing)?{_ID}|track(let)?": Role.TRACK,
    "(global|object|obj|face)?id|person|subject|name|who": Role.PERHAPS_PERSON,
    "split|partition|subset": Role.SPLIT,
    "tags|labels|classes|attributes": Role.TAGS,
}


@dataclass(frozen=True)
class Heading:
    role: Role
    name: str
    group: str = ""
    forced: bool = False  # learned, whatever its name and cells suggest


def parse(text: str) -> Heading:
    if text.lower().startswith(LEARN) and (name := text[len(LEARN) :].strip()):
        return Heading(Role.LABEL, name, forced=True)
    if text.lower().startswith(TAGS) and (name := text[len(TAGS) :].strip()):
        return Heading(Role.TAGS, name, forced=True)
    if text.lower().startswith(SKIP):
        return Heading(Role.BOOKKEEPING, text)
    group, _, member = (part.strip() for part in text.partition("="))
    if plain_name(group) and plain_name(member):
        exact = parse(member) if member.lower().startswith(LEARN) else None
        name = exact.name if exact else member_name(group, member)
        return Heading(Role.LABEL, name, plain_name(group), forced=True)
    return Heading(_role(snake_case(text).split("_")), text)


def could_name_people(text: str) -> bool:
    """True of `customer`, `visit_id` and `badge no`, but not of `camera_id` or `labelled by`."""
    words = snake_case(text).split("_")
    if set(words) & (_BOOKKEEPING_WORDS | _THINGS) - {"no", "nr", "number"} or "by" in words:
        return False
    return bool(re.fullmatch(f"{_ID}|code|uu?id|({_PEOPLE})(id)?", words[-1]))


def member_name(group: str, category: str) -> str:
    return f"{plain_name(group)}_{plain_name(category)}"


def spell(name: str, group: str, *, forced: bool) -> str:
    """Returns the simplest heading that `parse` reads as this attribute."""
    if group:
        short = f"{group}={name.removeprefix(f'{group}_')}"
        return short if parse(short).name == name else f"{group}={LEARN}{name}"
    plain = name != "image" and parse(name) == Heading(Role.LABEL, name)
    return name if plain and not forced else LEARN + name


def _role(words: list[str]) -> Role:
    for pattern, role in _ROLE_PATTERNS.items():
        if re.fullmatch(pattern, "".join(words)):
            return role
    telling = {word for word in words if word not in _FILLER_WORDS and not word.isdigit()}
    if words[-1] in ("id", "by") or (telling and telling <= _BOOKKEEPING_WORDS):
        return Role.BOOKKEEPING
    return Role.PERHAPS_BOOKKEEPING if telling & _TELLING_WORDS else Role.LABEL
