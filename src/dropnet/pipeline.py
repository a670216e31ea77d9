"""From images to a batch of records, in three steps: prepare, score and decide."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct, structs

from dropnet.arrays import Crops, Decisions, Embeddings, Floats, Pixels, Scores
from dropnet.crop_checks import MIN_SIDE, is_blank
from dropnet.errors import DropnetError, ImageError
from dropnet.images import ImageInput, decode, resize, rotated
from dropnet.images.boxes import Box, cut
from dropnet.images.padding import trim_padding
from dropnet.model.thresholds import DecisionRule, rounded
from dropnet.model_folder import ModelFolder
from dropnet.results import WHOLE_IMAGE, Batch, Place, Reason
from dropnet.runners import Runner, open_feature_runner
from dropnet.runners.base import score_in_batches
from dropnet.runners.batching import BATCH_BYTES, BATCH_SIZE, batches, map_batches

# Long batches spread NumPy's cost for each call. Several threads need short ones to share the work.
_LONE_THREAD_BATCH = 128
_SMALL_CROP_BYTES = 2**16  # Beside a larger crop's network, that cost is negligible.
_DETECT_ADVICE = "For a whole scene, use --detect (tag_scene in Python, ?detect=true over REST)."


class Prepared(Struct, frozen=True):
    """An image as the network takes it, or why there is none."""

    source: str
    crop: Pixels | None = None
    withheld: Reason | None = None
    error: Reason | None = None
    place: Place = WHOLE_IMAGE
    aspect: float = 1  # its width over its height, before it was resized

    def at(self, **place: Any) -> "Prepared":
        """A copy with more of its place filled in."""
        return structs.replace(self, place=structs.replace(self.place, **place))


Pending: TypeAlias = Prepared | tuple[str, ImageInput]  # or its source, and what to decode


@dataclass(frozen=True)
class Pipeline:
    """One model on one back end, under one decision rule. Threads may share it."""

    model: ModelFolder
    rule: DecisionRule
    runner: Runner
    threads: int = 1
    feature_runner: Runner | None = None  # With one, each batch also holds embeddings.

    def check(self) -> None:
        """Runs the network once, and raises `DropnetError` if it does not fit the spec."""
        problem = f"The graph in {self.model.path} does not fit its spec.json"
        try:
            scores = self.runner(np.zeros((1, *self._crop_shape), np.uint8))
        except DropnetError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise DropnetError(f"{problem}: {error}") from error
        if scores.shape != (1, count := len(self.model.spec.attributes)):
            raise DropnetError(f"{problem}: it gives {scores.shape[-1]} scores for {count} names.")

    def with_embeddings(self) -> "Pipeline":
        runner = open_feature_runner(self.model, self.runner.device, self.runner.precision)
        return replace(self, feature_runner=runner)

    def tag(self, items: Sequence[Prepared]) -> Batch:
        return self.decide(items, *self.score(items))

    def tag_in_batches(self, items: Iterable[Prepared]) -> Iterator[Batch]:
        """Holds one batch of crops at a time, however many boxes an image has."""
        return map(self.tag, batches(items, length=self.runner.batch_size))

    def tag_all(self, images: Iterable[Pending], *, live: bool = False) -> Iterator[Batch]:
        """Takes the images through all three steps in batches, on all threads, and in order.

        If `live` input pauses, all that has come is finished.
        """

        def run(pending: list[Pending]) -> Batch:
            items, crops = self._prepare_batch(pending)
            return self.decide(items, *self._score_crops(crops))

        length = self.runner.batch_size
        if self.threads == 1 and math.prod(self._crop_shape) <= _SMALL_CROP_BYTES:
            length = max(length, _LONE_THREAD_BATCH)
        cut_up = partial(batches, size_of=_EncodedSizes(), length=length)
        return map_batches(run, images, cut_up, self.threads, live=live)

    def prepare(
        self, source: str, image: ImageInput, *, bgr: bool = False, out: Pixels | None = None
    ) -> Prepared:
        """Decodes and resizes one crop. If that fails, the item holds the error."""
        try:
            pixels = decode(image, bgr=bgr, for_size=self.model.spec.input_size)
            return self._prepare_crop(source, pixels, WHOLE_IMAGE, out)
        except ImageError as error:
            return Prepared(source, error=Reason.of(error))

    def prepare_boxes(
        self,
        source: str,
        image: ImageInput,
        boxes: Sequence[Box],
        *,
        bgr: bool = False,
        rotate: int | None = None,
    ) -> Iterator[Prepared]:
        """One item for each box. An image that cannot be read gives at least one."""
        try:
            pixels = rotated(decode(image, bgr=bgr), rotate)
        except ImageError as error:
            yield from failed(source, Reason.of(error), boxes)
            return
        for box in boxes:
            try:
                crop, clipped = cut(pixels, box)
                yield self._prepare_crop(source, crop, Place(box=list(clipped)))
            except ImageError as error:
                yield from failed(source, Reason.of(error), [box])

    def score(self, items: Sequence[Prepared]) -> tuple[Scores, Embeddings | None]:
        """A row for each item that has a crop, and a column for each of the model's attributes."""
        crops = [item.crop for item in items if item.crop is not None]
        return self._score_crops(np.array(crops, np.uint8))

    def decide(
        self,
        items: Sequence[Prepared],
        scores: Scores,
        embeddings: Embeddings | None = None,
        rule: DecisionRule | None = None,
    ) -> Batch:
        """`scores` and `embeddings` have a row for each item that has a crop."""
        rule = rule or self.rule
        scored = np.array([item.crop is not None for item in items], np.bool_)
        if len(scores) < len(items):
            scores = _spread(scores, scored)
            embeddings = None if embeddings is None else _spread(embeddings, scored)
        withheld = [item.withheld for item in items]
        for row in np.flatnonzero(scored & rule.rejects(scores, aspects(items))).tolist():
            withheld[row] = withheld[row] or self._rejection(items[row].place)
        decided = scored & np.array([reason is None for reason in withheld], np.bool_)
        unknown = self.unknown(scores) & decided[:, None]
        decisions = rule.decide(scores) & ~unknown & decided[:, None]
        errors, shown = [item.error for item in items], decisions[:, rule.shown_columns].tolist()
        return Batch(
            rule.attributes,
            [item.source for item in items],
            [item.place for item in items],
            [None if e else [*compress(rule.shown, t)] for e, t in zip(errors, shown, strict=True)],
            withheld,
            errors,
            scored,
            decided,
            rounded(scores[:, rule.columns]),
            decisions[:, rule.columns],
            unknown[:, rule.columns],
            embeddings,
        )

    def unknown(self, scores: Scores) -> Decisions:
        """Which scores stand for what their crop cannot show. The graph makes those exactly 0."""
        unknown: Decisions = (scores == 0) & self._may_be_unknown
        return unknown

    @cached_property
    def _may_be_unknown(self) -> Decisions:
        spec = self.model.spec
        return np.isin(range(len(spec.attributes)), spec.mask().columns)

    @cached_property
    def _crop_shape(self) -> tuple[int, int, int]:
        return self.model.spec.input_size.height, self.model.spec.input_size.width, 3

    def _prepare_batch(self, pending: list[Pending]) -> tuple[list[Prepared], Crops]:
        """Resizes each image straight into its row of the network's input."""
        items, filled = [], 0
        crops = np.empty((len(pending), *self._crop_shape), np.uint8)
        for item in pending:
            if isinstance(item, tuple):
                item = self.prepare(item[0], item[1], out=crops[filled])
            elif item.crop is not None:
                crops[filled] = item.crop
            items.append(item)
            filled += item.crop is not None
        return items, crops[:filled]

    def _prepare_crop(
        self, source: str, pixels: Pixels, place: Place, out: Pixels | None = None
    ) -> Prepared:
        spec = self.model.spec
        if spec.trim_padding:
            pixels = trim_padding(pixels)
        crop, withheld = resize(pixels, spec.input_size, out), None
        height, width, _ = pixels.shape
        if height < MIN_SIDE or width < MIN_SIDE:
            message = f"At {width} x {height} pixels it is too small: a side is under {MIN_SIDE}."
            withheld = Reason("too_small", message)
        elif is_blank(crop):
            withheld = Reason("not_a_crop", "It is blank: all of it has one colour.")
        return Prepared(source, crop, withheld, None, place, width / height)

    def _score_crops(self, crops: Crops) -> tuple[Scores, Embeddings | None]:
        runner, count = self.feature_runner or self.runner, len(self.model.spec.attributes)
        if len(crops):
            outputs = score_in_batches(runner, crops, self.runner.batch_size)
        elif self.feature_runner:  # A blank crop tells how many features there are.
            outputs = runner(np.zeros((1, *self._crop_shape), np.uint8))[:0]
        else:
            outputs = np.empty((0, count), np.float32)
        if not np.isfinite(outputs).all():
            raise DropnetError(
                f"{self.model.name} gave scores that are not numbers, in {runner.precision} on "
                f"{runner.device}. Use another precision."
            )
        features = outputs[:, count:].astype(np.float32) if self.feature_runner else None
        return outputs[:, :count], features

    def _rejection(self, place: Place) -> Reason:
        subject = self.model.spec.subject or "crop"
        if place.confidence is not None:
            cause = f"What the detector found does not look like one {subject}."
            return Reason("not_a_crop", cause)
        advice = "Check the box." if place.box else _DETECT_ADVICE
        return Reason("not_a_crop", f"It does not look like one {subject}. {advice}")


def aspects(items: Sequence[Prepared]) -> Floats:
    return np.array([item.aspect for item in items])


def failed(source: str, error: Reason, boxes: Sequence[Box] | None = None) -> list[Prepared]:
    """An error for each of an image's boxes, and one if it has none."""
    each = [Prepared(source, error=error, place=Place(box=list(box))) for box in boxes or ()]
    return each or [Prepared(source, error=error)]


def _spread(rows: Any, wanted: Any) -> Any:
    """The rows in the wanted places of a longer matrix, with zeros between them."""
    spread = np.zeros((len(wanted), rows.shape[1]), rows.dtype)
    spread[wanted] = rows
    return spread


class _EncodedSizes:
    """Estimates files' sizes, to size a batch. A few files after a small one count as small."""

    def __init__(self) -> None:
        self._size = self._alike = 0

    def __call__(self, pending: Pending) -> int:
        if isinstance(pending, Prepared):
            return 0
        _, image = pending
        if not isinstance(image, (str, os.PathLike)):
            return len(image) if isinstance(image, bytes) else 0
        if self._alike:
            self._alike -= 1
        else:
            with suppress(OSError, ValueError):  # Decoding reports it.
                self._size = Path(image).stat().st_size
            self._alike = BATCH_SIZE // 2 if self._size < BATCH_BYTES // BATCH_SIZE else 0
        return self._size
