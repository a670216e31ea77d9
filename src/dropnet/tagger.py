"""`Tagger`: images in, result records out."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from dropnet.arrays import Pixels, Scores
from dropnet.batching import BATCH_BYTES, BATCH_SIZE, batches, map_in_order, usual_threads
from dropnet.boxes import Box, as_boxes, cut
from dropnet.detections import with_attributes
from dropnet.errors import DropnetError, ImageError
from dropnet.files import path_text
from dropnet.images import ImageInput, decode, resize
from dropnet.model_folder import ModelFolder
from dropnet.results import Reason, Result
from dropnet.runners import open_runner
from dropnet.thresholds import DecisionRule, rounded

if TYPE_CHECKING:
    from supervision import Detections

MIN_SIDE = 12
_LEAST_CONTRAST = 2  # a standard deviation, in levels of 255
_WIDE = 1.3  # times the input's width for its height, or a square's: a stride fills one
_BATCHES_AHEAD = 12  # Keeps a thread busy while the reader of the results waits for the disk.


@dataclass(frozen=True)
class Prepared:
    """An image as the network takes it, or why there is none."""

    source: str
    crop: Pixels | None = None
    withheld: Reason | None = None
    error: Reason | None = None
    box: Box | None = None
    wide: bool = False  # The resized crop no longer shows it.


class Tagger:
    """Tags crops with one model. Threads may share it.

    `model` is a shipped name or a model folder. `thresholds` names a threshold set, and
    `overrides` replaces single thresholds of it, as in `{"hat": 0.7}`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        thresholds: str = "f1",
        overrides: Mapping[str, float] | None = None,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise DropnetError(f"threads must be at least 1, not {threads}.")
        self.model = ModelFolder.open(model)
        self.attributes = self.model.spec.attributes
        self.rule = DecisionRule.choose(self.model.spec, thresholds, overrides)
        self.runner = open_runner(self.model, device, precision)
        self.device, self.precision = self.runner.device, self.runner.precision
        self.threads = threads or usual_threads()
        self._check_graph()

    def tag(self, images: Iterable[ImageInput], *, bgr: bool = False) -> list[Result]:
        """One result for each image, in order. One that cannot be read gets an error record.

        An image is a path, an encoded file's bytes, a PIL image, or a uint8 [H, W, 3] array in
        RGB order. `bgr=True` says that arrays are in OpenCV's order.
        """
        return list(self.stream(images, bgr=bgr))

    def stream(self, images: Iterable[ImageInput], *, bgr: bool = False) -> Iterator[Result]:
        """Like `tag`, but yields results as they come, in constant memory."""
        if isinstance(images, str | bytes | bytearray | os.PathLike | Image.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4 and images.dtype == np.uint8
        ):
            raise TypeError("Give a list of images. For one image: tagger.tag([image])[0]")

        def tag_batch(batch: list[tuple[str, ImageInput | Prepared]]) -> list[Result]:
            prepared = [
                image if isinstance(image, Prepared) else self.prepare(source, image, bgr=bgr)
                for source, image in batch
            ]
            return self.results(prepared, self.score(prepared), self.rule)

        named = (self._take(index, image, bgr) for index, image in enumerate(images))
        batched = batches(named, _EncodedSizes())
        tagged = map_in_order(tag_batch, batched, self.threads, ahead=_BATCHES_AHEAD)
        return chain.from_iterable(tagged)

    def tag_boxes(
        self, image: ImageInput, boxes: Any, *, bgr: bool = False, source: str | None = None
    ) -> list[Result]:
        """One result for each box, in order. The image is decoded once.

        `boxes` is [N, 4] as x1, y1, x2, y2 in pixels of the upright image, or a
        `supervision.Detections`.
        """
        if not isinstance(image, str | os.PathLike | bytes | bytearray):
            _check_decoded("image", image)
        if source is None:
            source = path_text(image) if isinstance(image, str | os.PathLike) else "image"
        results = []
        for batch in batches(self.prepare_boxes(source, image, as_boxes(boxes), bgr=bgr)):
            results += self.results(batch, self.score(batch), self.rule)
        return results

    def tag_detections(
        self, image: ImageInput, detections: "Detections", *, bgr: bool | None = None
    ) -> "Detections":
        """A copy of `detections`, with each one's attributes in its `data`."""
        if bgr is None and isinstance(image, np.ndarray):
            raise TypeError(
                "supervision's arrays are BGR and dropnet's are RGB, so say which this is: "
                "bgr=True or bgr=False."
            )
        results = self.tag_boxes(image, detections, bgr=bool(bgr)) if len(detections) else []
        return with_attributes(detections, results, self.attributes)

    def prepare(self, source: str, image: ImageInput, *, bgr: bool = False) -> Prepared:
        try:
            pixels = decode(image, bgr=bgr, for_size=self.model.spec.input_size)
            return self._prepare_crop(source, pixels)
        except ImageError as error:
            return Prepared(source, error=Reason.of(error))

    def prepare_boxes(
        self, source: str, image: ImageInput, boxes: Sequence[Box], *, bgr: bool = False
    ) -> Iterator[Prepared]:
        """One item for each box. An image that cannot be read gives at least one."""
        try:
            pixels = decode(image, bgr=bgr)
        except ImageError as error:
            yield from failed(source, Reason.of(error), boxes)
            return
        for box in boxes:
            try:
                yield self._prepare_crop(source, *cut(pixels, box))
            except ImageError as error:
                yield Prepared(source, error=Reason.of(error), box=box)

    def score(self, prepared: Sequence[Prepared]) -> Scores:
        """One row for each item that has a crop."""
        crops = [item.crop for item in prepared if item.crop is not None]
        scores = self.runner(np.stack(crops)) if crops else np.empty((0, len(self.attributes)))
        if not np.isfinite(scores).all():
            raise DropnetError(
                f"{self.model.name} gave scores that are not numbers, in {self.precision} on "
                f"{self.device}. Use another precision."
            )
        return scores

    def results(
        self, prepared: Sequence[Prepared], scores: Scores, rule: DecisionRule
    ) -> list[Result]:
        names = self.attributes
        rows = zip(rounded(scores).tolist(), rule.decide(scores).astype(int).tolist(), strict=True)
        results = []
        for item in prepared:
            box = list(item.box) if item.box else None
            if item.error:
                results.append(Result(item.source, error=item.error, box=box))
                continue
            values, vector = next(rows)
            if withheld := self.withheld(item, max(values)):
                vector = [0] * len(names)
            tags, by_name = list(compress(names, vector)), dict(zip(names, values, strict=True))
            results.append(Result(item.source, tags, vector, by_name, withheld, box=box))
        return results

    def withheld(self, item: Prepared, top_score: float) -> Reason | None:
        """Why a readable image gets no tags, if it gets none."""
        if item.withheld or top_score >= self.model.spec.floor_for(item.wide):
            return item.withheld
        return _not_a_crop(
            f"It does not look like one {self.model.spec.subject or 'crop'}", item.box
        )

    def _prepare_crop(self, source: str, pixels: Pixels, box: Box | None = None) -> Prepared:
        size = self.model.spec.input_size
        crop = resize(pixels, size)
        wide = pixels.shape[1] / pixels.shape[0] >= _WIDE * max(size.width / size.height, 1)
        return Prepared(source, crop, _too_small(pixels) or _blank(crop, box), box=box, wide=wide)

    def _take(self, index: int, image: ImageInput, bgr: bool) -> tuple[str, ImageInput | Prepared]:
        """Names an image. What its owner may reuse or close after yielding it is read at once."""
        if isinstance(image, str | os.PathLike):
            return path_text(image), image
        source = f"images[{index}]"
        if isinstance(image, bytes | bytearray):
            return source, bytes(image)
        _check_decoded(source, image)
        return source, self.prepare(source, image, bgr=bgr)

    def _check_graph(self) -> None:
        size = self.model.spec.input_size
        problem = f"The graph in {self.model.path} does not fit its spec.json"
        try:
            scores = self.runner(np.zeros((1, size.height, size.width, 3), np.uint8))
        except DropnetError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise DropnetError(f"{problem}: {error}") from error
        if scores.shape != (1, len(self.attributes)):
            raise DropnetError(
                f"{problem}: it gives {scores.shape[-1]} scores for {len(self.attributes)} names."
            )


def failed(source: str, error: Reason, boxes: Sequence[Box] | None) -> list[Prepared]:
    """An error for each of an image's boxes, and one if it has none."""
    each = [Prepared(source, error=error, box=box) for box in boxes or ()]
    return each or [Prepared(source, error=error)]


def _check_decoded(source: str, image: object) -> None:
    if isinstance(image, Image.Image):
        return
    if not isinstance(image, np.ndarray):
        raise TypeError(
            f"{source} is a {type(image).__name__}. Give a path, bytes, a PIL image or an array."
        )
    if image.dtype != np.uint8:
        raise TypeError(f"{source} has the type {image.dtype}. Give uint8 values from 0 to 255.")
    if image.ndim != 3 or image.shape[2] != 3:
        raise ValueError(f"{source} has the shape {image.shape}. Give [height, width, 3].")


def _too_small(pixels: Pixels) -> Reason | None:
    height, width, _ = pixels.shape
    if min(height, width) >= MIN_SIDE:
        return None
    return Reason(
        "too_small",
        f"At {width} x {height} pixels it cannot be judged: a side is under {MIN_SIDE}.",
    )


def _blank(crop: Pixels, box: Box | None) -> Reason | None:
    glance = crop[4::16, 4::16, 1].tobytes()  # Settles nearly every crop, and keeps the GIL.
    if max(glance) - min(glance) > 16 * _LEAST_CONTRAST:
        return None
    return (
        _not_a_crop("It is blank", box) if crop.std(axis=(0, 1)).max() < _LEAST_CONTRAST else None
    )


def _not_a_crop(cause: str, box: Box | None) -> Reason:
    advice = "Check the box, or use --detect" if box else "For a whole scene, use --detect"
    return Reason("not_a_crop", f"{cause}. {advice}.")


class _EncodedSizes:
    """Near enough to size a batch. The few files that follow a small one are taken for small."""

    def __init__(self) -> None:
        self._size = self._alike = 0

    def __call__(self, named: tuple[str, ImageInput | Prepared]) -> int:
        _, image = named
        if not isinstance(image, (str, os.PathLike)):
            return len(image) if isinstance(image, bytes) else 0
        if self._alike:
            self._alike -= 1
        else:
            with suppress(OSError, ValueError):  # Decoding reports it.
                self._size = Path(image).stat().st_size
            self._alike = BATCH_SIZE // 2 if self._size < BATCH_BYTES // BATCH_SIZE else 0
        return self._size
