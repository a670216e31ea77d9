"""Measures how detected boxes should be framed, what that costs, and who is found.

python benchmarks/detection.py faces LFWA [--detector WHERE] [--images 1000]
python benchmarks/detection.py people MARKET1501 [--detector WHERE] [--images 1000]
python benchmarks/detection.py small PENNFUDANPED [--detector WHERE]
python benchmarks/detection.py photos YOLO_DATA_SET [--detector WHERE] [--images 1000]
"""

import argparse
import re
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from dropnet import Tagger
from dropnet.arrays import Floats, Pixels
from dropnet.data import LabelledCrops, read_data_set
from dropnet.images import decode
from dropnet.images.boxes import Box, intersections
from dropnet.model.thresholds import rules_by_set
from dropnet.scenes.detectors import Detector, Framing, open_detector
from dropnet.scenes.detectors.network import from_centres
from dropnet.scenes.scene import SceneTagger
from dropnet.scoring.evaluation import evaluate
from dropnet.scoring.metrics import METRIC_TITLES

LFW_SIDE = 250
FIXED = {
    f"Fixed: {side} pixels, {lift} above the centre": Box.nearest(
        *(np.array([-side, -side, side, side]) / 2 + LFW_SIDE / 2 - [0, lift, 0, lift])
    )
    for side, lift in [*product((120, 140, 160, 180, 200), (0, 10, 20)), (LFW_SIDE, 0)]
}
FRAMINGS = [Framing(*pair) for pair in product((0.05, 0.1, 0.2, 0.3, 0.4), (0, 0.05, 0.1, 0.15))]


def sample(crops: LabelledCrops, count: int) -> LabelledCrops:
    return crops.take(np.random.default_rng(0).permutation(len(crops))[:count])


def central(detector: Detector, pixels: Pixels) -> Floats:
    """[1, 4] for the box that holds the image's centre, or [0, 4]. The labels are for that one."""
    corners, confidences = detector.network(pixels, detector.min_confidence)
    corners, centre = corners[np.argsort(-confidences)], np.array(pixels.shape[1::-1]) / 2
    return corners[((corners[:, :2] < centre) & (centre < corners[:, 2:])).all(axis=1)][:1]


def compare(
    tagger: Tagger,
    detector: Detector,
    faces: LabelledCrops,
    fixed: list[str],
    framings: list[Framing],
) -> dict[str, list[float]]:
    """Prints and returns each row's figures. A face that is missed gets no tags."""
    spec, missed = tagger.model.spec, 0
    names = [*fixed, *(f"Detected: margin {f.margin}, lift {f.lift}" for f in framings)]
    scores = np.zeros((len(names), len(faces), len(spec.attributes)))
    for index, path in enumerate(faces.paths):
        pixels = decode(path)
        found = central(detector, pixels)
        missed += not len(found)
        boxes = [FIXED[name] for name in fixed]
        boxes += [box for framing in framings for box in framing.around(found, spec.input_size)]
        for row, result in enumerate(tagger.tag_boxes(pixels, boxes)):
            scores[row, index] = list(result.scores.values())
    labels, rules = faces.labels_for(spec.attributes), rules_by_set(spec, spec.thresholds)
    print(f"\n| {len(faces):,} images, {missed} missed | {' | '.join(METRIC_TITLES.values())} |")
    print("|---|--:|--:|--:|")
    figures = {}
    for name, rows in zip(names, scores, strict=True):
        means = evaluate(rows, labels, rules).means
        figures[name] = [means[metric][metric] for metric in METRIC_TITLES]
        print(f"| {name} | {' | '.join(f'{value:.2f}' for value in figures[name])} |")
    return figures


def faces(options: argparse.Namespace) -> None:
    tagger, data = Tagger(options.model or "face"), read_data_set(options.data)
    detector = open_detector("face", options.detector)
    print("The training part, which chooses:")
    tried = compare(tagger, detector, sample(data.train, options.images), list(FIXED), FRAMINGS)
    best = max(FIXED, key=lambda name: sum(tried[name]))
    print("\nThe test part: the best fixed framing, the whole image, and --detect:")
    fixed = list(dict.fromkeys([best, list(FIXED)[-1]]))
    compare(tagger, detector, sample(data.test, options.images), fixed, [detector.framing])


def people(options: argparse.Namespace) -> None:
    """The training crops' own margin, around the box that the detector draws in them."""
    detector, framings = open_detector("person", options.detector), []
    crops = sample(read_data_set(options.data).train, options.images)
    for path in crops.paths:
        scene = np.pad(decode(path), ((64, 64), (96, 96), (0, 0)), constant_values=114)
        for _, top, _, bottom in central(detector, scene):
            height = bottom - top
            framings.append([(128 / height - 1) / 2, ((top + bottom) / 2 - 128) / height])
    print(f"Found in {len(framings):,} of {len(crops):,} training crops. Quartiles:")
    for name, values in zip(("margin", "lift"), np.transpose(framings), strict=True):
        print(name, np.percentile(values, [25, 50, 75]).round(3))


def mosaics(folder: Path, width: int, scale: float) -> list[tuple[Pixels, Floats]]:
    """Fills 16:9 frames with Penn-Fudan's photos, shrunk. Gives each frame with its true boxes."""
    height, step = width * 9 // 16, round(480 * scale)
    places = list(product(range(0, height - step + 1, step), range(0, width - step + 1, step)))
    frames = []
    for index, path in enumerate(sorted(folder.glob("PNGImages/*.png"))):
        if index % len(places) == 0:
            frames.append((np.full((height, width, 3), 114, np.uint8), []))
        (frame, boxes), (y, x), photo = frames[-1], places[index % len(places)], decode(path)
        factor = step / max(photo.shape)
        photo = cv2.resize(photo, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
        frame[y : y + photo.shape[0], x : x + photo.shape[1]] = photo
        text = (folder / "Annotation" / path.with_suffix(".txt").name).read_text()
        for corners in re.findall(r"\((\d+), (\d+)\) - \((\d+), (\d+)\)", text):
            boxes.append(np.array(corners, float) * factor + [x, y, x, y])
    return [(frame, np.array(boxes)) for frame, boxes in frames]


def matching(true: Floats, found: Floats) -> np.ndarray:
    """A person is found by a box with an IoU of a half or more."""
    shared = intersections(true, found)
    areas = [intersections(own, own).diagonal() for own in (true, found)]
    return shared / (areas[0][:, None] + areas[1] - shared) >= 0.5


def small(options: argparse.Namespace) -> None:
    print("| Frame | Median height | Tiles | Recall | Other boxes | CPU-ms a frame |")
    print("|---|--:|---|--:|--:|--:|")
    for width, scale in [(1280, 0.25), (1920, 0.25), (1920, 0.5), (1920, 2.2), (3840, 0.5)]:
        frames = mosaics(options.data, width, scale)
        truth = np.vstack([boxes for _, boxes in frames])
        for tiles in (1, None):
            detector = open_detector("person", options.detector, tiles=tiles)
            found, others, started = 0, 0, time.process_time()
            for frame, boxes in frames:
                matches = matching(boxes, detector.network(frame, detector.min_confidence).xyxy)
                found += matches.any(axis=1).sum()
                others += (~matches.any(axis=0)).sum()
            cost = 1000 * (time.process_time() - started) / len(frames)
            print(
                f"| {width} x {width * 9 // 16} | {np.median(truth[:, 3] - truth[:, 1]):.0f} "
                f"| {'none' if tiles else 'default'} | {found / len(truth):.0%} | {others} "
                f"| {cost:.0f} |"
            )


def labelled_photos(folder: Path, count: int) -> Iterator[tuple[Pixels, Floats]]:
    """One of Roboflow's copies of each photograph that has YOLO's boxes, and not outlines."""
    paths = [*{p.name.partition(".rf.")[0]: p for p in sorted(folder.rglob("*.jpg"))}.values()]
    for path in np.random.default_rng(0).permutation(paths)[:count]:
        text = (path.parents[1] / "labels" / f"{path.stem}.txt").read_text()
        if {len(line.split()) for line in text.splitlines()} == {5}:
            pixels, rows = decode(path), np.array(text.split(), float).reshape(-1, 5)
            yield pixels, from_centres(rows[:, 1:3], rows[:, 3:]) * np.tile(pixels.shape[1::-1], 2)


def photos(options: argparse.Namespace) -> None:
    """Only boxes that get tags count. A distant person is under a tenth of the picture's length."""
    tagger = Tagger(options.model or "pedestrian")
    print("| --min-confidence | Distant people | Nearer people | Other boxes | CPU-ms a photo |")
    print("|---|--:|--:|--:|--:|")
    for least in (None, 0.3, 0.5):
        scenes = SceneTagger(tagger, options.detector, min_confidence=least)
        people, others, seconds = [], 0, []
        for pixels, true in labelled_photos(options.data, options.images):
            started = time.process_time()
            boxes = scenes.detect(pixels)
            tagged = tagger.pipeline.tag(scenes.crops("photo", pixels, boxes)).decided
            seconds.append(time.process_time() - started)
            matches = matching(true, boxes.xyxy[tagged].clip(0, np.tile(pixels.shape[1::-1], 2)))
            is_distant = true[:, 3] - true[:, 1] < 0.1 * max(pixels.shape)
            people += zip(matches.any(axis=1), is_distant, strict=True)
            others += (~matches.any(axis=0)).sum()
        found, distant = np.transpose(people)
        counts = (f"{found[own].sum():,} of {own.sum():,}" for own in (distant, ~distant))
        cells = least or "default", *counts, others, f"{1000 * np.mean(seconds):.1f}"
        print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=["faces", "people", "small", "photos"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--detector")
    parser.add_argument("--images", type=int, default=1000)
    options = parser.parse_args()
    {run.__name__: run for run in (faces, people, small, photos)}[options.subject](options)


if __name__ == "__main__":
    main()
