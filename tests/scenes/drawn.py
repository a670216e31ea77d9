"""Videos of drawn figures, and a detector that finds them exactly."""

from pathlib import Path

import av
import cv2
import numpy as np
from support import for_taggers, use_runner

from dropnet.images.boxes import Detections
from dropnet.images.walk import ImageWalk
from dropnet.scenes.detectors import Detector, Framing
from dropnet.scenes.scene import SceneModels, SceneTagger
from dropnet.tagging.detected_boxes import DetectedBoxes
from dropnet.tagging.given_boxes import GivenBoxes

RED, BLUE = (255, 0, 0), (0, 0, 255)


def write_video(name, frames, rate=10, codec="png", pixel_format="rgb24", prepare=lambda _: None):
    """Without loss, unless another codec is named."""
    with av.open(name, "w") as file:
        stream = file.add_stream(codec, rate)
        stream.height, stream.width, _ = frames[0].shape
        stream.pix_fmt = pixel_format
        prepare(stream)
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        file.mux(stream.encode())


def figure(colour):
    """With a belt, so that it is not blank."""
    pixels = np.full((64, 32, 3), colour, np.uint8)
    pixels[40:48, :, 1] = 50
    return pixels


def frame(*people):
    """Each person is a place and a colour."""
    pixels = np.zeros((160, 256, 3), np.uint8)
    for x, y, colour in people:
        pixels[y : y + 64, x : x + 32] = figure(colour)
    return pixels


def blobs(pixels, min_confidence, part=None):
    """A detector that is as sure of a blob as the blob is bright."""
    brightness = pixels.max(axis=2)
    x, y, w, h, _ = cv2.connectedComponentsWithStats(brightness)[2][1:].T
    sure = brightness[y, x] / 255
    corners = np.column_stack([x, y, x + w, y + h]).astype(float)
    return Detections(corners[sure >= min_confidence], sure[sure >= min_confidence])


DETECTOR = Detector("person", blobs, "", 0.5, Framing(margin=0))


def job_of(tagger, path, detector=DETECTOR, **options):
    models, files = (
        SceneModels([SceneTagger(tagger, detector)]),
        ImageWalk([Path(path)], videos=True),
    )
    return for_taggers(DetectedBoxes(models, files, **options), tagger)


def given_job(tagger, *arguments, **options):
    return for_taggers(GivenBoxes(*arguments, **options), tagger)


def two_walkers():
    """Red is there in frames 1 to 12, and brightest in 5. Blue comes in 8, and blinks in 20."""
    frames = []
    for n in range(1, 31):
        red = [(4 * n, 10, (255 if n == 5 else 140 + 5 * n, 0, 0))] if n <= 12 else []
        blue = [(220 - 3 * n, 90, BLUE)] if n >= 8 and n != 20 else []
        flicker = [(200, 5, RED)] if n in (15, 16) else []
        frames.append(frame(*red, *blue, *flicker))
    return frames


def with_scores(tagger_with, rows):
    """A tagger whose network gives these scores for `female` and `is_crop`, crop after crop."""
    spec = tagger_with().model.spec
    names = [*spec.attributes[:-1], "is_crop"]
    tagger = tagger_with(
        attributes=names,
        groups={},
        needs_colour=[],
        crop_attribute="is_crop",
        marks={"female": ["subjective"]},
        thresholds={name: dict.fromkeys(names, 0.5) for name in spec.thresholds},
    )
    scores = iter([female, *[0] * (len(names) - 2), is_crop] for female, is_crop in rows)
    return use_runner(tagger, lambda crops: np.array([next(scores) for _ in crops], float))
