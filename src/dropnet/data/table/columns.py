"""Brings the cells of a table's column to one spelling: yes, no, unknown, or another value."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dropnet.data.names import plain_name
from dropnet.data.table import headings
from dropnet.data.table.headings import Heading, Role
from dropnet.errors import DropnetError
from dropnet.formats.tables import NO_VALUE, names_somebody

# These lists are complete. Any other word among yes and no is refused, with its row and column.
_UNKNOWN = NO_VALUE | {"?", "unknown", "unsure", "unclear"}
_UNKNOWN_PHRASE = re.compile(
    r"not_(known|sure|clear|applicable|available|labell?ed|specified)|no_(idea|data)|n\.a"
    r"|un(certain|defined|determined|labell?ed|specified)|unbekannt|inconnue?|desconocid[oa]"
    r"|(can|can_?no|could_no|couldn|do_no|don)\W?t_(tell|see|say|know)|\?+"
)
_UNSEEN = re.compile(
    r"(not_|non_?|in)visible|not_seen|occluded|obscured|hidden|out_of_(frame|view)"
)
_VISIBILITY = re.compile(r"visib|occlu")
_GENDER = re.compile(r"gender|sex|geschlecht|genre|g[eé]nero")
# A spreadsheet writes TRUE and FALSE in its user's language.
YES = frozenset({"1", "+1", "yes", "y", "true", "ja", "oui", "sí", "wahr", "vrai", "verdadero"})
NO = frozenset({"0", "-1", "no", "n", "false", "none", "nein", "non", "falsch", "faux", "falso"})
_ZERO_DECIMALS = re.compile(r"^([+-]?\d+)([.,]0+)?([eE]\+0+)?$")  # 1.0, or NumPy's 1.00e+00
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*"|'[^']*')( ?:)?""")
_INVISIBLE = re.compile("[\0\u200b\ufeff]")  # Exports and pasted text leave these in cells.


@dataclass(frozen=True)
class Column:
    table: Path
    title: str
    rows: list[int]
    cells: list[str]
    unit: str = "row"  # what `rows` counts

    @cached_property
    def heading(self) -> Heading:
        return headings.parse(self.title)

    @cached_property
    def values(self) -> list[str]:
        """The cells in one spelling, with "" for unknown."""
        spellings = {cell: cell_value(cell) for cell in set(self.cells)}
        values = [spellings[cell] for cell in self.cells]
        meant = _meanings(self.heading, Counter(filter(None, values)))
        return [meant.get(value, value) for value in values]

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(filter(None, self.values))

    @property
    def is_yes_or_no(self) -> bool:
        return self.counts.keys() <= YES | NO

    @cached_property
    def identities(self) -> list[str]:
        """Empty where a cell names nobody, as a tracker's -1 does."""
        known = {value for value in self.counts if names_somebody(value)}
        pairs = zip(self.cells, self.values, strict=True)
        return [_identity(cell) if value in known else "" for cell, value in pairs]

    @property
    def repeats_an_identity(self) -> bool:
        named = [identity.lower() for identity in self.identities if identity]
        return not self.is_yes_or_no and len(set(named)) < len(named)

    def place(self, index: int) -> str:
        return f"{self.unit} {self.rows[index]}, column {self.title!r}"

    def error(self, values: Collection[str], problem: str) -> DropnetError:
        """Points at the first cell with one of these values."""
        index = next(index for index, value in enumerate(self.values) if value in values)
        return DropnetError(f"{self.table}, {self.place(index)}: {self.cells[index]!r} {problem}")


def says_yes_or_no(cell: str) -> bool:
    return cell_value(cell) in YES | NO | {"t", "f"}


def is_label(cell: str) -> bool:
    """Yes, no or unknown."""
    return says_yes_or_no(cell) or not cell_value(cell)


def cell_value(cell: str) -> str:
    """Returns a cell in one spelling, or "" if it says that the label is unknown."""
    if (items := listed_items(cell)) is not None and len(items) < 2:
        cell = items[0] if items else "none"
    text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", cell))
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    value = _ZERO_DECIMALS.sub(r"\1", re.sub(r"(?<=\w)\.$", "", text))
    return "" if value in _UNKNOWN or _UNKNOWN_PHRASE.fullmatch(plain_name(value)) else value


def listed_items(cell: str) -> list[str] | None:
    """Returns the items of a list as JSON, Python or Label Studio write it, and else None."""
    if cell[:1] + cell[-1:] not in ("[]", "{}", "()"):
        return None
    if not (quoted := _QUOTED.findall(cell)):
        return [item.strip() for item in cell[1:-1].split(",") if item.strip()]
    if any(is_key and text[1:-1] not in ("choices", "taxonomy") for text, is_key in quoted):
        return None
    return [_unquoted(text) for text, is_key in quoted if not is_key]


def _unquoted(text: str) -> str:
    with suppress(ValueError):
        return str(json.loads(text))
    return text[1:-1]


def _meanings(heading: Heading, counts: Counter[str]) -> dict[str, str]:
    """Returns the meanings of the values that depend on the rest of their column."""
    if heading.role is Role.SPLIT:
        return {}
    title = plain_name(heading.name)
    unseen = {value for value in counts if _UNSEEN.fullmatch(plain_name(value))}
    rest = counts.keys() - unseen
    # Beside `visible`, `occluded` is a category. Beside colours, it is a colour that nobody saw.
    about_visibility = any(map(_VISIBILITY.search, (title, *rest)))
    meanings = {} if about_visibility else dict.fromkeys(unseen, "")
    # Beside another word for no, or beside True, `None` is Python's missing value.
    if "none" in rest and rest <= YES | NO and rest & ((NO - {"none"}) | {"true"}):
        meanings["none"] = ""
    letters = rest & {"t", "f"}
    alone = rest == letters or ("t" in letters and rest - letters <= YES | NO)
    with_strays = len(letters) == 2 and 2 * (counts["t"] + counts["f"]) > counts.total()
    female = "t" not in letters and _GENDER.search(title)
    if not female and (alone or (with_strays and not heading.forced and "m" not in rest)):
        meanings |= {"t": "true", "f": "false"}
    return meanings


def _identity(cell: str) -> str:
    return _ZERO_DECIMALS.sub(r"\1", _INVISIBLE.sub("", cell))
