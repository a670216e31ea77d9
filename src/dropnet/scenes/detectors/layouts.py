"""Runs the object detectors that people have as ONNX files: YOLOX, Ultralytics' YOLO and RT-DETR.

A file does not say which it is, so its inputs, outputs and metadata decide.
"""

import ast
from contextlib import suppress
from functools import lru_cache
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

_USUAL_SIZE = (640, 640)  # for a file that states none
_PADDING = 114
_MOST_OVERLAP = 0.45
_MOST_QUERIES = 1000  # A network that needs no suppression gives fewer rows than this.
_COCO_WITH_GAPS = 91  # In this numbering of COCO's classes, a person is 1.


class Layout:
    """One family's way to take an image and to give boxes."""

    bgr = False
    unit = 255  # what pixel values are divided by
    stretches = False  # to the input's shape, where the others pad
    size_is_free = False

    def __init__(self, session: onnxruntime.InferenceSession, subject: str) -> None:
        self.session = session
        self._subject = subject
        self._image, *self._other_inputs = session.get_inputs()
        self._metadata = session.get_modelmeta().custom_metadata_map
        height, width = self._image.shape[2:]
        if not (isinstance(height, int) and isinstance(width, int)):
            height, width = self._stated("imgsz") or _USUAL_SIZE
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

    def decode(self, outputs: list[Any], size: tuple[int, ...], least: float) -> Detections:
        """The subject's boxes with at least that confidence, in pixels of the input."""
        raise NotImplementedError

    def outputs(self, image: Floats) -> list[Any]:
        """The network's outputs for one image, as float32 without the batch's axis."""
        kind = np.float16 if self._image.type == "tensor(float16)" else np.float32
        image = image if self.unit == 1 else image / self.unit
        # RT-DETR's own export also takes the width and height to which it scales its boxes.
        sizes = {other.name: np.array([image.shape[:1:-1]]) for other in self._other_inputs}
        outputs = run(self.session, {self._image.name: image.astype(kind, copy=False), **sizes})
        return [output[0].astype(np.float32, copy=False) for output in outputs]

    def blank_outputs(self) -> list[Any]:
        return self.outputs(np.full((1, 3, *self.size), _PADDING, np.float32))

    def _classes(self, count: int | None = None) -> list[int]:
        """The subject's class numbers. A file without names is of one class, or of COCO's."""
        if names := self._stated("names"):
            known = dict(names) if isinstance(names, dict) else dict(enumerate(names))
            wanted = [n for n, name in known.items() if name.lower() in CLASS_NAMES[self._subject]]
            if not wanted:
                raise ValueError(f"its classes are {', '.join(list(known.values())[:5])}")
            return wanted
        if self._subject != "person" and count != 1:
            raise ValueError("it names no classes, so they are taken for COCO's")
        return [1 if count == _COCO_WITH_GAPS else 0]

    def _stated(self, key: str) -> Any:
        """Reads a field of Ultralytics' metadata, which holds Python literals."""
        return ast.literal_eval(self._metadata.get(key, "None"))


class _ScoreForEachClass(Layout):
    """Rows of a centre, a size, perhaps an objectness, and then the classes' scores."""

    first_class = 4

    def __init__(self, session: onnxruntime.InferenceSession, subject: str) -> None:
        super().__init__(session, subject)
        self._wanted = self._classes(self.rows(self.blank_outputs()).shape[1] - self.first_class)

    def rows(self, outputs: list[Any]) -> Floats:
        return np.asarray(outputs[0])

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
        return np.asarray(outputs[0].T)


class YoloV5(_ScoreForEachClass):
    """YOLOv5 and YOLOv7: [anchors, 5 + classes], with three anchors in each cell."""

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
        named = dict(zip(_names(self.session.get_outputs()), outputs, strict=True))
        return np.hstack([named["pred_boxes"], 1 / (1 + np.exp(-named["logits"].clip(-30, 30)))])


class EndToEndYolo(Layout):
    """YOLOv10, YOLO26 and exports with `nms=True`: rows of x1, y1, x2, y2, confidence, class."""

    def __init__(self, session: onnxruntime.InferenceSession, subject: str) -> None:
        super().__init__(session, subject)
        self._wanted = self._classes()

    def decode(self, outputs: list[Any], size: tuple[int, ...], least: float) -> Detections:
        rows = outputs[0]
        rows = rows[(rows[:, 4] >= least) & np.isin(rows[:, 5], self._wanted)]
        return Detections(rows[:, :4], rows[:, 4])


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

    def decode(self, outputs: list[Any], size: tuple[int, ...], least: float) -> Detections:
        named = dict(zip(_names(self.session.get_outputs()), outputs, strict=True))
        rows = np.column_stack([named["boxes"], named["scores"], named["labels"]])
        return super().decode([rows], size, least)


def open_layout(
    graph: bytes, session: onnxruntime.InferenceSession, subject: str, device: str
) -> Layout:
    """Recognises the layout of `graph`, which `session` runs. Raises `ValueError`."""
    layout = _layout_of(session, subject)(session, subject)
    if isinstance(layout, Yolox) and device == "cpu":  # A GPU is fastest with one shape.
        with suppress(Exception):  # Some exports have the size built in, and keep their padding.
            free = open_session(with_free_size(graph), device)
            size = LARGEST_STRIDE, 2 * LARGEST_STRIDE
            (rows,) = run(free, {free.get_inputs()[0].name: np.zeros((1, 3, *size), np.float32)})
            if rows.shape[1] == len(_cells(*size)):
                layout.session, layout.size_is_free = free, True
    return layout


def _layout_of(session: onnxruntime.InferenceSession, subject: str) -> type[Layout]:
    outputs = set(_names(session.get_outputs()))
    if outputs >= {"labels", "boxes", "scores"}:
        return RtDetr
    if outputs >= {"logits", "pred_boxes"}:
        return TransformersDetr
    probe = Layout(session, subject)
    rows, metadata = probe.blank_outputs()[0], session.get_modelmeta().custom_metadata_map
    if rows.ndim != 2 or min(rows.shape) < 5 or metadata.get("task") in ("obb", "classify"):
        raise ValueError(f"its output has the shape {[1, *rows.shape]}")
    if rows.shape[0] == len(_cells(*probe.size)):
        return DecodedYolox if rows[:, 0].max() > probe.size[1] / 2 else Yolox
    if rows.shape[0] > _MOST_QUERIES:
        return YoloV5
    if rows.shape[1] > rows.shape[0]:
        return YoloV8
    if rows.shape[1] == 5 or (rows[:, 5] % 1).any():  # no column of class numbers
        return UltralyticsDetr
    return EndToEndDetr if 0 < rows[:, :4].max() <= 1 else EndToEndYolo


def _names(values: list[Any]) -> list[str]:
    return [value.name for value in values]


@lru_cache(maxsize=64)
def _cells(height: int, width: int) -> Floats:
    """The column, row and stride of each of YOLOX's output rows."""
    grids = [(np.indices((height // s, width // s)).reshape(2, -1), s) for s in (8, 16, 32)]
    return np.vstack([np.column_stack([x, y, np.full_like(x, s)]) for (y, x), s in grids])
