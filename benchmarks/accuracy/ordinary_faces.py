"""The face model's errors on people who are not CelebA's, by sex, age and origin as labelled."""

import csv
from pathlib import Path

import numpy as np
from measuring import crops_to_test

from dropnet import Tagger
from dropnet.export.card import markdown_table
from dropnet.scoring.metrics import percent_text

ORDINARY_METHOD = (
    "Under the default thresholds. UTKFace and All-Age-Faces are their held-out tenths, without "
    "the sex of children under six. FairFace is its first 2,500 validation faces, without the sex "
    "of children under three. LFW is the whole images of LFWA's test part, with its labels. "
    "Those are often wrong, and call many well-known men women. So a second row takes only the "
    "labels that agree with the majority among three or more images of that person. "
    "A withheld face counts as wrong. The origins are each set's own labels."
)
_ORIGINS = ("White", "Black", "Asian", "Indian", "other")  # by the third field of a file's name
_SETS = {
    "LFW": "lfwa",
    "FairFace": "prepared/face/fairface.csv",
    "UTKFace": "prepared/face/utkface.csv",
    "All-Age-Faces": "prepared/face/all-age-faces.csv",
}


def sex_and_age_table(tagger: Tagger, data: Path) -> str:
    bands, rows = tagger.model.spec.groups["age"], []
    for name, place in _SETS.items():
        crops = crops_to_test(data / place)
        results, labels = tagger.tag(crops.paths), crops.labels_for(["male", *bands])
        tagged = np.array([[tag in result.tags for tag in ("male", *bands)] for result in results])
        scored = np.array([not result.withheld for result in results])
        sex_right, has_age = scored & (tagged[:, 0] == labels[:, 0]), (labels[:, 1:] == 1).any(1)
        age_right = (tagged[:, 1:] & (labels[:, 1:] == 1)).any(axis=1)

        groups = {"all": np.ones(len(crops), bool)}
        if name == "LFW":
            groups["confirmed by other images"] = _confirmed(crops.people(), labels[:, 0])
        if name == "FairFace":
            origins = _fairface_origins(data / "fairface", crops.paths)
            groups |= {origin: origins == origin for origin in np.unique(origins)}
        if name == "UTKFace":
            origins = np.array([int(path.name.split("_")[2]) for path in crops.paths])
            groups |= {origin: origins == at for at, origin in enumerate(_ORIGINS)}
            groups |= {f"`{band}`": labels[:, 1 + at] == 1 for at, band in enumerate(bands)}
        for title, among in groups.items():
            women, men = (among & (labels[:, 0] == side) for side in (0, 1))
            shares = sex_right[women], sex_right[men], age_right[among & has_age], ~scored[among]
            cells = (percent_text(100 * s.mean() if len(s) else np.nan, decimals=1) for s in shares)
            rows.append([name, title, f"{among.sum():,}", *cells])
    header = [
        "Set",
        "Labelled",
        "Faces",
        "Women's sex right",
        "Men's",
        "Age band right",
        "Withheld",
    ]
    return markdown_table(header, rows)


def _fairface_origins(folder: Path, paths: list[Path]) -> np.ndarray:
    with (folder / "fairface_label_val.csv").open() as file:
        origins = {Path(row["file"]).name: row["race"] for row in csv.DictReader(file)}
    return np.array([origins[path.name] for path in paths])


def _confirmed(people: np.ndarray, male: np.ndarray) -> np.ndarray:
    images, votes = np.bincount(people)[people], np.bincount(people, male)[people]
    return (images >= 3) & (np.where(male == 1, votes, images - votes) > images / 2)
