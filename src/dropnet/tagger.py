"""`Tagger`: images in, result records out."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from dropnet.arrays import Embeddings
from dropnet.errors import DropnetError, ImageError
from dropnet.files import path_text
from dropnet.images import ImageInput, check_image, source_of
from dropnet.images.boxes import as_boxes
from dropnet.model.thresholds import DecisionRule
from dropnet.model_folder import ModelFolder
from dropnet.pipeline import Pending, Pipeline
from dropnet.results import Batch, Result, results_of
from dropnet.runners import open_runner
from dropnet.runners.batching import default_threads
from dropnet.scenes.detections import channel_order, with_attributes

if TYPE_CHECKING:
    from supervision import Detections

    from dropnet.scenes.scene import SceneTagger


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
        rule = DecisionRule.choose(
            self.model.spec, thresholds, overrides, all_tags=all_tags, attributes=attributes
        )
        runner = open_runner(self.model, device, precision)
        self.pipeline = Pipeline(self.model, rule, runner, threads or default_threads())
        self.pipeline.check()
        self.attributes, self.detector = rule.attributes, detector
        self.device, self.precision = runner.device, runner.precision
        self._loading = threading.Lock()
        self._scenes: SceneTagger | None = None
        # Fixed now, since the working folder may be another when this is pickled.
        self._reopen = partial(
            _reopen,
            self.model.location(),
            self.model.model_hash,
            thresholds=thresholds,
            overrides=dict(overrides or {}),
            all_tags=all_tags,
            attributes=None if attributes is None else rule.attributes,
            detector=Path(detector).absolute()
            if detector and Path(detector).exists()
            else detector,
            device=device,
            precision=precision,
            threads=threads,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the settings, and not the weights. Loading it opens the model again."""
        return self._reopen, ()

    def tag(self, images: Iterable[ImageInput], *, bgr: bool = False) -> list[Result]:
        """One result for each image, in order. One that cannot be read gets an error record.

        An image is a path, an encoded file's bytes, a PIL image, or a uint8 [H, W, 3] array in
        RGB order. `bgr=True` says that arrays are in OpenCV's order.
        """
        return results_of(self.pipeline.tag_all(self._named(images, bgr)))

    def stream(self, images: Iterable[ImageInput], *, bgr: bool = False) -> Iterator[Result]:
        """Like `tag`, but yields results as they come, in constant memory.

        An iterator is read in a thread of its own, so that results come while it waits for more.
        """
        live = not isinstance(images, Sequence | np.ndarray)
        batches = self.pipeline.tag_all(self._named(images, bgr), live=live)
        return chain.from_iterable(map(Batch.results, batches))

    def embed(self, images: Iterable[ImageInput], *, bgr: bool = False) -> Embeddings:
        """The features that the classifier reads, as float32 [N, D].

        It takes what `tag` takes, and raises `ImageError` for an image that cannot be read.
        """
        parts: list[Any] = []
        for batch in self._embedding.tag_all(self._named(images, bgr)):
            for source, error in zip(batch.sources, batch.errors, strict=True):
                if error:
                    raise ImageError(error.code, f"{source}: {error.message}")
            parts.append(batch.embeddings)
        return np.concatenate(parts or [self._embedding.tag([]).embeddings])

    def tag_scene(
        self,
        image: ImageInput,
        *,
        bgr: bool = False,
        source: str | None = None,
        rotate: int | None = None,
    ) -> list[Result]:
        """Detects the faces or people in a whole picture, and returns a result for each.

        `rotate` first turns the picture clockwise, by 90, 180 or 270 degrees.
        """
        return self.scenes.tag(image, bgr=bgr, source=source, rotate=rotate)

    def tag_boxes(
        self,
        image: ImageInput,
        boxes: Any,
        *,
        bgr: bool = False,
        source: str | None = None,
        rotate: int | None = None,
    ) -> list[Result]:
        """One result for each box, in order. The image is decoded once.

        `boxes` is [N, 4] as x1, y1, x2, y2 in pixels of the upright image, or a
        `supervision.Detections`. `rotate` is as in `tag_scene`.
        """
        items = self.pipeline.prepare_boxes(
            source_of(image, source), image, as_boxes(boxes), bgr=bgr, rotate=rotate
        )
        return results_of(batch.of_rotated(rotate) for batch in self.pipeline.tag_in_batches(items))

    def tag_detections(
        self, image: ImageInput, detections: "Detections", *, bgr: bool | None = None
    ) -> "Detections":
        """A copy of `detections`, with each one's attributes in its `data`."""
        bgr = channel_order(image, bgr)
        results = self.tag_boxes(image, detections, bgr=bgr) if len(detections) else []
        return with_attributes(detections, results, self.attributes)

    @property
    def scenes(self) -> "SceneTagger":
        """What `tag_scene` runs. Its detector is loaded at the first use."""
        from dropnet.scenes.scene import SceneTagger

        with self._loading:
            self._scenes = self._scenes or SceneTagger(self, self.detector)
            return self._scenes

    @cached_property
    def _embedding(self) -> Pipeline:
        return self.pipeline.with_embeddings()

    def _named(self, images: Iterable[ImageInput], bgr: bool) -> Iterator[Pending]:
        if isinstance(images, str | bytes | bytearray | os.PathLike | Image.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4 and images.dtype == np.uint8
        ):
            raise TypeError("Give a list of images. For one image: tagger.tag([image])[0]")
        return (self._take(index, image, bgr) for index, image in enumerate(images))

    def _take(self, index: int, image: ImageInput, bgr: bool) -> Pending:
        """Names an image. What its owner may reuse or close after yielding it is read at once."""
        if isinstance(image, (str, os.PathLike)):
            return path_text(image), image
        source = f"images[{index}]"
        if isinstance(image, (bytes, bytearray)):
            return source, bytes(image)
        check_image(source, image)
        return self.pipeline.prepare(source, image, bgr=bgr)


def _reopen(model: str, model_hash: str, **options: Any) -> Tagger:
    tagger = Tagger(model, **options)
    if tagger.model.model_hash != model_hash:
        raise DropnetError(f"The model {model} has changed since this Tagger was pickled.")
    return tagger
