"""Holds a model to export's parity gate on this CPU, against FP32 scores from another one.

Usage: gate.py MODEL REFERENCE.npz
"""

import sys

import numpy as np

from dropnet.model.thresholds import rules_by_set
from dropnet.model_folder import ModelFolder
from dropnet.runners import open_runner
from dropnet.scoring.parity import MAX_DIFFERENCES, Reference, check_decisions, check_scores

FP32_CROPS = 4  # Emulated floating point is slow.

if __name__ == "__main__":
    model, saved = ModelFolder.open(sys.argv[1]), np.load(sys.argv[2])
    crops, scores, mask = saved["crops"], saved["scores"], model.spec.mask()
    results = {
        "FP32": check_scores(
            open_runner(model, "cpu", "fp32"),
            Reference("the host's FP32", crops[:FP32_CROPS], scores[:FP32_CROPS], mask=mask),
            [FP32_CROPS],
        ),
        "INT8": check_decisions(
            open_runner(model, "cpu", "int8"),
            Reference("the host's FP32", crops, scores, mask=mask),
            rules_by_set(model.spec, model.spec.thresholds),
            max_difference=MAX_DIFFERENCES["int8"],
        ),
    }
    for precision, parity in results.items():
        print(f"{precision}: {parity.failure or parity.summary()}")
    sys.exit(not all(parity.passed for parity in results.values()))
