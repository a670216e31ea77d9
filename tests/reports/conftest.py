import numpy as np
import pytest
from PIL import Image

from dropnet.arrays import InputSize
from dropnet.model.spec import THRESHOLD_SETS, DataSource, Provenance, Vocabulary
from dropnet.runs.migration import FORMAT_VERSION
from dropnet.runs.run_folder import Outcome, Run, ScoredLabels, write_run, write_scored_labels
from dropnet.scoring.calibration import Calibration
from dropnet.train.history import Epoch
from dropnet.train.recipe import Recipe


@pytest.fixture
def make_run(tmp_path):
    """Writes `run/`, and its crops as `data/crops/0.png` and so on. The last crop is held out."""

    def make_run(attributes, labels, doubts, *, groups=None, files=None, outcome=None, **scored):
        labels, doubts = np.array(labels, np.float32), np.array(doubts, np.float32)
        count = len(labels)
        files = files or [f"{row}.png" for row in range(count)]
        paths = [tmp_path / "data/crops" / name for name in files]
        for row, path in enumerate(paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (16, 32), (row * 40 % 256, 90, 90)).save(path)
        usual = {
            "identities": [f"p{row}" for row in range(count)],
            "held_out": np.arange(count) == count - 1,
            "scores": np.nan_to_num(np.abs(labels - doubts), nan=0.5),
            "times_dropped": np.zeros(labels.shape, np.intp),
        }
        scored = ScoredLabels(paths, labels=labels, doubts=doubts, **usual | scored)
        usual = {
            "history": (Epoch(1.0, 1.0, 0.0),),
            "calibration": Calibration((), ()),
            "thresholds": {name: dict.fromkeys(attributes, 0.5) for name in THRESHOLD_SETS},
        }
        source = DataSource("Figures", "Their makers", "Research only")
        run = Run(
            FORMAT_VERSION,
            Recipe(),
            Vocabulary(tuple(attributes), groups or {}),
            InputSize(32, 16),
            Provenance((source,), count - 1, 1, "test_resnet", False, "drop", 1, "0"),
            "0" * 64,
            Outcome(**usual | (outcome or {})),
            label_sources=(source,),
        )
        folder = tmp_path / "run"
        folder.mkdir(exist_ok=True)
        write_run(folder, run)
        write_scored_labels(folder, scored)
        return folder, run, scored

    return make_run
