"""Runs the object detectors that people have as ONNX files: YOLOX, Ultralytics' YOLO and RT-DETR.

A file does not say which it is. Its outputs and metadata suggest layouts, and a picture proves one.
"""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from dropnet.arrays import Floats, Pixels
from dropnet.images.boxes import CLASS_NAMES, Box, Detections, cut
from dropnet.runners.onnx_runtime import open_session
from dropnet.scenes.detectors.network import (
    LARGEST_STRIDE,
    as_input,
    from_centres,
    run,
    scaled,
    suppressed,
    with_free_size,
)
from dropnet.scenes.detectors.proof import proven

_DEFAULT_SIZE = (640, 640)  # for a file that states none
_COARSE_SIZES = {(416, 416): (352, 352)}  # Only YOLOX-Nano's has been measured.
_PADDING = 114
_MOST_OVERLAP = 0.45
_MOST_QUERIES = 1000  # A network that needs no suppression gives fewer rows than this.
_COCO_CLASSES = 80
_SOFTMAX_DETR_LOGITS = 92


class Layout:
    """One family's way to take an image and to give boxes."""

    bgr = False
    unit = 255  # what pixel values are divided by
    stretches = False  # to the input's shape, where the others pad
    size_is_free = False

    def __init__(self, session: onnxruntime.InferenceSession, classes: Sequence[int] = ()) -> None:
        self.session = session
        self._wanted = list(classes)
        self._image, *self._other_inputs = session.get_inputs()
        height, width = self._image.shape[2:]
        if not (isinstance(height, int) and isinstance(width, int)):
            height, width = _stated(session, "imgsz") or _DEFAULT_SIZE
        self.size: tuple[int, int] = height, width

    def __call__(
        self, pixels: Pixels, min_confidence: float, part: Box | None = None
    ) -> Detections:
        (height, width), start = self.size, (0, 0)
        if not self.stretches:
            scale = min(height / pixels.shape[0], width / pixels.shape[1])
            if part and self.size_is_free:
                pixels, start = cut(pixels, part)[0], part[:2]
            height, width = round(pixels.shape[0] * scale), round(pixels.shape[1] * scale)
        small, back = scaled(pixels, width, height)
        image = as_input(
            small, None if self.size_is_free else self.size, bgr=self.bgr, fill=_PADDING
        )
        xyxy, confidence = self.decode(self.outputs(image), image.shape[2:], min_confidence)
        finite = np.isfinite(xyxy).all(axis=1)
        found = Detections(xyxy * back + (*start, *start), confidence)
        return suppressed(found.take(finite), _MOST_OVERLAP)

    def coarse(self) -> "Layout":
        """The same network with a smaller input, if it can take one."""
        layout = copy(self)
        if self.size_is_free:
            layout.size = _COARSE_SIZES.get(self.size, self.size)
        return layout

    def decode(self, outputs: list[Any], size: tuple[int, ...], least: float) -> Detections:
        """The subject's boxes with at least that confidence, in pixels of the input."""
        raise NotImplementedError

    def outputs(self, image: Floats) -> list[Any]:
        """The network's outputs for one image, as float32."""
        kind = np.float16 if self._image.type == "tensor(float16)" else np.float32
        image = image if self.unit == 1 else image / self.unit
        # RT-DETR's own export also takes the width and height to which it scales its boxes.
        sizes = {other.name: np.array([image.shape[:1:-1]]) for other in self._other_inputs}
        outputs = run(self.session, {self._image.name: image.astype(kind, copy=False), **sizes})
        return [output.astype(np.float32, copy=False) for output in outputs]


class _ScoreForEachClass(Layout):
    """Rows of a centre, a size, perhaps an objectness, and then the classes' scores."""

    first_class = 4

    def rows(self, outputs: list[Any]) -> Floats:
        return np.asarray(outputs[0][0])

    def place(self, rows: Floats, indices: Any, size: tuple[int, ...]) -> Floats:
        """Turns the first four values of some rows into x1, y1, x2, y2."""
        return from_centres(rows[:, :2], rows[:, 2:4])

    def decode(self, outputs: list[Any], size: tuple[int, ...], least: float) -> Detections:
        rows = self.rows(outputs)
        confidence = rows[:, self.first_class :][:, self._wanted].max(axis=1)
        if self.first_class == 5:
            confidence *= rows[:, 4]
        likely = np.flatnonzero(confidence >= least)
        return Detections(self.place(rows[likely], likely, size), confidence[likely])


class YoloV8(_ScoreForEachClass):
    """Ultralytics' YOLOv8 and YOLO11: [4 + classes, anchors]. Masks and key points may follow."""

    def rows(self, outputs: list[Any]) -> Floats:
        return np.asarray(outputs[0][0].T)


class TransposedYoloV8(_ScoreForEachClass):
    """The same as [anchors, 4 + classes]."""


class YoloV5(_ScoreForEachClass):
    """YOLOv5, YOLOv6 and YOLOv7: [anchors, 5 + classes]."""

    first_class = 5


class DecodedYolox(YoloV5):
    """YOLOX exported with --decode_in_inference. Its makers train on BGR from 0 to 255."""

    bgr, unit = True, 1


class Yolox(DecodedYolox):
    """YOLOX (Ge et al. 2021): a centre is an offset in its cell, and a size is a logarithm."""

    def place(self, rows: Floats, indices: Any, size: tuple[int, ...]) -> Floats:
        cells = _cells(*size)[indices]
        stride = cells[:, 2:]
        return from_centres((rows[:, :2] + cells[:, :2]) * stride, np.exp(rows[:, 2:4]) * stride)


class UltralyticsDetr(_ScoreForEachClass):
    """Ultralytics' older RT-DETR: [queries, 4 + classes], in shares of the image."""

    stretches = True

    def place(self, rows: Floats, indices: Any, size: tuple[int, ...]) -> Floats:
        return np.asarray(super().place(rows, indices, size) * np.tile(size[::-1], 2))


class TransformersDetr(UltralyticsDetr):
    """RT-DETR as Hugging Face exports it: `logits` and `pred_boxes`."""

    def rows(self, outputs: list[Any]) -> Floats:
        named = _by_name(self.session, outputs)
        return np.hstack([named["pred_boxes"], 1 / (1 + np.exp(-named["logits"].clip(-30, 30)))])


class EndToEndYolo(Layout):
    """YOLOv10, YOLO26 and exports with `nms=True`: rows of x1, y1, x2, y2, confidence, class."""

    def rows(self, outputs: list[Any]) -> Floats:
        return np.asarray(outputs[0][0])

    def decode(self, outputs: list[Any], size: tuple[int, ...], least: float) -> Detections:
        rows = self.rows(outputs)
        rows = rows[(rows[:, 4] >= least) & np.isin(rows[:, 5], self._wanted)]
        return Detections(rows[:, :4], rows[:, 4])


class EndToEndYoloV7(EndToEndYolo):
    """YOLOv7's --end2end: rows of the image's number, x1, y1, x2, y2, class, confidence."""

    def rows(self, outputs: list[Any]) -> Floats:
        return np.asarray(outputs[0][:, [1, 2, 3, 4, 6, 5]])


class EndToEndDetr(EndToEndYolo):
    """Ultralytics' newer RT-DETR: the same, but a centre and a size in shares of the image."""

    stretches = True

    def decode(self, outputs: list[Any], size: tuple[int, ...], least: float) -> Detections:
        shares, confidence = super().decode(outputs, size, least)
        return Detections(
            from_centres(shares[:, :2], shares[:, 2:]) * np.tile(size[::-1], 2), confidence
        )


class RtDetr(EndToEndYolo):
    """RT-DETR (Zhao et al. 2024) and D-FINE, as their makers export them."""

    stretches = True

    def rows(self, outputs: list[Any]) -> Floats:
        named = _by_name(self.session, outputs)
        return np.column_stack([named["boxes"], named["scores"], named["labels"]])


def open_layout(
    file: Path, session: onnxruntime.InferenceSession, subject: str, device: str
) -> Layout:
    """Recognises the layout of `file`, which `session` runs. Raises `ValueError`."""
    layout = proven(_readings(session, subject), subject)
    if isinstance(layout, Yolox) and device == "cpu":  # A GPU is fastest with one shape.
        with suppress(Exception):  # A size that is built in, or weights in a second file, fail.
            free = open_session(with_free_size(file.read_bytes()), device)
            size = LARGEST_STRIDE, 2 * LARGEST_STRIDE
            (rows,) = run(free, {free.get_inputs()[0].name: np.zeros((1, 3, *size), np.float32)})
            if rows.shape[1] == len(_cells(*size)):
                layout.session, layout.size_is_free = free, True
    return layout


def _readings(session: onnxruntime.InferenceSession, subject: str) -> Iterator[Layout]:
    """Each layout that fits the file, with each class that could be the subject."""
    names = _stated(session, "names") or {}
    names = names if isinstance(names, dict) else dict(enumerate(names))
    layouts, count = _fitting_layouts(session, len(names))
    if names:
        choices = [[n for n, name in names.items() if name.lower() in CLASS_NAMES[subject]]]
        if not choices[0]:
            raise ValueError(f"its classes are {', '.join(list(names.values())[:5])}")
    elif subject == "face" and count and count > 1:
        raise ValueError("it has several classes, and does not name them")
    else:  # Data sets put people first, and some count from 1.
        choices = [[0], [1]][:count]
    return (layout(session, classes) for layout in layouts for classes in choices)


def _fitting_layouts(
    session: onnxruntime.InferenceSession, named_classes: int
) -> tuple[list[type[Layout]], int | None]:
    """Returns the layouts that have this file's shapes, and its number of classes if that shows."""
    names = {output.name for output in session.get_outputs()}
    if names >= {"labels", "boxes", "scores"}:
        return [RtDetr], None
    probe = Layout(session)
    outputs = probe.outputs(np.full((1, 3, *probe.size), _PADDING, np.float32))
    if names >= {"logits", "pred_boxes"}:
        if (count := _by_name(session, outputs)["logits"].shape[1]) == _SOFTMAX_DETR_LOGITS:
            raise ValueError("it is the original DETR or YOLOS")
        return [TransformersDetr], count
    shape, task = outputs[0].shape, session.get_modelmeta().custom_metadata_map.get("task")
    if shape[1:] == (7,):
        return [EndToEndYoloV7], None
    if len(shape) != 3 or shape[2] < 5 or task in ("obb", "classify"):
        raise ValueError(f"its output has the shape {list(shape)}")
    rows, (_, length, width) = outputs[0][0], shape
    if (is_grid := length == len(_cells(*probe.size))) or length > _MOST_QUERIES:
        if width - 4 in (1, named_classes or _COCO_CLASSES):
            return [TransposedYoloV8], width - 4
        if is_grid and rows[:, 0].max() <= probe.size[1] / 2:
            return [Yolox], width - 5
        return [YoloV5, DecodedYolox], width - 5
    if width > length > 4:
        return [YoloV8], length - 4
    if width == 5 or (rows[:, 5] % 1).any():  # no column of class numbers
        return [UltralyticsDetr], width - 4
    return [EndToEndDetr if 0 < rows[:, :4].max(initial=0) <= 1 else EndToEndYolo], None


def _stated(session: onnxruntime.InferenceSession, key: str) -> Any:
    """Reads a field of Ultralytics' metadata, which holds Python literals."""
    return ast.literal_eval(session.get_modelmeta().custom_metadata_map.get(key, "None"))


def _by_name(session: onnxruntime.InferenceSession, outputs: list[Any]) -> dict[str, Any]:
    """Also drops the batch's axis."""
    pairs = zip(session.get_outputs(), outputs, strict=True)
    return {output.name: values[0] for output, values in pairs}


@lru_cache(maxsize=64)
def _cells(height: int, width: int) -> Floats:
    """The column, row and stride of each of YOLOX's output rows."""
    grids = [(np.indices((height // s, width // s)).reshape(2, -1), s) for s in (8, 16, 32)]
    return np.vstack([np.column_stack([x, y, np.full_like(x, s)]) for (y, x), s in grids])
