"""The reference for faces: Intel's age-gender-recognition-retail-0013 (Apache-2.0)."""

from pathlib import Path

import numpy as np
from crossroad import compiled
from measuring import crops_to_test

from dropnet.arrays import InputSize
from dropnet.export.card import markdown_table
from dropnet.images import load_crop

_NETWORK = "age-gender-0013/age-gender-recognition-retail-0013.xml"
_BANDS = {"age_0_12": 0, "age_13_19": 13, "age_20_39": 20, "age_40_59": 40, "age_60_up": 60}


def table(data: Path) -> str:
    """On the faces and labels of `ordinary_faces.py`, at a threshold of 0.5."""
    network, rows = compiled(data / _NETWORK), []
    for name in ("fairface", "utkface"):
        crops = crops_to_test(data / f"prepared/face/{name}.csv")
        pixels = (load_crop(path, InputSize(62, 62)) for path in crops.paths)
        outputs = (network(rgb.transpose(2, 0, 1)[None, ::-1].astype(np.float32)) for rgb in pixels)
        ages, _, male = np.array([np.hstack(each.to_tuple()).ravel() for each in outputs]).T
        labels = crops.labels_for(["male", *_BANDS])
        bands = np.digitize(100 * ages, list(_BANDS.values())).clip(min=1)
        age_right = labels[range(len(bands)), bands][(labels[:, 1:] == 1).any(axis=1)] == 1
        shares = male[labels[:, 0] == 0] < 0.5, male[labels[:, 0] == 1] >= 0.5, age_right
        rows.append([name, *(f"{100 * share.mean():.1f}" for share in shares)])
    return markdown_table(["age-gender-0013", "Women's sex right", "Men's", "Age band right"], rows)
