"""Tags the people or faces that a detector finds."""

from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from dropnet.arrays import Pixels
from dropnet.batching import map_in_order
from dropnet.detectors import Detection
from dropnet.errors import ImageError
from dropnet.files import path_text
from dropnet.images import decode
from dropnet.jobs import Portion
from dropnet.results import Reason, Result
from dropnet.scenes.annotation import Annotator
from dropnet.tagger import Tagger
from dropnet.walk import ImageWalk


class DetectedBoxes:
    has_boxes = True

    def __init__(
        self,
        tagger: Tagger,
        files: ImageWalk,
        detection: Detection,
        annotator: Annotator | None = None,
    ) -> None:
        self._tagger, self._detection, self._annotator = tagger, detection, annotator
        self.files = files
        self.settings = {
            "detector": [detection.sha256, detection.min_confidence],
            "margin": [detection.framing.margin, detection.framing.lift],
            "annotate": annotator and path_text(annotator.folder.resolve()),
        }

    def portions(self, paths: Iterable[str]) -> Iterator[Portion]:
        return map_in_order(self._tag_image, paths, self._tagger.threads)

    def _tag_image(self, path: str) -> Portion:
        source = path_text(path)
        try:
            pixels = decode(path)
        except ImageError as error:
            return Portion(path, [Result(source, error=Reason.of(error))])
        results = self._tag(source, pixels) or [self._nobody(source)]
        if self._annotator:
            self._annotator.write(path, pixels, results)
        return Portion(path, results)

    def _tag(self, source: str, pixels: Pixels) -> list[Result]:
        """From left to right."""
        detection = self._detection
        corners, confidences = detection.detector(pixels, detection.min_confidence)
        order = np.argsort(corners[:, 0] + corners[:, 2])
        boxes = detection.framing.around(corners[order], self._tagger.model.spec.input_size)
        results = self._tagger.tag_boxes(pixels, boxes, source=source)
        return [
            replace(result, confidence=round(confidence, 3))
            for result, confidence in zip(results, confidences[order].tolist(), strict=True)
            if not result.error  # A box in the network's padding shows nobody.
        ]

    def _nobody(self, source: str) -> Result:
        message = f"The detector found no {self._detection.subject} here."
        return Result(source, tags=[], withheld=Reason("nothing_detected", message))
