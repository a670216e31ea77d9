"""Finds the credits, the header, the images and the columns among a table's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

from dropnet.data.table import headings
from dropnet.data.table.columns import Column, says_yes_or_no
from dropnet.errors import DropnetError
from dropnet.formats.box_files.listed import ListedBox, is_image_name
from dropnet.formats.tables import Row
from dropnet.model.spec import DataSource

_SOURCE_MARK = "# data"  # starts a row that credits a data set
_LABELLED_BY = "model-labelled by "


@dataclass(frozen=True)
class Grid:
    image_title: str
    images: dict[int, str]  # by row number
    columns: list[Column]
    sources: tuple[DataSource, ...] = ()
    notes: tuple[str, ...] = ()
    boxes: list[ListedBox] | None = None  # each row's, where the images are whole frames
    votes: bool = False  # whether rows for one image are several people's answers
    unclear_people: str = ""  # as for a `DataSet`

    def where(self, kept: Sequence[bool]) -> "Grid":
        """Keeps some of the rows."""
        images = dict(compress(self.images.items(), kept))
        columns = [
            replace(column, rows=list(images), cells=list(compress(column.cells, kept)))
            for column in self.columns
        ]
        boxes = self.boxes and list(compress(self.boxes, kept))
        return replace(self, images=images, columns=columns, boxes=boxes)


def names_an_image(cells: list[str]) -> bool:
    """Whether these could be the cells of a row of labels."""
    return len(cells) > 1 and any(map(is_image_name, cells))


def credit_row(source: DataSource) -> list[str]:
    model = [_LABELLED_BY + source.labelled_by] if source.labelled_by else []
    return [_SOURCE_MARK, source.name, source.credit, source.terms, *model]


def _credited(row: Row) -> DataSource | None:
    mark, name, credit, terms, model = [*row.cells, "", "", "", ""][:5]
    if mark != _SOURCE_MARK or not name:
        return None
    return DataSource(name, credit, terms, labelled_by=model.removeprefix(_LABELLED_BY))


def arrange(path: Path, rows: list[Row]) -> Grid:
    sources = tuple(filter(None, (_credited(row) for row in rows if row.cells[0] == _SOURCE_MARK)))
    rows = [row for row in rows if row.cells[0] != _SOURCE_MARK or not _credited(row)]
    first = next((index for index, row in enumerate(rows) if names_an_image(row.cells)), None)
    if first is None:
        raise DropnetError(
            f"{path} has no row with an image's file name (like a.jpg) in the first column and "
            "labels after it."
        )
    image_column = list(map(is_image_name, rows[first].cells)).index(True)
    # The header is above the first image. A row of labels is none, even if its image is mistyped.
    while first > 1 and _is_mostly_labels(rows[first - 1]):
        first -= 1
    if first == 0:
        raise DropnetError(f"{path} needs a header row above row {rows[0].number}.")
    *titles, header = rows[:first]
    _check_one_header(path, titles, header)
    body = [row for row in rows[first:] if row.cells != header.cells]  # as in joined files
    titled = {i: title for i, title in enumerate(header.cells) if title and i != image_column}
    needed = [i for i, title in titled.items() if not _is_bookkeeping(title)]
    width = max([image_column, *needed]) + 1
    for row in body:
        _check_row(path, row, header, image_column, width)
    numbers = [row.number for row in body]
    columns = [
        Column(path, title, numbers, [row.cells[i] if i < len(row.cells) else "" for row in body])
        for i, title in titled.items()
    ]
    images = {row.number: row.cells[image_column] for row in body}
    return Grid("".join(header.cells[image_column : image_column + 1]), images, columns, sources)


def _is_bookkeeping(title: str) -> bool:
    return headings.parse(title).role is headings.Role.BOOKKEEPING


def _is_mostly_labels(row: Row) -> bool:
    cells = list(filter(None, row.cells[1:]))
    return 2 * sum(map(says_yes_or_no, cells)) > len(cells)


def _check_one_header(path: Path, titles: list[Row], header: Row) -> None:
    for title in titles:
        if sum(map(bool, title.cells)) >= max(sum(map(bool, header.cells)), 2):
            raise DropnetError(
                f"{path}: rows {title.number} and {header.number} could both be the header. "
                "Keep one."
            )


def _check_row(path: Path, row: Row, header: Row, image_column: int, width: int) -> None:
    place = f"{path}, row {row.number}"
    name = "".join(row.cells[image_column : image_column + 1])
    if not is_image_name(name):
        raise DropnetError(
            f"{place}, column {image_column + 1}: {name!r} is no image's name. Correct or remove "
            "the row."
        )
    if len(row.cells) < width:
        raise DropnetError(
            f"{place}: {len(row.cells)} cells, but the header has {width}. Leave a cell empty "
            "for an unknown label."
        )
    # Unnamed columns before the images number the rows, as pandas does.
    for index in range(image_column + 1, len(row.cells)):
        if row.cells[index] and not (index < len(header.cells) and header.cells[index]):
            raise DropnetError(
                f"{place}: column {index + 1} holds {row.cells[index]!r}, but has no name in the "
                f"header (row {header.number})."
            )
