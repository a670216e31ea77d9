"""Finds people and faces in ordinary photographs with dropnet's detectors, and cuts them out."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from dropnet.arrays import Floats, InputSize, Pixels
from dropnet.files import write_atomically
from dropnet.images import decode
from dropnet.images.boxes import Detections, as_boxes, cut
from dropnet.scenes.detectors import LEAST_CONFIDENCE, Detector, open_detector

DETECTORS = {
    "person": "yolox-nano/yolox_nano.onnx",
    "face": "yunet/face_detection_yunet_2023mar.onnx",
}
SIZES = {"person": InputSize(128, 64), "face": InputSize(128, 128)}
LONGEST_SIDE = 256  # of a stored picture


def draw(name: str) -> float:
    """Returns a number from 0 to 1 that depends on the name alone."""
    return int(hashlib.md5(name.encode()).hexdigest()[:6], 16) / 16**6


def part_of(name: str) -> str:
    return ("test", "val", "train")[np.digitize(draw(name), (0.12, 0.2))]


def images(folder: Path) -> list[Path]:
    """Roboflow's augmented copies of a photograph share its name ahead of ".rf.". One is taken."""
    paths = (p for p in sorted(folder.rglob("*")) if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
    return list({p.name.partition(".rf.")[0] if ".rf." in p.name else p: p for p in paths}.values())


def save(file: Path, pixels: Pixels) -> Path:
    if (scale := LONGEST_SIDE / max(pixels.shape)) < 1:
        pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    file.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(file), pixels[:, :, ::-1], [cv2.IMWRITE_JPEG_QUALITY, 92])
    return file


@dataclass(frozen=True)
class Photograph:
    path: Path
    detector: Detector
    found: Detections  # down to the least confidence

    @cached_property
    def pixels(self) -> Pixels:
        return decode(self.path)

    @property
    def size(self) -> tuple[int, int]:
        height, width, _ = self.pixels.shape
        return width, height

    def crop(self, xyxy: Floats) -> Pixels:
        """Frames a box as `dropnet tag --detect` does."""
        [box] = as_boxes(self.detector.framing.around(xyxy[None], SIZES[self.detector.subject]))
        return cut(self.pixels, box)[0]


@dataclass(frozen=True)
class Finder:
    """Detection takes minutes, so each list of photographs keeps its boxes in `cache`."""

    sets: Path
    cache: Path

    def detector(self, subject: str) -> Detector:
        return open_detector(subject, str(self.sets / DETECTORS[subject]))

    def photographs(self, subject: str, name: str, paths: list[Path]) -> Iterator[Photograph]:
        detector, file = self.detector(subject), self.cache / f"{subject}-{name}.json"
        known = json.loads(file.read_bytes()) if file.exists() else {}
        for path in paths:
            if path.name not in known:
                pixels = decode(path)
                xyxy, confidence = detector.network(pixels, LEAST_CONFIDENCE)
                xyxy = xyxy.clip(0, np.tile(pixels.shape[1::-1], 2))
                known[path.name] = np.column_stack([xyxy, confidence]).round(3).tolist()
        self.cache.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(known).encode())
        for path in paths:
            rows = np.reshape(known[path.name], (-1, 5))
            yield Photograph(path, detector, Detections(rows[:, :4], rows[:, 4]))
