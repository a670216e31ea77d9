"""Scores a model's test sets, each once, with the code of `dropnet eval`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from suites import Suite, letterboxed, shrink, without_colour

from dropnet import DropnetError, Tagger
from dropnet.arrays import Indices, Pixels
from dropnet.data import LabelledCrops, part_to_test, read_data_set
from dropnet.images import decode
from dropnet.model.spec import ModelSpec
from dropnet.model.thresholds import DecisionRule, rules_by_set
from dropnet.model_folder import ModelFolder
from dropnet.results import Result
from dropnet.scoring.evaluation import Evaluation, Scored, score_labelled

SAMPLE_CROPS = 1000


@dataclass(frozen=True)
class ScoredCopy:
    title: str
    crops: LabelledCrops
    scored: Scored


@dataclass(frozen=True)
class Measured:
    tagger: Tagger
    suite: Suite
    copies: dict[str, ScoredCopy]  # by folder

    @classmethod
    def of(cls, model: Path, suite: Suite, data: Path) -> "Measured":
        precision = "fp32" if ModelFolder.open(model).spec.is_large else "auto"
        tagger, copies = Tagger(model, device="cpu", precision=precision), {}
        for copy in (copy for copies in suite.sets.values() for copy in copies):
            crops = crops_to_test(data / copy.folder)
            crops = crops.take(np.arange(0, len(crops), copy.step))
            labels = crops.labels_in(tagger.model.spec)
            scored = score_labelled(tagger, crops.paths, labels, _refuse_error)
            copies[copy.folder] = ScoredCopy(copy.title, crops, scored)
        return cls(tagger, suite, copies)

    @property
    def spec(self) -> ModelSpec:
        return self.tagger.model.spec

    @property
    def rules(self) -> dict[str, DecisionRule]:
        return rules_by_set(self.spec, self.spec.thresholds)

    def copies_of(self, name: str) -> list[ScoredCopy]:
        return [self.copies[copy.folder] for copy in self.suite.sets[name]]

    def pooled(self, name: str) -> Scored:
        parts = [vars(copy.scored).values() for copy in self.copies_of(name)]
        return Scored(*map(np.concatenate, zip(*parts, strict=True)))

    def figures(self, name: str, only: Sequence[str] | None = None) -> Evaluation:
        return self.pooled(name).figures(self.rules, only)

    def changed_sample(self, folder: str) -> dict[str, Scored]:
        """The same crops as they are, in each other framing, and at each height."""
        copy = self.copies[folder]
        rows = _sample_rows(len(copy.crops))
        given, pixels = copy.scored.take(rows), [decode(copy.crops.paths[row]) for row in rows]
        changes: dict[str, Callable[[Pixels], Pixels]] = self.suite.framings | {
            f"shrunk to {height} px high": partial(shrink, height=height)
            for height in self.suite.heights
        }
        return {"as given": given} | {
            title: score_labelled(self.tagger, [*map(change, pixels)], given.labels, _refuse_error)
            for title, change in changes.items()
        }

    def padded_and_grey(self, folder: str) -> tuple[float, float]:
        """Returns the fractions of tags that survive padding, and of grey crops with a colour."""
        paths = self.copies[folder].crops.paths
        pixels = [decode(paths[row]) for row in _sample_rows(len(paths))]
        plain, padded, grey = (
            [set(result.tags) for result in self.tagger.tag(crops)]
            for crops in (pixels, map(letterboxed, pixels), map(without_colour, pixels))
        )
        kept = sum(len(before & after) for before, after in zip(plain, padded, strict=True))
        colours = {name for name in self.spec.attributes if name.startswith(("upper_", "lower_"))}
        colours |= {f"{colour}_hair" for colour in ("black", "blond", "brown")}
        return kept / sum(map(len, plain)), np.mean([bool(tags & colours) for tags in grey])


def _sample_rows(count: int) -> Indices:
    return np.random.default_rng(0).permutation(count)[:SAMPLE_CROPS]


def crops_to_test(folder: Path) -> LabelledCrops:
    data = read_data_set(folder)
    if data.missing:
        raise DropnetError(f"{data.missing[0]} is missing. Lay out {folder} again.")
    return part_to_test(data)


def _refuse_error(result: Result) -> None:
    """A figure on fewer crops would not compare with the others."""
    if result.error:
        raise DropnetError(f"{result.source}: {result.error.message}")
