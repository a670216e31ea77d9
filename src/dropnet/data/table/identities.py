"""Reads who each row of a table shows, and which part of the split it is in."""

import re
from collections.abc import Sequence
from pathlib import Path

from dropnet.data.labelled import track_name
from dropnet.data.names import snake_case
from dropnet.data.table.columns import Column
from dropnet.data.table.headings import SKIP, Role
from dropnet.errors import DropnetError
from dropnet.formats.recordings import RECORDING_HEADING, recordings_of
from dropnet.images import is_video

PARTS = {
    **dict.fromkeys(("", "train", "training"), "training"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class People:
    """The columns that tell who is shown: a person's, a track's, and those of a track's video."""

    def __init__(self, path: Path, columns: list[Column]) -> None:
        def having(role: Role) -> list[Column]:
            return [column for column in columns if column.heading.role is role]

        # An `id` that never repeats only numbers the rows.
        repeating = (column for column in having(Role.PERHAPS_PERSON) if column.repeats_an_identity)
        self.person = _only(path, "identity", having(Role.PERSON)) or next(repeating, None)
        self._track = _only(path, "track", having(Role.TRACK))
        self._videos = list(filter(_names_recordings, columns)) if self._track else []
        self.columns = [*filter(None, (self.person, self._track)), *self._videos]

    def identities(self, images: Sequence[Path]) -> tuple[list[str], str]:
        """Returns each row's identity, and the recording in which they count if they are tracks.

        A tracker starts counting again in each video, so tracks of several videos name theirs.
        """
        if not self._track:
            return self.person.identities if self.person else [""] * len(images), ""
        cells = zip(*(column.identities for column in self._videos), strict=True)
        tracks = self._track.identities
        recordings = recordings_of(images, list(map(", ".join, cells)))
        is_one = len(set(recordings)) == 1
        if is_one and not self.person:
            return tracks, recordings[0]
        tracks = list(map(track_name, tracks, recordings))
        if not self.person:
            return tracks, ""
        pairs = list(zip(self.person.identities, tracks, strict=True))
        owners = {track: person for person, track in pairs if person and track}
        return [person or owners.get(track, track) for person, track in pairs], ""


def _names_recordings(column: Column) -> bool:
    if column.heading.forced or column.title.lower().startswith(SKIP):
        return False
    return bool(re.fullmatch(RECORDING_HEADING, snake_case(column.title))) or any(
        map(is_video, column.counts)
    )


def split_column(path: Path, columns: list[Column]) -> Column | None:
    def is_split(column: Column) -> bool:
        if column.heading.role is Role.SPLIT or column.heading.forced:
            return column.heading.role is Role.SPLIT
        # It may have another name, such as `set` or `usage`.
        return "train" in column.counts and column.counts.keys() <= PARTS.keys()

    return _only(path, "split", list(filter(is_split, columns)))


def parts_of(split: Column, identities: list[str]) -> list[str]:
    """Returns each row's part. A person in two parts is refused."""
    if strange := split.counts.keys() - PARTS.keys():
        advice = f"Use train, val or test, or head the column '{SKIP}{split.title}'."
        raise split.error(strange, f"is no part of a split. {advice}")
    parts = [PARTS[value] for value in split.values]
    first_rows: dict[str, int] = {}
    for row, identity in enumerate(identities):
        first = first_rows.setdefault(identity.lower(), row)
        if identity and parts[first] != parts[row]:
            raise DropnetError(
                f"{split.table}, {split.place(row)}: person {identity!r} is in the {parts[row]} "
                f"part here, and in the {parts[first]} part in row {split.rows[first]}. Keep each "
                "person in one part, or remove the column."
            )
    return parts


def _only(path: Path, kind: str, columns: list[Column]) -> Column | None:
    if len(columns) > 1:
        titles = ", ".join(column.title for column in columns)
        raise DropnetError(f"{path} has several {kind} columns: {titles}. Keep one.")
    return next(iter(columns), None)
