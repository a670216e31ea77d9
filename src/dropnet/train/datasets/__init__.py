"""Reads labelled crops, in each of the layouts that we know."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dropnet.errors import DropnetError
from dropnet.train.datasets import celeba, market1501, table
from dropnet.train.datasets.labelled import DataSet, LabelledCrops, merge

__all__ = ["DataSet", "LabelledCrops", "read_data_set", "read_test_crops"]


def read_data_set(path: Path) -> DataSet:
    """`path` is a data set's folder, or a label table."""
    if not path.exists():
        raise DropnetError(f"There is no file or folder {path}.")
    if path.name in celeba.LABEL_FILES:
        return celeba.read(path.parent)
    if path.is_file():
        return replace(table.read(path), path=path)
    if market1501.is_in(path):
        return market1501.read(path)
    if celeba.is_in(path):
        return celeba.read(path)
    raise DropnetError(
        f"{path} is neither Market-1501 (with bounding_box_train/) nor CelebA (with "
        f"{celeba.LABEL_FILES[0]}). For your own labels, give the CSV file itself."
    )


def read_test_crops(paths: Sequence[Path]) -> LabelledCrops:
    """Each set's official test part. A set without a partition counts whole."""
    parts = []
    for path in paths:
        data = read_data_set(path)
        if data.test is not None and not data.test:
            raise DropnetError(f"{path} holds none of its data set's test images.")
        parts.append(data.test or data.train)
    return merge(parts)
