"""What the detection networks share: their input, their session, and non-maximum suppression."""

from typing import Any, Protocol, cast

import cv2
import numpy as np
import onnxruntime

from dropnet.arrays import Floats, Pixels
from dropnet.images.boxes import Box, Detections
from dropnet.runners.onnx_outline import outline

LARGEST_STRIDE = 32


class Network(Protocol):
    """Finds one subject in an RGB image of any size. Threads may share it."""

    def __call__(
        self, pixels: Pixels, min_confidence: float, part: Box | None = None
    ) -> Detections:
        """With `part`, it may save time by looking only there, at the whole image's scale."""


def with_free_size(graph: bytes) -> bytes:
    """Lets a fully convolutional graph take any height and width, so that it skips padding."""
    model = outline(graph)
    sides = model.graph.input[0].type.tensor_type.shape.dim[2:]
    for side, name in zip(sides, ("height", "width"), strict=True):
        side.Clear()
        side.dim_param = name
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    return bytes(model.SerializeToString())


def run(session: onnxruntime.InferenceSession, inputs: dict[str, Any]) -> list[Any]:
    """Runs a session. A failure is raised, and not logged as well."""
    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    return list(session.run(None, inputs, options))


def scaled(pixels: Pixels, width: float, height: float) -> tuple[Pixels, Floats]:
    """Resizes an image. Also returns the four factors that take a box back to the original."""
    size = max(round(width), 1), max(round(height), 1)
    back = np.tile([pixels.shape[1] / size[0], pixels.shape[0] / size[1]], 2)
    # Halving averages the pixels, as INTER_AREA would, in an eighth of its time.
    while pixels.shape[1] >= 2 * size[0] and pixels.shape[0] >= 2 * size[1]:
        pixels = cast(Pixels, cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2)))
    return cast(Pixels, cv2.resize(pixels, size)), back


def as_input(pixels: Pixels, size: tuple[int, int] | None, *, bgr: bool, fill: int) -> Floats:
    """Makes float32 [1, 3, H, W], padded at the right and the bottom.

    `size` is the height and width. Without it, each is the next multiple of the largest stride.
    """
    height, width, _ = pixels.shape
    size = size or (height + -height % LARGEST_STRIDE, width + -width % LARGEST_STRIDE)
    padded = np.empty((1, 3, *size), np.float32)
    padded[..., height:, :] = padded[..., width:] = fill
    for channel, plane in enumerate(cv2.split(pixels)[:: -1 if bgr else 1]):
        padded[0, channel, :height, :width] = plane
    return padded


def from_centres(centres: Floats, sizes: Floats) -> Floats:
    """Turns centres [N, 2] and sizes [N, 2] into x1, y1, x2, y2."""
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def joined(parts: list[Detections]) -> Detections:
    return Detections(*map(np.concatenate, zip(*parts, strict=True)))


def suppressed(found: Detections, most_overlap: float) -> Detections:
    """Non-maximum suppression. The most confident box comes first."""
    rectangles = np.hstack([found.xyxy[:, :2], found.xyxy[:, 2:] - found.xyxy[:, :2]])
    kept = cv2.dnn.NMSBoxes(rectangles.tolist(), found.confidence.tolist(), 0, most_overlap)
    return found.take(list(kept))
