"""PA-100K, which has an official partition and no identities."""

from pathlib import Path
from typing import Any

from dropnet.data.labelled import DataSet, LabelledCrops
from dropnet.data.public.files import (
    Translation,
    among,
    coverage_note,
    images_in,
    label_file,
    matlab_file,
    own_names,
)
from dropnet.model.spec import DataSource

SOURCE = DataSource(name="PA-100K", credit="Liu et al. 2017 (HydraPlus-Net)", terms="CC BY 4.0")
_LABEL_FILE = "annotation.mat"
_IMAGE_FOLDERS = (
    "data/release_data/release_data",
    "release_data/release_data",
    "release_data",
    "data",
    "images",
)
_PARTS = ("train", "val", "test")


def is_in(folder: Path) -> bool:
    return label_file(folder, _LABEL_FILE) is not None


def read(folder: Path) -> DataSet:
    file = label_file(folder, _LABEL_FILE)
    assert file
    images = images_in(folder, _IMAGE_FOLDERS)
    with matlab_file(file) as variables:
        train, validation, test = (_part(variables, part, images) for part in _PARTS)
        labelled = sum(len(variables[f"{part}_images_name"]) for part in _PARTS)
    held = len(train) + len(validation) + len(test)
    notes = coverage_note(file, held, labelled, folder / "data/000001.jpg")
    return DataSet(train, validation, test, notes=notes, subject="person")


def _part(variables: dict[str, Any], part: str, images: dict[str, Path]) -> LabelledCrops:
    names = variables[f"{part}_images_name"]
    rows = [row for row, name in enumerate(names) if name in images]
    ours = Translation(variables["attributes"], among(variables[f"{part}_label"])[rows])
    ours.rename({"Female": "female", "ShortSleeve": "short_sleeves"})
    ours.opposite("Trousers", "short_lower")
    ours.opposite("Skirt&Dress", "pants")
    ours.rename({"Hat": "hat", "Backpack": "backpack", "ShoulderBag": "bag", "HandBag": "handbag"})
    ours.group("pa100k_age", own_names("AgeLess18", "Age18-60", "AgeOver60"))
    ours.group("view", own_names("Front", "Side", "Back"))
    vocabulary, labels = ours.result()
    paths = [images[names[row]] for row in rows]
    return LabelledCrops(vocabulary, paths, labels, [""] * len(rows), (SOURCE,))
