"""Leaves out each step of the INT8 quantisation in turn, and runs export's parity check.

    python benchmarks/int8_ablation.py RUN [TRAINING_CROPS]

RUN is a finished run folder. Prints a Markdown table. Agreement and points lost are those of the
worst threshold set. The score error is the root mean square over all crops and attributes.
"""

import sys
from contextlib import ExitStack
from copy import deepcopy
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

from dropnet.export.card import markdown_table
from dropnet.export.graph import to_onnx
from dropnet.export.int8 import equalise, quantise, rounding
from dropnet.export.job import parity_sample
from dropnet.model.thresholds import rules_by_set
from dropnet.runners.base import score_in_batches
from dropnet.runners.onnx_runtime import CpuRunner
from dropnet.runs.run_folder import read_run, read_samples
from dropnet.runs.weights import read_network
from dropnet.scoring.parity import Reference, check_decisions

# Each step's function, and what stands in for it when the step is left out.
STEPS = {
    "channel scaling": (equalise, "_rescale", lambda *_: None),
    "channel centring": (equalise, "_shift", lambda *_: None),
    "shortcut scales": (equalise, "_with_shortcut_scales", deepcopy),
    "MSE ranges": (quantise, "_least_error", lambda _, low, high: (low, high)),
    "GPTQ": (rounding, "_round", lambda levels, *_: levels.round()),
    "bias correction": (rounding, "_mean_error", lambda *_: 0),
}


def main(folder, count=1024):
    run, samples = read_run(folder), read_samples(folder)
    graph = to_onnx(read_network(folder, run), run.outcome.calibration, run.input_size)
    training = samples.training_crops[:count]
    crops, labels = parity_sample(samples, mirror=run.recipe.augmentation.mirror)
    expected = score_in_batches(CpuRunner(graph.SerializeToString(), "fp32"), crops)
    reference = Reference("FP32", np.arange(len(crops)), expected, labels)
    rules = rules_by_set(run.vocabulary, run.outcome.thresholds)

    @cache  # Each stage is computed once for the left-out steps that concern it.
    def stage(module, left_out):
        if module is equalise:
            return equalise.equalised(graph, training)
        model = staged(equalise, left_out)
        if module is quantise:
            return quantise.activation_ranges(model, quantise.quantised_tensors(model), training)
        return rounding.with_rounded_weights(model, training)

    def staged(module, left_out):
        return stage(module, tuple(s for s in left_out if STEPS[s][0] in (equalise, module)))

    def row(title, left_out):
        with ExitStack() as patches:
            for step in left_out:
                patches.enter_context(patch.object(*STEPS[step]))
            int8 = quantise.quantise(*staged(rounding, left_out), staged(quantise, left_out))
        scores = score_in_batches(CpuRunner(int8.SerializeToString(), "int8"), crops)
        parity = check_decisions(scores.__getitem__, reference, rules, [64])
        return [
            title,
            f"{min(parity.agreement.values()):.2f}",
            f"{max(parity.points_lost.values()):.2f}",
            f"{np.sqrt(np.square(scores - expected).mean()):.4f}",
            "passes" if parity.passed else "fails",
        ]

    rows = [row("All steps", ()), *(row(f"Without {step}", (step,)) for step in STEPS)]
    rows.append(row("None of them", tuple(STEPS)))
    print(markdown_table(["", "Agreement, %", "Points lost", "Score error", "Check"], rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
