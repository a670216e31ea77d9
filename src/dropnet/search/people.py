"""Makes one record of all that a file says about each person."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from dropnet.formats.recordings import recordings_of
from dropnet.images.boxes import Box
from dropnet.results import Result
from dropnet.search.block import Block, decisions_of
from dropnet.search.read_json import block_of
from dropnet.search.reading import Records, grouped

_PEOPLE_IN_BLOCK = 256


def spans_models(blocks: Iterable[Block]) -> bool:
    """Whether the file is from several models, and no record alone has the named attributes."""
    for block in blocks:
        if len(rows := np.flatnonzero(block.scored)):
            knows_all = ~np.isnan([*block.scores.values()]).any(axis=0)
            if knows_all.any() or block.records(rows[:1])[0].model is None:
                return False
    return True


def people_in(records: Records, names: Sequence[str]) -> Iterator[Block]:
    """Blocks that have a record for each person. `names` are the attributes of the query."""
    groups = grouped((record for record in records if record.scores), _person_of, track_of)
    people = (_joined(parts) for group in groups for parts in _runs(group))
    while some := list(islice(people, _PEOPLE_IN_BLOCK)):
        yield block_of(some, names, records.unreliable)
    yield block_of([], names, records.unreliable)._replace(cut_off=records.cut_off)


def recording_of(record: Result) -> str:
    """Its source or, for a track through still images, the video whose frames those are."""
    is_a_frame = record.track and not record.frame
    if not is_a_frame:
        return record.source
    return recordings_of([Path(record.source)], [record.recording or ""])[0]


def _person_of(record: Result) -> object:
    return None if record.person is None else (record.source, record.person)


def track_of(record: Result) -> object:
    """In live input, ids start again in each run, so the start tells two tracks apart."""
    track = record.track
    return track and (recording_of(record), record.model, track.id, track.state and track.start)


def _runs(group: list[Result]) -> list[list[Result]]:
    """Splits the records of one person number by the run of a live camera that they are from."""
    tracks = [(record.track, record) for record in group if record.track and record.track.state]
    runs: list[list[Result]] = []
    end = -np.inf
    for track, record in sorted(tracks, key=lambda pair: pair[0].start):
        if track.start > end:
            runs.append([])
        runs[-1].append(record)
        end = max(end, track.end)
    return runs or [group]


def _joined(parts: list[Result]) -> Result:
    """The place is the body's. An attribute comes from the longest track that knows it."""
    if len(parts) == 1:
        return parts[0]
    decisions: dict[str, bool | None] = {}
    teller: dict[str, Result] = {}
    for part in sorted(parts, key=lambda part: -part.track.frames if part.track else 0):
        for name, yes in decisions_of(part).items():
            if decisions.get(name) is None:
                decisions[name], teller[name] = yes, part
    return replace(
        max(parts, key=lambda part: Box(*part.box).area if part.box else 0),
        model="+".join(sorted({str(part.model) for part in parts})),
        tags=[name for name, part in teller.items() if name in part.tags],
        vector=[int(bool(yes)) for yes in decisions.values()],
        scores={name: part.scores[name] for name, part in teller.items()},
        unknown=[name for name, yes in decisions.items() if yes is None] or None,
    )
