"""Writes labelled crops as a label table that reads back the same."""

import csv
import io
from collections.abc import Mapping, Sequence

import numpy as np

from dropnet.data.labelled import LabelledCrops
from dropnet.data.table import headings
from dropnet.data.table.grid import credit_row
from dropnet.formats.tables import as_text


def table_bytes(crops: LabelledCrops) -> bytes:
    """A CSV file, with the byte order mark that Excel needs."""
    csv.writer(text := io.StringIO()).writerows(table_rows(crops))
    return text.getvalue().encode("utf-8-sig")


def table_rows(
    crops: LabelledCrops, others: Mapping[str, Sequence[str]] | None = None
) -> list[list[str]]:
    """Returns the cells of a table, to be saved as a UTF-8 CSV file with the usual quoting.

        # data,     Market-1501, its credit, its terms      (a row for each source)
        image,      identity,    split,      hat,       upper=red, upper=blue
        /in/a.jpg,  7,           train,      1,         0,         1

    The last `len(crops)` rows are the crops, in order, and the last cells of each are its labels,
    in the attributes' order: "1", "0", or "" for unknown. Any label may be changed on its own.
    `others` are further columns by heading, such as `split`, which stand before the labels. No cell
    starts a formula. `read_data_set` gives back the attributes, groups, labels, identities,
    absolute paths, split and sources.
    """
    groups = {name: group for group, names in crops.vocabulary.groups.items() for name in names}
    columns = {
        "image": [str(path.absolute()) for path in crops.paths],
        "identity": crops.identities,
        **(others or {}),
    }
    for name, labels in zip(crops.vocabulary.attributes, crops.labels.T, strict=True):
        unknown = np.isnan(labels)
        heading = headings.spell(name, groups.get(name, ""), forced=bool(unknown.all()))
        columns[heading] = np.where(unknown, "", np.where(labels == 1, "1", "0")).tolist()
    sources = map(credit_row, crops.sources)
    rows = [*sources, list(columns), *zip(*columns.values(), strict=True)]
    return [[as_text(cell) for cell in row] for row in rows]
