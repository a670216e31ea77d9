"""Holds a model to export's parity gate on this CPU, against the scores of another one.

Export checked the INT8 file on thousands of labelled crops, which the examples cannot stand in for.
So the decisions that differed from FP32's there count too, with those that differ here.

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
    crops, scores, mask = saved["crops"], saved["fp32"], model.spec.mask()
    exported = model.spec.parity["int8"]
    results = {
        "FP32": check_scores(
            open_runner(model, "cpu", "fp32"),
            Reference("the host's FP32", crops[:FP32_CROPS], scores[:FP32_CROPS], mask=mask),
            [FP32_CROPS],
        ),
        "INT8": check_decisions(
            open_runner(model, "cpu", "int8"),
            Reference("FP32, through the host's INT8", crops, saved["int8"], mask=mask),
            rules_by_set(model.spec, model.spec.thresholds),
            max_difference=MAX_DIFFERENCES["fp16"],  # Both sides are INT8, so they are close.
            unequal_before={key: 100 - equal for key, equal in exported.agreement.items()},
        ),
    }
    for precision, parity in results.items():
        print(f"{precision}: {parity.failure or parity.summary()}")
        print(f"The largest difference: {parity.max_score_difference}")
    sys.exit(not all(parity.passed for parity in results.values()))
