"""Turns a column into attributes: one of yes and no, a group of categories, or a set of tags."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dropnet.arrays import Labels
from dropnet.data.names import plain_name
from dropnet.data.table import headings
from dropnet.data.table.columns import NO, YES, Column, listed_items
from dropnet.data.table.headings import LEARN, SKIP, TAGS, Role
from dropnet.errors import DropnetError
from dropnet.formats.box_files.listed import is_image_name

NEGATIONS = ("no", "not", "non", "without")
_MOST_CATEGORIES = 30
_MOST_ATTRIBUTES = 300  # from one column
_NUMBER = re.compile(r"[+-]?\d[\d.,]*(e[+-]?\d+)?( ?(%|[cm]?m|kg|px))?")
_DATE_OR_TIME = re.compile(
    r"\d[-/.]\w+[-/.]\d|\d:\d\d"
    r"|\b\d\d?(st|nd|rd|th|\.)? [^\W\d]{3,9}\.?,? \d{4}\b"  # 31 Jan 2024
    r"|\b[^\W\d]{3,9}\.? \d\d?(st|nd|rd|th)?,? \d{4}\b"  # January 31, 2024
)
_LIST_MARK = re.compile(r"[,;|\n\t]")
# These may also lie inside one name, as in `skirt/dress`, `light blue` and `t-shirt`.
_JOINERS = (r"\s*[+&/]\s*|\sand\s", r"\s+", "[_-]")
_NAMELESS_HEADING = re.compile(r"(tag|label|attribute|choice)s?|class(es)?")

Tags = Mapping[str, Sequence[str]]  # the tags in each of a column's values


class NotLearned(Exception):
    """A column holds no attribute. The message says why."""


@dataclass(frozen=True)
class Attributes:
    """The attributes that one column holds."""

    names: list[str]
    group: str
    labels: Labels
    are_tags: bool = False


def attributes_of(column: Column) -> Attributes:
    heading = column.heading
    if heading.role is Role.BOOKKEEPING or (
        heading.role is Role.PERHAPS_BOOKKEEPING and not column.is_yes_or_no
    ):
        raise NotLearned("its name suggests no attribute")
    if not column.counts and not heading.forced:
        raise NotLearned("it is empty")
    if column.is_yes_or_no:
        labels = [value in YES if value else np.nan for value in column.values]
        return Attributes([heading.name], heading.group, np.array(labels, np.float32)[:, None])
    if heading.group:
        raise column.error(column.counts.keys() - YES - NO, "is neither yes nor no.")
    if heading.forced:
        is_list = heading.role is Role.TAGS or any(map(listed_items, column.counts))
        return _learned(column, tags_in(column) if is_list else None)
    _check_words(column)
    tags = tags_in(column) if _could_hold_tags(column) else None
    if tags:
        _check_names(column, [tag for found in tags.values() for tag in found], _MOST_ATTRIBUTES)
    else:
        _check_categories(column)
    return _learned(column, tags)


def category_name(value: str) -> str:
    """Returns a category's name, or "" for a value that says that none applies."""
    name = re.sub(r"(?<![a-z])grey(?![a-z])", "gray", plain_name(value))
    return "" if name in ("none", "no", "nothing") else name


def _ways_out(column: Column) -> str:
    return (
        f"head the column '{LEARN}{column.title}' to learn its values as categories, or "
        f"'{SKIP}{column.title}' to leave it out."
    )


def _stray(column: Column, values: Collection[str]) -> DropnetError:
    advice = f"Use 1 or 0, yes or no, or a blank for unknown. Or {_ways_out(column)}"
    return column.error(values, f"is not a label. {advice}")


def _strays(column: Column) -> set[str]:
    """Returns the other values of a column that also says yes or no."""
    others = column.counts.keys() - YES - NO
    said = column.counts.keys() - others
    # `no, backpack, handbag` are categories, but `no, yse` are not.
    return others if said - ({"none", "no"} if len(others) > 1 else {"none"}) else set()


def _check_words(column: Column) -> None:
    """Lets only a column of words pass, and none of yes and no with a slip, dates or numbers."""
    counts = column.counts

    def are_most(values: Iterable[str]) -> bool:
        return 2 * sum(counts[value] for value in values) > counts.total()

    if (strays := _strays(column)) and not are_most(strays):
        raise _stray(column, strays)
    # A remark such as `about 1.70` does not turn the rest of its column into categories.
    if are_most(value for value in counts if _DATE_OR_TIME.search(value) or is_image_name(value)):
        raise NotLearned("it holds dates, times or file names")
    if any(value[0] in "[{" and ":" in value and not listed_items(value) for value in counts):
        raise NotLearned("it holds nested records")
    if are_most(numbers := set(filter(_NUMBER.fullmatch, counts))):
        are_few = len(counts) <= 10 and 2 * len(counts) <= counts.total()
        if are_few and all(map(str.isdigit, numbers - YES - NO)):
            problem = f"could be a category's code or a quantity. So {_ways_out(column)}"
            raise column.error(counts.keys() - YES - NO, problem)
        raise NotLearned("it holds numbers")


def _could_hold_tags(column: Column) -> bool:
    """False for sentences, whose words would otherwise be taken for tags."""
    words = {word for value in column.counts for word in re.findall(r"\w+", value)}
    return column.heading.role is Role.TAGS or len(words) <= _MOST_ATTRIBUTES


def _check_names(column: Column, names: Collection[str], most: int) -> None:
    """Lets only a few short names pass, and no free text."""
    distinct = set(map(category_name, names))
    if all(map(_NUMBER.fullmatch, distinct)) and column.heading.role is not Role.TAGS:
        raise NotLearned("it holds numbers")
    wordy = sum(len(name.split()) > 3 for name in names) * 2 > len(names)
    if column.heading.role is not Role.TAGS:
        most = min(most, max(column.counts.total() // 2, 12))
    if wordy or len(distinct) > most:
        raise NotLearned(f"it holds free text, with {len(distinct):,} different values")


def _check_categories(column: Column) -> None:
    _check_names(column, column.counts, _MOST_CATEGORIES)
    # A dash, a tick or a cross leaves open what it and a blank mean.
    marks = {value for value in column.counts if not any(map(str.isalnum, value))}
    if column.counts.keys() - YES - NO == {"x"}:
        marks = {"x"}
    if strays := _strays(column) or marks:
        raise _stray(column, strays)
    _check_spelling(column)


def _check_spelling(column: Column) -> None:
    counts = Counter(category_name(value) for value in column.counts.elements())
    for rare in (name for name, count in counts.items() if count <= 2 and name.isalpha()):
        usual = [n for n in counts if counts[n] >= 10 * counts[rare] and n[:1] == rare[:1]]
        if meant := difflib.get_close_matches(rare, usual, n=1, cutoff=0.8):
            typed = {value for value in column.counts if category_name(value) == rare}
            raise column.error(
                typed, f"looks like a slip for {meant[0]!r}. Correct it, or {_ways_out(column)}"
            )


def _learned(column: Column, tags: Tags | None = None) -> Attributes:
    """Makes an attribute of each tag. Without tags, the values form an exclusive group."""
    listed = tags or {value: [value] for value in column.counts}
    named = {value: set(map(category_name, found)) - {""} for value, found in listed.items()}
    members = sorted(set().union(*named.values()))
    if not members:
        raise NotLearned("it names no category")
    if len(members) > _MOST_ATTRIBUTES:
        raise DropnetError(
            f"{column.table}, column {column.title!r} has {len(members):,} categories, and the "
            f"limit is {_MOST_ATTRIBUTES}. Join some of them."
        )
    rows = {value: [member in found for member in members] for value, found in named.items()}
    unknown = [np.nan] * len(members)
    labels = np.array([rows.get(value, unknown) for value in column.values], np.float32)
    group = plain_name(column.heading.name.replace("=", " ")) or "group"
    names = [headings.member_name(group, name) for name in members]
    if tags:
        return Attributes(
            members if _NAMELESS_HEADING.fullmatch(group) else names, "", labels, True
        )
    return Attributes(names, group, labels)


def tags_in(column: Column) -> Tags | None:
    """Splits each value into its tags. Returns None if each names one category."""
    values, headed = column.counts.keys(), column.heading.role is Role.TAGS
    if any(map(_LIST_MARK.search, values)) or any(map(listed_items, values)):
        listed = {v: _pieces(listed_items(v) or _LIST_MARK.split(v)) for v in values}
        # Some cells may have been typed with spaces alone.
        known = {tag for found in listed.values() for tag in found}
        spaced = (v for v in values if listed[v] == [v] and known.issuperset(v.split()))
        return listed | {value: value.split() for value in spaced}
    for joiner in _JOINERS:
        tags = {value: _pieces(re.split(joiner, value)) for value in values}
        joined = [value for value in values if len(tags[value]) > 1]
        if not joined or any(set(tags[value]).intersection(NEGATIONS) for value in joined):
            continue
        explained = _made_of_other_tags(joined, tags)
        # Under a heading such as `tags`, only a dash or an underscore is expected inside a name.
        expected = headed and joiner != _JOINERS[-1]
        some_alone = any(tag in values for value in joined for tag in tags[value])
        recombined = len(joined) > len({tag for value in joined for tag in tags[value]})
        if 2 * len(explained) >= len(joined) or (
            expected and (some_alone or recombined or column.heading.forced)
        ):
            return tags
        if expected or (explained and joiner != _JOINERS[-1]):
            raise column.error(
                explained or joined,
                f"could be one name or several tags. Head the column '{TAGS}{column.title}' for "
                f"tags, or '{LEARN}{column.title}' for categories.",
            )
    return {value: [value] for value in values} if headed else None


def _pieces(texts: Iterable[str]) -> list[str]:
    return [text.strip() for text in texts if any(map(str.isalnum, text))]


def _made_of_other_tags(joined: Collection[str], tags: Tags) -> list[str]:
    """Returns the values whose pieces all stand alone elsewhere, or both first and last."""
    firsts, lasts = ({found[end] for found in tags.values() if found} for end in (0, -1))
    return [value for value in joined if set(tags[value]) <= firsts & lasts]
