"""The parity checks that a model's graphs pass before they are written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np

from dropnet.arrays import Crops, Indices, Labels, Pixels, Rows, Scores
from dropnet.crop_checks import lacks_colour, masked
from dropnet.errors import CheckFailed
from dropnet.export.graph_mask import with_mask
from dropnet.model.mask import Mask
from dropnet.model.spec import Parity, StoredPrecision
from dropnet.model.thresholds import DecisionRule
from dropnet.runners.base import score_in_batches
from dropnet.runners.onnx_runtime import CpuRunner
from dropnet.scoring.parity import Reference, check_decisions, check_scores

FP32_CROPS = 512
LARGE_INT8_CROPS = 256  # A large model would take an hour over a small model's sample.


@dataclass
class CheckedGraphs:
    """The graphs that have passed, and each check's result, by precision.

    Graphs and references come without the mask. It is added here, before they are checked.
    """

    log: Callable[[str], None]
    mask: Mask = field(default_factory=Mask)
    graphs: dict[StoredPrecision, bytes] = field(default_factory=dict)
    parity: dict[str, Parity] = field(default_factory=dict)

    def add_fp32(self, graph: bytes, reference: Reference) -> None:
        """Raises `CheckFailed` unless the graph gives the reference's scores."""
        graph, reference = with_mask(graph, self.mask), self._masked(reference)
        parity = self.parity["fp32"] = check_scores(CpuRunner(graph, "fp32"), reference)
        if not parity.passed:
            raise CheckFailed(f"FP32 failed parity, so nothing was written: {parity.failure}.")
        self.graphs["fp32"] = graph
        self.log(f"FP32 passed: {parity.summary()}.")

    def scores(self, crops: Crops) -> Scores:
        return score_in_batches(CpuRunner(self.graphs["fp32"], "fp32"), crops)

    def add_int8(
        self, graph: bytes, crops: Crops, labels: Labels, rules: Mapping[str, DecisionRule]
    ) -> None:
        """Leaves the graph out unless it decides as the FP32 graph does."""
        reference = Reference("FP32", crops, self.scores(crops), labels)
        self.add_int8_against(graph, reference, rules)

    def add_int8_against(
        self, graph: bytes, reference: Reference, rules: Mapping[str, DecisionRule], **limits: Any
    ) -> None:
        """The same, against any reference. `limits` are those of `check_decisions`."""
        graph, reference = with_mask(graph, self.mask), self._masked(reference)
        parity = check_decisions(CpuRunner(graph, "int8"), reference, rules, **limits)
        self.parity["int8"] = parity
        if parity.passed:
            self.graphs["int8"] = graph
            self.log(f"INT8 passed: {parity.summary()}.")
        else:
            self.log(f"INT8 is left out: {parity.failure}.")

    def _masked(self, reference: Reference) -> Reference:
        scores = masked(self.mask, reference.crops, reference.scores)
        return replace(reference, scores=scores, mask=self.mask)


def visible_labels(colour_columns: Sequence[int], crops: Rows, labels: Labels) -> Labels:
    """Leaves out the colour labels of crops without colour, where the model gives no answer."""
    labels = labels.copy()
    for start in range(0, len(crops), FP32_CROPS):
        rows = start + np.flatnonzero(lacks_colour(crops[start : start + FP32_CROPS]))
        labels[np.ix_(rows, np.array(colour_columns, np.intp))] = np.nan
    return labels


def augmented_sample(crops: Rows, count: int) -> tuple[Crops, Indices]:
    """Draws `count` crops, with augmented copies once each is used, and gives each one's row."""
    rng = np.random.default_rng(0)
    rows = np.resize(rng.permutation(len(crops)), count)
    sample = crops[rows]
    for copy in sample[len(crops) :]:
        copy[:] = _augmented(copy, rng)
    return sample, rows


def _augmented(crop: Pixels, rng: np.random.Generator) -> Pixels:
    """Moves, flips and relights a crop, as another detector and camera might deliver it."""
    height, width, _ = crop.shape
    move = cv2.getRotationMatrix2D(
        (width / 2, height / 2), angle=rng.uniform(-8, 8), scale=rng.uniform(0.9, 1.2)
    )
    move[:, 2] = move[:, 2] + rng.uniform(-0.06, 0.06, 2) * (width, height)
    moved = cv2.warpAffine(crop, move, (width, height), borderMode=cv2.BORDER_REFLECT)
    if rng.random() < 0.5:
        moved = cv2.flip(moved, 1)
    gains = rng.uniform(0.7, 1.2) * rng.uniform(0.9, 1.1, 3)
    lighting = np.column_stack([np.diag(gains), np.full(3, rng.uniform(-15, 15))])
    return np.asarray(cv2.transform(moved, lighting), np.uint8)
