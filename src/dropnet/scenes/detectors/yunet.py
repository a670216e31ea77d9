"""Finds faces with YuNet (Wu, Peng and Yu 2023)."""

import numpy as np
import onnxruntime

from dropnet.arrays import Pixels
from dropnet.images.boxes import Box, Detections
from dropnet.runners.onnx_runtime import open_session
from dropnet.scenes.detectors.network import (
    as_input,
    from_centres,
    joined,
    run,
    scaled,
    suppressed,
    with_free_size,
)

# The network misses faces of many hundred pixels, or finds parts of them. So it sees an image
# pyramid, and each face is taken from the smallest level that shows it well.
LONGEST_SIDE = 1920
_SHORTEST_SIDE = 160
_STEP = 3
_CLEAR_FACE = 48  # pixels of height
_MOST_OVERLAP = 0.3
_STRIDES = (8, 16, 32)


def is_yunet(session: onnxruntime.InferenceSession) -> bool:
    return {"cls_8", "obj_8", "bbox_8"} <= {output.name for output in session.get_outputs()}


class YuNet:
    """It runs on the CPU, since CUDA's provider is slow with inputs of changing sizes."""

    def __init__(self, graph: bytes) -> None:
        self._session = open_session(with_free_size(graph))
        self._input = self._session.get_inputs()[0].name
        self._outputs = [output.name for output in self._session.get_outputs()]

    def __call__(
        self, pixels: Pixels, min_confidence: float, part: Box | None = None
    ) -> Detections:
        height, width, _ = pixels.shape
        longest = max(height, width)
        scales = [min(LONGEST_SIDE / longest, 1)]
        while scales[0] * longest / _STEP >= _SHORTEST_SIDE:
            scales.insert(0, scales[0] / _STEP)
        kept = Detections.none()
        for scale in scales:
            level, back = scaled(pixels, width * scale, height * scale)
            faces = self._detect(level, min_confidence)
            if scale != scales[-1]:
                faces = faces.take(faces.xyxy[:, 3] - faces.xyxy[:, 1] >= _CLEAR_FACE)
            faces = Detections(faces.xyxy * back, faces.confidence)
            centres = (faces.xyxy[:, None, :2] + faces.xyxy[:, None, 2:]) / 2
            inside = np.all((kept.xyxy[:, :2] < centres) & (centres < kept.xyxy[:, 2:]), axis=2)
            kept = joined([kept, faces.take(~np.any(inside, axis=1))])
        return kept

    def _detect(self, pixels: Pixels, min_confidence: float) -> Detections:
        image = as_input(pixels, None, bgr=True, fill=0)
        outputs = dict(zip(self._outputs, run(self._session, {self._input: image}), strict=True))
        parts = []
        for stride in _STRIDES:
            confidence = np.sqrt(outputs[f"cls_{stride}"] * outputs[f"obj_{stride}"]).ravel()
            likely = np.flatnonzero(confidence >= min_confidence)
            cells = np.column_stack(np.divmod(likely, image.shape[3] // stride)[::-1])
            rows = outputs[f"bbox_{stride}"][0, likely]
            xyxy = from_centres(cells + rows[:, :2], np.exp(rows[:, 2:])) * stride
            parts.append(Detections(xyxy, confidence[likely]))
        return suppressed(joined(parts), _MOST_OVERLAP)
