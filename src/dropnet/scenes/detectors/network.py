"""What the detection networks share: their input, their session, and non-maximum suppression."""

from functools import cache
from typing import Any, Protocol, cast

import cv2
import numpy as np
import onnxruntime
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from dropnet.arrays import Floats, Pixels
from dropnet.images.boxes import Box, Detections

LARGEST_STRIDE = 32
# The part of onnx.proto that states shapes. Protobuf keeps the other fields as they are, so the
# onnx package, which takes half a second to import, is not needed.
_SCHEMA = """
name: "onnx_shapes.proto"
message_type { name: "Dim" field { name: "dim_param" number: 2 type: TYPE_STRING } }
message_type {
  name: "Shape" field { name: "dim" number: 1 type_name: ".Dim" label: LABEL_REPEATED }
}
message_type { name: "Tensor" field { name: "shape" number: 2 type_name: ".Shape" } }
message_type { name: "Type" field { name: "tensor_type" number: 1 type_name: ".Tensor" } }
message_type { name: "Value" field { name: "type" number: 2 type_name: ".Type" } }
message_type {
  name: "Graph"
  field { name: "input" number: 11 type_name: ".Value" label: LABEL_REPEATED }
  field { name: "output" number: 12 type_name: ".Value" label: LABEL_REPEATED }
  field { name: "value_info" number: 13 type_name: ".Value" label: LABEL_REPEATED }
}
message_type { name: "Model" field { name: "graph" number: 7 type_name: ".Graph" } }
"""


class Network(Protocol):
    """Finds one subject in an RGB image of any size. Threads may share it."""

    def __call__(
        self, pixels: Pixels, min_confidence: float, part: Box | None = None
    ) -> Detections:
        """With `part`, it may save time by looking only there, at the whole image's scale."""


def with_free_size(graph: bytes) -> bytes:
    """Lets a fully convolutional graph take any height and width, so that it skips padding."""
    model = _model_type().FromString(graph)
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


@cache
def _model_type() -> Any:
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
