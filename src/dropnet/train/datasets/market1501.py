"""Market-1501, with the attribute labels of Lin et al."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from dropnet.errors import DropnetError
from dropnet.extras import needs_extra
from dropnet.spec import DataSource, Vocabulary
from dropnet.train.datasets.labelled import DataSet, LabelledCrops

_SOURCE = DataSource(
    name="Market-1501",
    credit="Zheng et al. 2015; attribute labels by Lin et al. 2019",
    terms="Non-commercial research only",
)
_LABEL_FILE = "market_attribute.mat"
_CROP_NAME = re.compile(r"(\d{4})_c\d.*\.jpg", re.IGNORECASE)
_AGES = ("young", "teenager", "adult", "old")
_UPPER = ("black", "white", "red", "purple", "yellow", "gray", "blue", "green")
_LOWER = ("black", "white", "pink", "purple", "yellow", "gray", "blue", "green", "brown")
# Our attribute: the file's field, and the value of that field that means yes.
_FIELDS = {
    "female": ("gender", 2),
    "long_hair": ("hair", 2),
    "short_sleeves": ("up", 2),
    "short_lower": ("down", 2),
    "pants": ("clothes", 2),
    **{name: (name, 2) for name in ("hat", "backpack", "bag", "handbag")},
    **{f"age_{age}": ("age", value) for value, age in enumerate(_AGES, start=1)},
    **{f"upper_{colour}": (f"up{colour}", 2) for colour in _UPPER},
    **{f"lower_{colour}": (f"down{colour}", 2) for colour in _LOWER},
}
_VOCABULARY = Vocabulary(
    tuple(_FIELDS),
    {
        group: tuple(name for name in _FIELDS if name.startswith(f"{group}_"))
        for group in ("age", "upper", "lower")
    },
)


def is_in(folder: Path) -> bool:
    return any((folder / f"bounding_box_{part}").is_dir() for part in ("train", "test"))


def read(folder: Path) -> DataSet:
    with needs_extra("train"):
        from scipy.io import loadmat
    found = [*folder.glob(_LABEL_FILE), *sorted(folder.glob(f"*/{_LABEL_FILE}"))]
    if not found:
        raise DropnetError(
            f"{folder} lacks {_LABEL_FILE}. Put it there, from the repository "
            "github.com/vana77/Market-1501_Attribute."
        )
    try:
        tables = loadmat(found[0], simplify_cells=True)["market_attribute"]
        labels = {part: _labels_by_identity(tables[part]) for part in ("train", "test")}
    except Exception as error:  # The MATLAB reader raises many types on damaged data.
        raise DropnetError(f"{found[0]} is damaged ({error!r}). Download it again.") from error
    train, test = (_read_part(folder / f"bounding_box_{part}", labels[part]) for part in labels)
    return DataSet(train, test=test)


def _labels_by_identity(table: dict[str, Any]) -> dict[str, list[bool]]:
    # The fields' order differs between the two parts, so they are read by name.
    columns = [table[field] == yes for field, yes in _FIELDS.values()]
    return dict(zip(table["image_index"], np.transpose(columns).tolist(), strict=True))


def _read_part(folder: Path, labels: dict[str, list[bool]]) -> LabelledCrops:
    matches = ((path, _CROP_NAME.fullmatch(path.name)) for path in sorted(folder.glob("*")))
    # The junk identities, 0000 and -1, have no labels.
    identities = {path: match[1] for path, match in matches if match and match[1] in labels}
    rows = np.array([labels[who] for who in identities.values()], np.float32)
    return LabelledCrops(
        _VOCABULARY,
        list(identities),
        rows.reshape(-1, len(_FIELDS)),
        list(identities.values()),
        (_SOURCE,),
    )
