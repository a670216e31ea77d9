"""CelebA, whole or in part, in its makers' layout or Kaggle's."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dropnet.data.labelled import DataSet, LabelledCrops
from dropnet.errors import DropnetError
from dropnet.images import SUFFIXES
from dropnet.model.spec import DataSource, Vocabulary

_SOURCE = DataSource(
    name="CelebA",
    credit="Liu, Luo, Wang and Tang 2015",
    terms="Non-commercial research only, derived data included",
)
LABEL_FILES = ("list_attr_celeba.txt", "list_attr_celeba.csv")
_PARTITION_FILES = ("list_eval_partition.txt", "list_eval_partition.csv")
_AS_SPACES = str.maketrans(',;"', "   ")
_VALUES = {"1": 1.0, "-1": 0.0}


def is_in(folder: Path) -> bool:
    return _find(folder, LABEL_FILES) is not None


def read(folder: Path) -> DataSet:
    crops = _read_crops(folder)
    partition_file = _find(folder, _PARTITION_FILES)
    if partition_file is None:
        return DataSet(crops, subject="face")
    partition = _read_pairs(partition_file)
    parts = np.array([partition.get(path.stem, "") for path in crops.paths])
    if (unplaced := np.flatnonzero(~np.isin(parts, ["0", "1", "2"]))).size:
        name = crops.paths[unplaced[0]].name
        raise DropnetError(f"{partition_file} does not put {name} in part 0, 1 or 2.")
    train, validation, test = (crops.take(np.flatnonzero(parts == part)) for part in "012")
    return DataSet(train, validation, test, subject="face")


def _read_crops(folder: Path) -> LabelledCrops:
    label_file = _find(folder, LABEL_FILES)
    assert label_file
    # By stem, since the PNG release shares the label file of the JPEG one.
    images = {
        path.stem: path
        for path in sorted(folder.glob("**/img_align_celeba*/*"))
        if path.suffix.lower() in SUFFIXES
    }
    rows = ((line, fields) for line, fields in _rows(label_file) if len(fields) > 1)
    header = next(rows, (0, []))[1]
    attributes = tuple(name for name in map(str.lower, header) if name != "image_id")
    if not attributes or len(set(attributes)) < len(attributes):
        raise DropnetError(f"{label_file} lacks its header of attribute names.")
    paths, labels = [], []
    for line, (name, *values) in rows:
        if len(values) != len(attributes) or not _VALUES.keys() >= set(values):
            raise DropnetError(
                f"{label_file}, line {line}: expected a file name and {len(attributes)} "
                "values of 1 or -1."
            )
        if path := images.get(_stem(name)):
            paths.append(path)
            labels.append([_VALUES[value] for value in values])
    if not paths:
        raise DropnetError(f"No image that {label_file} names is in {folder}/img_align_celeba.")
    identity_file = _find(folder, ("identity_CelebA.txt",))
    people = _read_pairs(identity_file) if identity_file else {}
    identities = [f"CelebA:{people[path.stem]}" if path.stem in people else "" for path in paths]
    vocabulary = Vocabulary(attributes, {})
    return LabelledCrops(vocabulary, paths, np.array(labels, np.float32), identities, (_SOURCE,))


def _find(folder: Path, names: tuple[str, ...]) -> Path | None:
    places = (folder / within / name for within in ("", "Anno", "Eval") for name in names)
    return next((path for path in places if path.is_file()), None)


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, start=1):
            yield number, line.translate(_AS_SPACES).split()


def _read_pairs(path: Path) -> dict[str, str]:
    return {_stem(fields[0]): fields[1] for _, fields in _rows(path) if len(fields) == 2}


def _stem(name: str) -> str:
    return name.rpartition(".")[0]
