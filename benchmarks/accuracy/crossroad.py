"""The reference: Intel's person-attributes-recognition-crossroad-0230 (Apache-2.0)."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from measuring import crops_to_test
from suites import SUITES

from dropnet import DropnetError
from dropnet.arrays import InputSize
from dropnet.files import write_atomically
from dropnet.images import load_crop
from dropnet.scoring.metrics import Confusion

FIGURES = Path(__file__).with_name("crossroad-0230.json")
# Our attribute: its column in the output, and whether that column says the opposite.
SHARED = {
    "female": (0, True),
    "long_hair": (6, False),
    "short_sleeves": (4, True),
    "short_lower": (5, True),
    "hat": (3, False),
    "backpack": (2, False),
}
_NETWORK = "crossroad-0230/person-attributes-recognition-crossroad-0230.xml"
_OUTPUT = "453"
_SIZE = InputSize(height=160, width=80)


def balanced_accuracies(test_set: str) -> dict[str, float]:
    """By attribute, at a threshold of 0.5, as they were last measured."""
    return json.loads(FIGURES.read_text(encoding="utf-8"))[test_set]["balanced"]


def mean_balanced_accuracy(test_set: str) -> float:
    return float(np.mean(list(balanced_accuracies(test_set).values())))


def compiled(xml: Path) -> Any:
    if not xml.is_file():
        raise DropnetError(f"There is no file {xml}.")
    # Importing OpenVINO's converter reports usage, and the runtime works without it.
    sys.modules["openvino.tools.ovc"] = None
    try:
        import openvino
    except ImportError as error:
        raise DropnetError("--reference needs OpenVINO: pip install openvino") from error

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return openvino.Core().compile_model(xml, "CPU", settings)


def measure(data: Path) -> None:
    network = compiled(data / _NETWORK)
    columns, opposite = map(list, zip(*SHARED.values(), strict=True))
    figures = {}
    for name, (copy,) in SUITES["pedestrian"].sets.items():
        crops = crops_to_test(data / copy.folder)
        planes = (load_crop(path, _SIZE).transpose(2, 0, 1)[None, ::-1] for path in crops.paths)
        scores = np.array([network(bgr.astype(np.float32))[_OUTPUT].ravel() for bgr in planes])
        tags = (scores[:, columns] >= 0.5) != opposite
        balanced = Confusion.count(tags, crops.labels_for(list(SHARED))).metric("balanced")
        by_attribute = dict(zip(SHARED, balanced.round(2).tolist(), strict=True))
        figures[name] = {"crops": len(crops), "balanced": by_attribute}
    write_atomically(FIGURES, (json.dumps(figures, indent=2) + "\n").encode())
