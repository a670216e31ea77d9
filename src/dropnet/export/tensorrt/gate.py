"""Checks an engine, or a graph for one, against the model's FP32 file, and times it."""

import statistics
import timeit
from collections.abc import Sequence
from functools import cached_property

from dropnet.arrays import Crops
from dropnet.model.spec import Parity
from dropnet.model.thresholds import rules_by_set
from dropnet.model_folder import ModelFolder
from dropnet.runners import open_runner
from dropnet.runners.base import Runner, score_in_batches
from dropnet.scoring.parity import (
    BATCH_SIZES,
    MAX_DIFFERENCES,
    Reference,
    ScoreCrops,
    check_decisions,
    check_scores,
)


class Gate:
    """The parity check on these crops, which have no labels."""

    def __init__(self, model: ModelFolder, crops: Crops) -> None:
        self.model, self.crops = model, crops

    def check(
        self, runner: ScoreCrops, precision: str, batch_sizes: Sequence[int] = BATCH_SIZES
    ) -> Parity:
        if precision == "fp32":
            return check_scores(runner, self._reference, batch_sizes)
        rules = rules_by_set(self.model.spec, self.model.spec.thresholds)
        limit = MAX_DIFFERENCES[precision]
        return check_decisions(runner, self._reference, rules, batch_sizes, max_difference=limit)

    @cached_property
    def _reference(self) -> Reference:
        fp32 = open_runner(self.model, "cpu", "fp32")
        scores = score_in_batches(fp32, self.crops)
        return Reference("FP32", self.crops, scores, mask=self.model.spec.mask())


def crops_per_second(runner: Runner, crops: Crops, repeats: int = 50) -> float:
    """The median speed at the runner's batch size, with the copies to and from the GPU."""
    batch = crops[: runner.batch_size]
    seconds = timeit.repeat(lambda: runner(batch), number=1, repeat=repeats)
    return len(batch) / statistics.median(seconds)
