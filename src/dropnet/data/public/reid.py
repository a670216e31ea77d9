"""Market-1501 and DukeMTMC-reID: two folders of crops, and Lin et al.'s labels by identity."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dropnet.arrays import Labels
from dropnet.data.labelled import DataSet, LabelledCrops, vocabulary_of
from dropnet.data.public.files import among, label_file, matlab_file
from dropnet.model.spec import DataSource

_CROP_NAME = re.compile(r"(\d{4})_c\d.*\.jpg", re.IGNORECASE)
_PARTS = ("train", "test")


@dataclass(frozen=True)
class ReidSet:
    source: DataSource
    variable: str
    repository: str
    fields: Mapping[str, tuple[str, int]]  # our attribute: the field, and its value that means yes

    @property
    def file_name(self) -> str:
        return f"{self.variable}.mat"

    def is_in(self, folder: Path) -> bool:
        return has_crops(folder) and label_file(folder, self.file_name) is not None

    def identity(self, crop_name: str) -> str:
        match = _CROP_NAME.fullmatch(crop_name)
        # The junk identities, 0000 and -1, are nobody.
        return f"{self.source.name}:{match[1]}" if match and int(match[1]) else ""

    def read(self, folder: Path) -> DataSet:
        file = label_file(folder, self.file_name)
        assert file
        with matlab_file(file) as variables:
            labels = {part: self._by_identity(variables[self.variable][part]) for part in _PARTS}
        train, test = (self._part(folder / f"bounding_box_{part}", labels[part]) for part in _PARTS)
        return DataSet(train, test=test, subject="person")

    def _by_identity(self, table: dict[str, Any]) -> dict[str, Labels]:
        # The fields' order differs between the two parts, so they are read by name. 0 is no value.
        columns = []
        for field, yes in self.fields.values():
            values = among(table[field], range(len(_AGES) + 1 if field == "age" else 3))
            columns.append(np.where(values == 0, np.nan, values == yes))
        people = (f"{self.source.name}:{number}" for number in table["image_index"])
        return dict(zip(people, np.transpose(columns), strict=True))

    def _part(self, folder: Path, labels: dict[str, Labels]) -> LabelledCrops:
        named = ((path, self.identity(path.name)) for path in sorted(folder.glob("*")))
        people = {path: who for path, who in named if who in labels}
        rows = np.array([labels[who] for who in people.values()], np.float32)
        groups = {
            group: [name for name in self.fields if name.startswith(f"{group}_")]
            for group in ("age", "upper", "lower")
        }
        return LabelledCrops(
            vocabulary_of(list(self.fields), groups),
            list(people),
            rows.reshape(-1, len(self.fields)),
            list(people.values()),
            (self.source,),
        )


def has_crops(folder: Path) -> bool:
    return any((folder / f"bounding_box_{part}").is_dir() for part in _PARTS)


_AGES = ("young", "teenager", "adult", "old")
_MARKET_UPPER = ("black", "white", "red", "purple", "yellow", "gray", "blue", "green")
_MARKET_LOWER = ("black", "white", "pink", "purple", "yellow", "gray", "blue", "green", "brown")

MARKET = ReidSet(
    DataSource(
        name="Market-1501",
        credit="Zheng et al. 2015; attribute labels by Lin et al. 2019",
        terms="Non-commercial research only",
    ),
    variable="market_attribute",
    repository="vana77/Market-1501_Attribute",
    fields={
        "female": ("gender", 2),
        "long_hair": ("hair", 2),
        "short_sleeves": ("up", 2),
        "short_lower": ("down", 2),
        "pants": ("clothes", 2),
        **{name: (name, 2) for name in ("hat", "backpack", "bag", "handbag")},
        **{f"age_{age}": ("age", value) for value, age in enumerate(_AGES, start=1)},
        **{f"upper_{colour}": (f"up{colour}", 2) for colour in _MARKET_UPPER},
        **{f"lower_{colour}": (f"down{colour}", 2) for colour in _MARKET_LOWER},
    },
)

_DUKE_UPPER = ("black", "white", "red", "purple", "gray", "blue", "green", "brown")
_DUKE_LOWER = ("black", "white", "red", "gray", "blue", "green", "brown")

DUKE = ReidSet(
    DataSource(
        name="DukeMTMC-reID",
        credit="Ristani et al. 2016; attribute labels by Lin et al. 2019",
        terms="Withdrawn by its makers",
    ),
    variable="duke_attribute",
    repository="vana77/DukeMTMC-attribute",
    fields={
        "female": ("gender", 2),
        **{name: (name, 2) for name in ("hat", "backpack", "bag", "handbag", "boots")},
        "long_top": ("top", 2),  # The garment's length, and not its sleeves'.
        "light_shoes": ("shoes", 2),
        **{f"upper_{colour}": (f"up{colour}", 2) for colour in _DUKE_UPPER},
        **{f"lower_{colour}": (f"down{colour}", 2) for colour in _DUKE_LOWER},
    },
)
