"""Counts people by attribute: in all, and for each interval, line and direction."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from dropnet.errors import DropnetError
from dropnet.formats.tables import as_text
from dropnet.model.spec import CROP_ATTRIBUTE
from dropnet.reports.offline_page import render_page
from dropnet.results import Result
from dropnet.search.block import decisions_of, span_of
from dropnet.search.converting import csv_bytes
from dropnet.search.people import recording_of
from dropnet.search.query import UNIX_TIMES, Query

_DURATION = re.compile(r"([1-9]\d{0,5}) ?(s|m|min|h|d|)", re.ASCII)
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MOST_INTERVALS = 20_000


def parse_duration(text: str) -> int:
    if not (match := _DURATION.fullmatch(text.strip().lower())):
        raise DropnetError(f"--every {text} is no duration. Write 30s, 15m, 1h or 1d.")
    return int(match[1]) * _SECONDS[match[2]]


class Group(NamedTuple):
    """Whom a row counts. An empty field stands for all."""

    source: str = ""
    line: str = ""
    direction: str = ""
    interval: str = ""  # its start


@dataclass
class Count:
    people: int = 0
    crossings: int = 0
    decisions: Counter[tuple[str, bool | None]] = field(default_factory=Counter)

    def of(self, name: str) -> tuple[int, int, int]:
        """Yes, no and unknown. Without a face's record, a face's attributes are unknown too."""
        yes, no = self.decisions[name, True], self.decisions[name, False]
        return yes, no, self.people - yes - no


class Counts:
    def __init__(self, query: Query, every: int | None, lines: Collection[str] = ()) -> None:
        self._query, self._every, self._lines = query, every, lines
        self._counts: defaultdict[Group, Count] = defaultdict(Count)
        self._starts: dict[str, range] = {}  # of each source's intervals
        self._tags = set(query.asked)
        self.total = self._counts[Group()]

    def add(self, person: Result) -> None:
        """Counts the person once in each row, and in the interval in which they first appear."""
        query, source = self._query, recording_of(person)
        crossings = {Group(): 0}
        if self._every and (start := span_of(person)[0]) is not None:
            interval = self._interval(source, max(start, query.after or 0), self._every)
            crossings[Group(source, interval=interval)] = 0
        for crossing in (person.track and person.track.crossings) or ():
            at, way = crossing.time, (crossing.line, crossing.direction)
            if (query.after or 0) <= at and (query.before is None or at <= query.before):
                groups = [Group("", *way)]
                if self._every:
                    groups.append(Group(source, *way, self._interval(source, at, self._every)))
                crossings |= {group: crossings.get(group, 0) + 1 for group in groups}
        self._tags.update(person.tags)
        decisions = decisions_of(person).items()
        for group, times in crossings.items():
            count = self._counts[group]
            count.people += 1
            count.crossings += times
            count.decisions.update(decisions)

    def attributes(self) -> list[str]:
        """Those worth reading, the commonest first: tags, the query's, and what nobody showed."""
        unseen = {name for name in self._names() if self.total.of(name)[2] == self.total.people}
        shown = (name for name in self._names() if name in self._tags | unseen)
        return sorted(shown, key=lambda name: -self.total.of(name)[0])

    def _names(self) -> list[str]:
        return [*dict.fromkeys(name for name, _ in self.total.decisions if name != CROP_ATTRIBUTE)]

    def rows(self) -> dict[Group, Count]:
        """The totals come first. Each source has all intervals from its first to its last."""
        uncrossed = {*self._lines} - {group.line for group in self._counts}
        known = (*self._counts, *(Group(line=line) for line in uncrossed))
        groups = (
            Group(*series, label)
            for series in sorted({group[:3] for group in known})
            for label in (map(_label, self._starts[series[0]]) if series[0] else [""])
        )
        return {group: self._counts.get(group) or Count() for group in groups}

    def csv(self) -> bytes:
        names = self._names()
        kinds = (f"{kind}.{name}" for name in names for kind in ("yes", "no", "unknown"))
        rows: list[list[object]] = [[*Group._fields, "people", "crossings", *kinds]]
        for group, count in self.rows().items():
            cells = [*map(as_text, group), count.people, count.crossings if group.line else ""]
            rows.append([*cells, *(number for name in names for number in count.of(name))])
        return csv_bytes(rows)

    def page(self, name: str, notes: list[str]) -> bytes:
        series: dict[tuple[str, ...], dict[str, Count]] = {}
        for group, count in sorted(self.rows().items(), key=lambda row: bool(row[0].line)):
            series.setdefault(group[:3], {})[group.interval] = count
        shown = {"name": name, "notes": notes, "series": series, "attributes": self.attributes()}
        return render_page("search/counts.html", **shown)

    def _interval(self, source: str, seconds: float, every: int) -> str:
        if seconds >= UNIX_TIMES:  # By the local clock, so that a day starts at midnight.
            seconds += time.localtime(seconds).tm_gmtoff
        start = int(seconds // every) * every
        known = self._starts.get(source, [start])
        self._starts[source] = range(min(start, known[0]), max(start, known[-1]) + 1, every)
        if len(self._starts[source]) > _MOST_INTERVALS:
            raise DropnetError(
                f"{source} has over {_MOST_INTERVALS:,} such intervals. Give a longer --every, "
                "or --after and --before."
            )
        return _label(start)


def _label(start: int) -> str:
    since = timedelta(seconds=start)
    return str(datetime(1970, 1, 1) + since if start >= UNIX_TIMES else since)
