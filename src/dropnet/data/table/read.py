"""Turns a table's rows and columns into labelled crops."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dropnet.arrays import Decisions
from dropnet.data.labelled import DataSet, LabelledCrops, real_paths, vocabulary_of
from dropnet.data.names import plain_name
from dropnet.data.table.attributes import Attributes, NotLearned, attributes_of
from dropnet.data.table.columns import Column
from dropnet.data.table.grid import Grid
from dropnet.data.table.headings import LEARN, SKIP, Role, could_name_people
from dropnet.data.table.identities import People, parts_of, split_column
from dropnet.data.table.images import cut_crops, locate, with_boxes
from dropnet.errors import DropnetError
from dropnet.model.spec import DataSource, Vocabulary


def read_grid(path: Path, grid: Grid, folders: Sequence[Path]) -> DataSet:
    """Reads the table at `path`. `folders` are where its images may be, the likeliest first."""
    if not grid.images:
        raise DropnetError(f"{path} has no labelled rows.")
    images, present, search_notes = locate(path, grid.images, folders)
    grid = with_boxes(path, grid, images)
    people, split = People(path, grid.columns), split_column(path, grid.columns)
    labelling = [column for column in grid.columns if column not in (*people.columns, split)]
    learned, notes = _learn(path, labelling, lacks_persons=not people.person)
    vocabulary = _vocabulary(path, learned)
    labels = np.hstack([attributes.labels for _, attributes in learned])

    missing = tuple(dict.fromkeys(i for i, found in zip(images, present, strict=True) if not found))
    identities, recording = people.identities(images)
    parts = parts_of(split, identities) if split else ["training"] * len(labels)
    paths, kept = _crops(path, grid, images, present)

    sources = grid.sources or (DataSource(path.name, credit="The model's trainer", terms=""),)
    # A column of categories is also negative for those that it never names.
    closed = frozenset(a.group for column, a in learned if not column.is_yes_or_no) - {""}
    crops = LabelledCrops(vocabulary, paths, labels, identities, sources, closed, None, recording)
    notes += [f"Column {c.title!r} tells who is shown, and is not learned." for c in people.columns]
    notes += [*grid.notes, *search_notes]
    notes += [f"{s.name} is model-labelled by {s.labelled_by}." for s in sources if s.labelled_by]
    if grid.boxes and kept.any():
        folder = paths[kept.argmax()].parent
        notes.append(f"The boxes' crops stay in {folder}. Delete it once no run needs them.")
    if empty := sum(present) - kept.sum():
        notes.append(f"Boxes that are empty or outside their image, left out: {empty:,}.")
    kept &= _first_mentions(path, grid, crops, parts, kept)
    training, validation, test = (
        crops.take(np.flatnonzero(kept & (np.array(parts) == part))) if part in parts else None
        for part in ("training", "validation", "test")
    )
    used = {column.title for column, _ in learned}
    unused = {
        c.title: dict(zip(paths, c.cells, strict=True)) for c in labelling if c.title not in used
    }
    training = training or crops.take(np.arange(0))
    data = DataSet(training, validation, test, missing, tuple(notes), unused=unused)
    left = [] if people.person else [column for column in labelling if column.title in unused]
    return replace(data, unclear_people=grid.unclear_people or _unclear_people(path, left))


def _unclear_people(path: Path, columns: list[Column]) -> str:
    for column in columns:
        if could_name_people(column.title) and column.repeats_an_identity:
            return (
                f"{path}, column {column.title!r}: its values repeat, so it may tell who is "
                "shown. If it does, head it 'person_id', so that nobody is in both training "
                f"and validation. If not, head it '{SKIP}{column.title}'."
            )
    return ""


def _crops(
    path: Path, grid: Grid, images: list[Path], present: list[bool]
) -> tuple[list[Path], Decisions]:
    """Returns each row's crop, and whether it has one."""
    if not grid.boxes:
        return images, np.array(present)
    rows, paths, kept = np.flatnonzero(present), list(images), np.zeros(len(images), bool)
    crops = cut_crops(path, [images[row] for row in rows], [grid.boxes[row] for row in rows])
    for row, crop in zip(rows, crops, strict=True):
        paths[row], kept[row] = crop or images[row], crop is not None
    return paths, kept


def _learn(
    path: Path, columns: list[Column], lacks_persons: bool
) -> tuple[list[tuple[Column, Attributes]], list[str]]:
    learned, notes = [], []
    for column in columns:
        try:
            if column.heading.role is Role.PERHAPS_PERSON and not column.is_yes_or_no:
                raise NotLearned("it names people or rows")
            learned.append((column, attributes_of(column)))
        except NotLearned as reason:
            notes.append(f"Column {column.title!r} is not learned: {reason}.")
            if lacks_persons and column.heading.role is Role.LABEL and column.repeats_an_identity:
                notes[-1] += " If it tells who is shown, head it 'person_id'."
    if not learned:
        raise DropnetError(" ".join([f"{path} has no attribute columns.", *notes]))
    if notes:
        notes.append(f"To learn such a column, start its heading with '{LEARN}'.")
    notes += [
        f"A blank in column {column.title!r} is unknown. Write 'none' for a crop without any tag."
        for column, attributes in learned
        if attributes.are_tags and "" in column.values
    ]
    _check_one_way_to_say_no(path, [column for column, _ in learned])
    return learned, notes


def _check_one_way_to_say_no(path: Path, columns: list[Column]) -> None:
    places = {
        value: column.place(column.values.index(value))
        for column in reversed(columns)
        for value in ("0", "-1")
        if value in column.counts and column.is_yes_or_no
    }
    if len(places) == 2:
        raise DropnetError(
            f"{path} holds both 0 ({places['0']}) and -1 ({places['-1']}), and either could mean "
            "unknown. Leave unknown labels blank."
        )


def _vocabulary(path: Path, learned: list[tuple[Column, Attributes]]) -> Vocabulary:
    names: dict[str, str] = {}
    groups: dict[str, list[str]] = {}
    for column, attributes in learned:
        for name in attributes.names:
            # Not `plain_name` alone, which would take `-x` for `x`.
            key = plain_name(f".{name}.")
            if key in names:
                raise DropnetError(
                    f"{path}, column {column.title!r}: two columns are named {name!r}. Keep one."
                )
            names[key] = name
        if attributes.group:
            groups.setdefault(attributes.group, []).extend(attributes.names)
    return vocabulary_of(list(names.values()), groups)


def _first_mentions(
    path: Path, grid: Grid, crops: LabelledCrops, parts: list[str], kept: Decisions
) -> Decisions:
    """Marks the first row for each crop. Rows that disagree are refused, unless they are votes.

    Votes are counted into the first row's labels, where a tie is unknown.
    """
    mentions: dict[str, list[int]] = {}
    files, numbers = real_paths(crops.paths), list(grid.images)
    for row in np.flatnonzero(kept).tolist():
        mentions.setdefault(files[row], []).append(row)

    def content(row: int) -> tuple[object, ...]:
        return grid.votes or crops.labels[row].tobytes(), crops.identities[row], parts[row]

    for first, *others in mentions.values():
        for row in (row for row in others if content(row) != content(first)):
            raise DropnetError(
                f"{path}: rows {numbers[first]} and {numbers[row]} both label "
                f"{crops.paths[row]}, and they differ. Keep one."
            )
        if others:
            lead = np.nansum(2 * crops.labels[[first, *others]] - 1, axis=0)
            crops.labels[first] = np.where(lead == 0, np.nan, lead > 0)
    return np.isin(np.arange(len(files)), [rows[0] for rows in mentions.values()])
