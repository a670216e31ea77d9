"""PETA, in the layout of Li, Chen and Huang. Its own splits share people, so none is used."""

from pathlib import Path

import numpy as np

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

SOURCE = DataSource(
    name="PETA",
    credit="Deng, Luo, Loy and Tang 2014; layout by Li, Chen and Huang 2015",
    terms="Non-commercial research only",
)
_LABEL_FILE = "PETA.mat"
_FIRST_LABEL = 4  # after the image's number, the identity, the source and its identity there


def is_in(folder: Path) -> bool:
    return label_file(folder, _LABEL_FILE) is not None


def read(folder: Path) -> DataSet:
    file = label_file(folder, _LABEL_FILE)
    assert file
    images = {Path(name).stem: path for name, path in images_in(file.parent, ["images"]).items()}
    with matlab_file(file) as variables:
        table = variables["peta"]["data"].astype(np.intp)
        rows = table[[f"{number:05}" in images for number in table[:, 0]]]
        notes = coverage_note(file, len(rows), len(table), file.parent / "images/00001.png")
        own = among(rows[:, _FIRST_LABEL:])
        vocabulary, labels = _translated(Translation(variables["peta"]["attribute"], own)).result()
    paths = [images[f"{number:05}"] for number in rows[:, 0]]
    people = [f"{SOURCE.name}:{identity}" for identity in rows[:, 1]]
    return DataSet(
        LabelledCrops(vocabulary, paths, labels, people, (SOURCE,)), notes=notes, subject="person"
    )


def _translated(ours: Translation) -> Translation:
    def lower(*garments: str) -> list[str]:
        return [f"lowerBody{garment}" for garment in garments]

    ours.infer("female", ["personalFemale"], ["personalMale"])
    ours.drop("personalFemale", "personalMale")
    ours.rename({"hairLong": "long_hair"})
    short_sleeves = ["upperBodyShortSleeve", "upperBodyNoSleeve"]
    ours.infer("short_sleeves", short_sleeves, ["upperBodyLongSleeve"])
    ours.drop("upperBodyShortSleeve")
    # A long skirt and capri trousers are neither short nor trousers.
    trousers, shorts = lower("Trousers", "Jeans", "Suits"), lower("Shorts", "HotPants")
    ours.infer("short_lower", shorts + lower("ShortSkirt"), trousers)
    ours.infer("pants", trousers + shorts + lower("Capri"), lower("ShortSkirt", "LongSkirt"))
    ours.rename(
        {"accessoryHat": "hat", "carryingBackpack": "backpack", "carryingMessengerBag": "bag"}
    )
    ours.colours("upper", "upperBody")
    ours.colours("lower", "lowerBody")
    bands = ("Less15", "Less30", "Less45", "Less60", "Larger60")
    ours.group("peta_age", own_names(*(f"personal{band}" for band in bands)))
    return ours
