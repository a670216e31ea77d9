"""MAAD-Face: 3.3 million rows of labels for VGGFace2's images. Its 0 means unknown."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dropnet.data.labelled import DataSet, LabelledCrops
from dropnet.data.public.files import coverage_note, images_in
from dropnet.errors import DropnetError
from dropnet.model.spec import DataSource, Vocabulary

_SOURCES = (
    DataSource("MAAD-Face", "Terhörst et al. 2021", "CC BY-SA 4.0"),
    DataSource(
        "VGGFace2",
        "Cao et al. 2018",
        "CC BY-SA 4.0, with copyright left to the images' owners. Withdrawn by its makers in 2020",
    ),
)
_KEYS = ["Filename", "Identity"]
# The header alone could be that of anyone's table, whose 0 means no.
_START = re.compile(rb"(\xef\xbb\xbf)?Filename,Identity,.*\nn\d{6}/[^,]+\.jpg,(?s:.*),-1")


def is_in(path: Path) -> bool:
    with path.open("rb") as file:
        return _START.match(file.read(4096)) is not None


def read(path: Path) -> DataSet:
    test_images = images_in(path.parent, ["test", "data/test"])
    images = images_in(path.parent, ["train", "data/train"]) | test_images
    images = images or images_in(path.parent, ["."])
    names: list[str] = []
    blocks, labelled = [], 0
    try:
        for batch in _batches(path):
            attributes = batch.schema.names[len(_KEYS) :]
            values = np.stack([batch[name].to_numpy() for name in attributes], axis=1)
            if (strange := np.argwhere(~np.isin(values, (1, 0, -1)))).size:
                row, column = strange[0]
                raise DropnetError(
                    f"{path}, row {labelled + row + 2}, column {attributes[column]!r}: expected "
                    "1, -1, or 0 for unknown."
                )
            files = batch["Filename"].to_pylist()
            blocks.append(values[[name in images for name in files]])
            names += (name for name in files if name in images)
            labelled += len(files)
    except ValueError as error:
        raise DropnetError(f"{path} is damaged ({error}). Download it again.") from error
    notes = coverage_note(path, len(names), labelled, path.parent / "train/n000002/0001_01.jpg")
    crops = LabelledCrops(
        Vocabulary(tuple(name.lower() for name in attributes), {}),
        [images[name] for name in names],
        np.array([np.nan, 1, 0], np.float32)[np.concatenate(blocks)],  # by 0, 1 and -1
        [f"VGGFace2:{name.partition('/')[0]}" for name in names],
        _SOURCES,
    )
    in_test = np.array([name in test_images for name in names])
    test = crops.take(np.flatnonzero(in_test)) if in_test.any() else None
    return DataSet(crops.take(np.flatnonzero(~in_test)), test=test, notes=notes, subject="face")


def _batches(path: Path) -> Iterator[Any]:
    from pyarrow import csv

    with csv.open_csv(path) as first:
        titles = first.schema.names
    if len(set(map(str.lower, titles))) < len(titles):
        raise ValueError("a column is named twice")
    types = {name: "string" if name in _KEYS else "int8" for name in titles}
    options = csv.ConvertOptions(column_types=types, null_values=[])
    with csv.open_csv(path, convert_options=options) as batches:
        yield from batches
