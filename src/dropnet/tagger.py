"""`Tagger`: images in, result records out."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from PIL import Image

from dropnet.arrays import Crops, Decisions, Embeddings, Pixels, Scores
from dropnet.crop_checks import is_blank, mask_colours
from dropnet.errors import DropnetError, ImageError
from dropnet.files import path_text
from dropnet.images import ImageInput, check_image, decode, resize
from dropnet.images.boxes import Box, as_boxes, cut
from dropnet.images.padding import trim_padding
from dropnet.model.thresholds import DecisionRule, rounded
from dropnet.model_folder import ModelFolder
from dropnet.results import Numbers, Reason, Result, Track
from dropnet.runners import Runner, open_feature_runner, open_runner
from dropnet.runners.base import score_in_batches
from dropnet.runners.batching import BATCH_BYTES, BATCH_SIZE, batches, map_batches, usual_threads
from dropnet.scenes.detections import with_attributes

if TYPE_CHECKING:
    from supervision import Detections

    from dropnet.scenes.scene import SceneTagger

MIN_SIDE = 12
# Long batches spread NumPy's cost for each call. Several threads need short ones to share the work.
_LONE_THREAD_BATCH = 128
_SMALL_CROP_BYTES = 2**16  # Beside a larger crop's network, that cost is negligible.
_DETECT_ADVICE = "For a whole scene, use --detect (tag_scene in Python, ?detect=true over REST)."
_Done = TypeVar("_Done")


@dataclass(slots=True)
class Prepared:
    """An image as the network takes it, or why there is none. The rest goes into its record."""

    source: str
    crop: Pixels | None = None
    withheld: Reason | None = None
    error: Reason | None = None
    box: Box | None = None
    box_id: str | None = None
    confidence: float | None = None
    frame: int | None = None
    time: float | None = None
    track: Track | None = None
    model: str | None = None
    person: int | None = None


class _Batch(list[Prepared]):
    """Items whose crops already lie in one array."""

    crops: Crops


_Pending: TypeAlias = Prepared | tuple[str, ImageInput]  # or its source, and what to decode


class Tagger:
    """Tags crops with one model. Threads may share it, and it can be pickled.

    `model` is a shipped name or a model folder. `thresholds` names a threshold set, and
    `overrides` replaces single thresholds of it, as in `{"hat": 0.7}`. `all_tags` also shows the
    attributes that are marked subjective or unusable. `attributes` keeps only the named ones.
    `detector` is an ONNX file for `tag_scene`, in place of the default one.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        thresholds: str = "f1",
        overrides: Mapping[str, float] | None = None,
        all_tags: bool = False,
        attributes: Iterable[str] | None = None,
        detector: str | os.PathLike[str] | None = None,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise DropnetError(f"threads must be at least 1, not {threads}.")
        self.model = ModelFolder.open(model)
        self.rule = DecisionRule.choose(
            self.model.spec, thresholds, overrides, all_tags=all_tags, attributes=attributes
        )
        self.attributes = self.rule.attributes
        self.detector = detector
        self.runner = open_runner(self.model, device, precision)
        self.device, self.precision = self.runner.device, self.runner.precision
        self.threads = threads or usual_threads()
        self.batch_size = self.runner.batch_size
        self._crop_shape = self.model.spec.input_size.height, self.model.spec.input_size.width, 3
        # Allocates a batch. A worker process replaces it, to share its batches with a GPU.
        self.batch_memory: Callable[..., Any] = partial(np.empty, dtype=np.uint8)
        self._loading = threading.Lock()
        self._scenes: SceneTagger | None = None
        self._check_graph()
        # Fixed now, since the working folder may be another when this is pickled.
        self._reopen = partial(
            _reopen,
            self.model.location(),
            self.model.model_hash,
            detector=Path(detector).absolute()
            if detector and Path(detector).exists()
            else detector,
            device=device,
            precision=precision,
            threads=threads,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the settings, and not the weights. Loading it opens the model again."""
        return self._reopen, (), {"rule": self.rule, "attributes": self.attributes}

    def tag(self, images: Iterable[ImageInput], *, bgr: bool = False) -> list[Result]:
        """One result for each image, in order. One that cannot be read gets an error record.

        An image is a path, an encoded file's bytes, a PIL image, or a uint8 [H, W, 3] array in
        RGB order. `bgr=True` says that arrays are in OpenCV's order.
        """
        return list(chain.from_iterable(self.map_prepared(self.tag_prepared, images, bgr=bgr)))

    def stream(self, images: Iterable[ImageInput], *, bgr: bool = False) -> Iterator[Result]:
        """Like `tag`, but yields results as they come, in constant memory.

        An iterator is read in a thread of its own, so that results come while it waits for more.
        """
        live = not isinstance(images, Sequence | np.ndarray)
        return chain.from_iterable(self.map_prepared(self.tag_prepared, images, bgr=bgr, live=live))

    def embed(self, images: Iterable[ImageInput], *, bgr: bool = False) -> Embeddings:
        """The features that the classifier reads, as float32 [N, D].

        It takes what `tag` takes, and raises `ImageError` for an image that cannot be read.
        """

        def embed_batch(prepared: Sequence[Prepared]) -> Embeddings:
            for item in prepared:
                if item.error:
                    raise ImageError(item.error.code, f"{item.source}: {item.error.message}")
            return self.score_and_embed(prepared)[1]

        parts = list(self.map_prepared(embed_batch, images, bgr=bgr))
        return np.concatenate(parts or [embed_batch([])])

    def tag_scene(
        self, image: ImageInput, *, bgr: bool = False, source: str | None = None
    ) -> list[Result]:
        """Detects the faces or people in a whole picture, and returns a result for each."""
        return self.scenes.tag(image, bgr=bgr, source=source)

    def tag_boxes(
        self, image: ImageInput, boxes: Any, *, bgr: bool = False, source: str | None = None
    ) -> list[Result]:
        """One result for each box, in order. The image is decoded once.

        `boxes` is [N, 4] as x1, y1, x2, y2 in pixels of the upright image, or a
        `supervision.Detections`.
        """
        check_image("image", image)
        if source is None:
            source = path_text(image) if isinstance(image, str | os.PathLike) else "image"
        prepared = self.prepare_boxes(source, image, as_boxes(boxes), bgr=bgr)
        batched = batches(prepared, length=self.batch_size)
        return list(chain.from_iterable(map(self.tag_prepared, batched)))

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

    @property
    def scenes(self) -> "SceneTagger":
        """What `tag_scene` runs. Its detector is loaded at the first use."""
        from dropnet.scenes.scene import SceneTagger

        with self._loading:
            self._scenes = self._scenes or SceneTagger(self, self.detector)
            return self._scenes

    @cached_property
    def feature_runner(self) -> Runner:
        """Like `runner`, but each row goes on with the features. It is opened at the first use."""
        return open_feature_runner(self.model, self.device, self.precision)

    # The steps of tagging, for callers that make their own batches: prepare, score, results.

    def map_prepared(
        self,
        work: Callable[[list[Prepared]], _Done],
        images: Iterable[ImageInput],
        *,
        bgr: bool = False,
        live: bool = False,
    ) -> Iterator[_Done]:
        """Prepares the images in batches, on all threads, and yields `work` of each in order."""
        if isinstance(images, str | bytes | bytearray | os.PathLike | Image.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4 and images.dtype == np.uint8
        ):
            raise TypeError("Give a list of images. For one image: tagger.tag([image])[0]")

        def run(batch: list[_Pending]) -> _Done:
            return work(self._prepare_batch(batch))

        pending = (self._take(index, image, bgr) for index, image in enumerate(images))
        length = self.batch_size
        if self.threads == 1 and math.prod(self._crop_shape) <= _SMALL_CROP_BYTES:
            length = max(length, _LONE_THREAD_BATCH)
        cut_up = partial(batches, size_of=_EncodedSizes(), length=length)
        return map_batches(run, pending, cut_up, self.threads, live=live)

    def prepare(
        self, source: str, image: ImageInput, *, bgr: bool = False, out: Pixels | None = None
    ) -> Prepared:
        """Decodes and resizes one crop. If that fails, the item holds the error."""
        try:
            pixels = decode(image, bgr=bgr, for_size=self.model.spec.input_size)
            return self._prepare_crop(source, pixels, None, out)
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

    def tag_prepared(
        self, prepared: Sequence[Prepared], numbers: Numbers | None = None
    ) -> list[Result]:
        return self.results(prepared, self.score(prepared), self.rule, numbers)

    def score(self, prepared: Sequence[Prepared]) -> Scores:
        """A row for each item that has a crop, and a column for each of the model's attributes."""
        crops = self._stacked(prepared)
        if not len(crops):
            return np.empty((0, len(self.model.spec.attributes)), np.float32)
        return self._checked(crops, score_in_batches(self.runner, crops, self.batch_size))

    def score_and_embed(self, prepared: Sequence[Prepared]) -> tuple[Scores, Embeddings]:
        """What `score` gives, and the same crops' features, from one pass of the network."""
        crops, attributes = self._stacked(prepared), len(self.model.spec.attributes)
        # An empty batch runs a blank crop, to learn how many features there are.
        some = crops if len(crops) else self._blank_crops(1)
        rows = score_in_batches(self.feature_runner, some, self.batch_size)[: len(crops)]
        return self._checked(crops, rows[:, :attributes]), rows[:, attributes:].astype(np.float32)

    def results(
        self,
        prepared: Sequence[Prepared],
        scores: Scores,
        rule: DecisionRule,
        numbers: Numbers | None = None,
    ) -> list[Result]:
        """A record for each item. `scores` has a row for each one that has a crop.

        `numbers` makes each row's `vector` and `scores`, in place of a list and a dictionary.
        """
        numbers, shown = numbers or partial(_in_python, rule.attributes), rule.shown
        decisions = rule.decide(scores)
        rows = zip(
            numbers(decisions[:, rule.columns], rounded(scores)[:, rule.columns]),
            decisions[:, rule.shown_columns].tolist(),
            rule.rejects(scores).tolist(),
            strict=True,
        )
        results = []
        for item in prepared:
            tags = vector = by_name = None
            withheld = None if item.error else item.withheld
            if item.crop is not None:
                (vector, by_name), tagged, rejected = next(rows)
                tags = list(compress(shown, tagged))
                withheld = withheld or (self._rejection(item) if rejected else None)
            if withheld:
                tags, vector = [], None
            results.append(
                Result(
                    item.source,
                    tags,
                    vector,
                    by_name,
                    withheld,
                    item.error,
                    box=list(item.box) if item.box else None,
                    box_id=item.box_id,
                    confidence=item.confidence,
                    frame=item.frame,
                    time=item.time,
                    track=item.track,
                    model=item.model,
                    person=item.person,
                )
            )
        return results

    def withheld(
        self, item: Prepared, scores: Scores, rule: DecisionRule | None = None
    ) -> Reason | None:
        """Why a readable image gets no tags, if it gets none. `scores` is its one row."""
        rejected = (rule or self.rule).rejects(np.atleast_2d(scores))[0]
        return item.withheld or (self._rejection(item) if rejected else None)

    def _rejection(self, item: Prepared) -> Reason:
        subject = self.model.spec.subject or "crop"
        if item.confidence is not None:
            cause = f"What the detector found does not look like one {subject}."
            return Reason("not_a_crop", cause)
        advice = "Check the box." if item.box else _DETECT_ADVICE
        return Reason("not_a_crop", f"It does not look like one {subject}. {advice}")

    def _prepare_batch(self, pending: list[_Pending]) -> "_Batch":
        """Resizes each image straight into its row of the network's input."""
        batch, filled = _Batch(), 0
        crops = self.batch_memory((len(pending), *self._crop_shape))
        for item in pending:
            if isinstance(item, tuple):
                item = self.prepare(item[0], item[1], out=crops[filled])
            elif item.crop is not None:
                crops[filled] = item.crop
            batch.append(item)
            filled += item.crop is not None
        batch.crops = crops[:filled]
        return batch

    def _prepare_crop(
        self, source: str, pixels: Pixels, box: Box | None = None, out: Pixels | None = None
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
        return Prepared(source, crop, withheld, None, box)

    def _take(self, index: int, image: ImageInput, bgr: bool) -> _Pending:
        """Names an image. What its owner may reuse or close after yielding it is read at once."""
        if isinstance(image, (str, os.PathLike)):
            return path_text(image), image
        source = f"images[{index}]"
        if isinstance(image, (bytes, bytearray)):
            return source, bytes(image)
        check_image(source, image)
        return self.prepare(source, image, bgr=bgr)

    def _stacked(self, prepared: Sequence[Prepared]) -> Crops:
        if isinstance(prepared, _Batch):
            return prepared.crops
        crops = [item.crop for item in prepared if item.crop is not None]
        return np.array(crops) if crops else self._blank_crops(0)

    def _blank_crops(self, count: int) -> Crops:
        return np.zeros((count, *self._crop_shape), np.uint8)

    def _checked(self, crops: Crops, scores: Scores) -> Scores:
        if not np.isfinite(scores).all():
            raise DropnetError(
                f"{self.model.name} gave scores that are not numbers, in {self.precision} on "
                f"{self.device}. Use another precision."
            )
        return mask_colours(self.model.spec, crops, scores)

    def _check_graph(self) -> None:
        problem = f"The graph in {self.model.path} does not fit its spec.json"
        try:
            scores = self.runner(self._blank_crops(1))
        except DropnetError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise DropnetError(f"{problem}: {error}") from error
        if scores.shape != (1, count := len(self.model.spec.attributes)):
            raise DropnetError(f"{problem}: it gives {scores.shape[-1]} scores for {count} names.")


def failed(source: str, error: Reason, boxes: Sequence[Box] | None) -> list[Prepared]:
    """An error for each of an image's boxes, and one if it has none."""
    each = [Prepared(source, error=error, box=box) for box in boxes or ()]
    return each or [Prepared(source, error=error)]


def _in_python(
    names: Sequence[str], decisions: Decisions, scores: Scores
) -> Iterator[tuple[list[int], dict[str, float]]]:
    by_name = (dict(zip(names, row, strict=True)) for row in scores.tolist())
    return zip(decisions.view(np.uint8).tolist(), by_name, strict=True)


def _reopen(model: str, model_hash: str, **options: Any) -> Tagger:
    tagger = Tagger(model, **options)
    if tagger.model.model_hash != model_hash:
        raise DropnetError(f"The model {model} has changed since this Tagger was pickled.")
    return tagger


class _EncodedSizes:
    """Estimates files' sizes, to size a batch. A few files after a small one count as small."""

    def __init__(self) -> None:
        self._size = self._alike = 0

    def __call__(self, pending: _Pending) -> int:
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
