"""Tags the people or faces in a whole picture, for the command line, Python and REST alike."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Any, Protocol

import numpy as np

from dropnet.arrays import Floats, Pixels
from dropnet.errors import DropnetError, ImageError
from dropnet.images import ImageInput, decode, rotated, source_of
from dropnet.images.boxes import Box, Detections, as_boxes
from dropnet.model.subjects import subject_of
from dropnet.pipeline import Pipeline, Prepared, failed
from dropnet.results import Batch, Reason, Result, results_of
from dropnet.scenes.detectors import Detector, NotADetector, open_detector
from dropnet.scenes.zones import ZoneAndLines

MOST_BOXES = 1000  # in one picture. The most confident ones are kept.
_HEAD_SHARE = 0.6  # A face's centre lies in this upper share of its person's box.


class CropTagger(Protocol):
    """What this package needs of a `Tagger`."""

    pipeline: Pipeline

    @property
    def scenes(self) -> "SceneTagger": ...


class SceneTagger:
    """A tagger, with a detector of its model's subject. Threads may share it.

    `detector` is an ONNX file, its folder, or its name on the Hugging Face Hub. The other options
    are those of `dropnet tag --detect`.
    """

    def __init__(
        self,
        tagger: CropTagger | Pipeline,
        detector: str | os.PathLike[str] | Detector | None = None,
        *,
        subject: str | None = None,
        min_confidence: float | None = None,
        margin: float | None = None,
        tiles: int | None = None,
    ) -> None:
        self.pipeline = tagger if isinstance(tagger, Pipeline) else tagger.pipeline
        if not isinstance(detector, Detector):
            detector = open_detector(
                _subject(self.pipeline, subject),
                None if detector is None else os.fspath(detector),
                device=self.pipeline.runner.device,
                min_confidence=min_confidence,
                margin=margin,
                tiles=tiles,
            )
        self.detector, self.subject = detector, detector.subject
        spec = self.pipeline.model.spec
        own = spec.photo_confidence if detector.has_default_confidence else None
        self.photo_confidence = own or detector.min_confidence
        # Weaker boxes make up for the coarser look.
        is_lowered = self.photo_confidence < detector.min_confidence
        self._photo_network = (detector.coarse_network if is_lowered else None) or detector.network
        self.framing = detector.framing.with_margin(
            spec.margin if detector.has_default_margin else None
        )

    def tag(
        self,
        image: ImageInput,
        *,
        bgr: bool = False,
        source: str | None = None,
        rotate: int | None = None,
    ) -> list[Result]:
        """A record for each person or face from left to right, or one that says why not."""
        items = self.prepare(source_of(image, source), image, bgr=bgr, rotate=rotate)
        return results_of(batch.of_rotated(rotate) for batch in self.pipeline.tag_in_batches(items))

    def prepare(
        self, source: str, image: ImageInput, *, bgr: bool = False, rotate: int | None = None
    ) -> list[Prepared]:
        """Decodes, detects and cuts. It gives at least one item, like `tag`."""
        try:
            pixels = rotated(decode(image, bgr=bgr), rotate)
        except ImageError as error:
            return failed(source, Reason.of(error))
        return self.crops(source, pixels, self.detect(pixels)) or [self.nothing_in(source)]

    def detect(
        self, pixels: Pixels, min_confidence: float | None = None, part: Box | None = None
    ) -> Detections:
        """The detector's boxes from left to right, without a margin. `part` is a `Network`'s."""
        network = self.detector.network if min_confidence else self._photo_network
        found = network(pixels, min_confidence or self.photo_confidence, part)
        inside = found.xyxy.clip(0, np.tile(pixels.shape[1::-1], 2))
        found = found.take((inside[:, 2:] - inside[:, :2] > 1).all(axis=1))  # not in the padding
        found = found.take(np.argsort(-found.confidence)[:MOST_BOXES])
        return found.take(np.argsort(found.xyxy[:, 0] + found.xyxy[:, 2]))

    def boxes(self, found: Detections) -> list[Box]:
        """The boxes of the crops that the model judges."""
        size = self.pipeline.model.spec.input_size
        return as_boxes(self.framing.around(found.xyxy, size))

    def crops(self, source: str, pixels: Pixels, found: Detections) -> list[Prepared]:
        items = self.pipeline.prepare_boxes(source, pixels, self.boxes(found))
        pairs = zip(items, found.confidence.tolist(), strict=True)
        return [item.at(confidence=round(confidence, 3)) for item, confidence in pairs]

    def nothing_in(self, source: str, where: str = "here") -> Prepared:
        message = f"The detector found no {self.subject} {where}."
        return Prepared(source, withheld=Reason("nothing_detected", message))


def scene_taggers(
    pipelines: Sequence[Pipeline],
    detectors: Sequence[str] = (),
    *,
    subject: str | None = None,
    **options: Any,
) -> list[SceneTagger]:
    """Gives each model a detector of its subject: the first of `detectors` that is one, or else
    the default. Models of one subject share it. `options` are those of `SceneTagger`.
    """
    subjects = [_subject(pipeline, subject) for pipeline in pipelines]
    devices = {name: p.runner.device for name, p in zip(subjects, pipelines, strict=True)}
    opened: dict[str, Detector] = {}
    for where in detectors:
        if not (waiting := [name for name in devices if name not in opened]):
            raise DropnetError(f"No model needs the detector {where}. Give one for each subject.")
        for name in waiting:
            try:
                opened[name] = open_detector(name, where, device=devices[name], **options)
                break
            except NotADetector:
                if name == waiting[-1]:
                    raise
    for name, folder in product(devices, filter(os.path.isdir, detectors)):
        if name not in opened:  # A folder may hold a file for each subject.
            with suppress(NotADetector):
                opened[name] = open_detector(name, folder, device=devices[name], **options)
    for name in devices.keys() - opened:
        opened[name] = open_detector(name, device=devices[name], **options)
    return [SceneTagger(p, opened[name]) for p, name in zip(pipelines, subjects, strict=True)]


class SceneModels:
    """Several models that look at each picture in one pass.

    The lead is the first model of people. Its boxes number the people, and the other models'
    records carry the number of the person whom they belong to.
    """

    def __init__(
        self, scenes: Sequence[SceneTagger], zone_and_lines: ZoneAndLines | None = None
    ) -> None:
        self.zone_and_lines = zone_and_lines or ZoneAndLines()
        self.scenes = sorted(scenes, key=lambda scene: scene.subject != "person")  # The lead first.
        self.are_several = len(scenes) > 1
        self._detectors = [scene.detector for scene in scenes]

    def around(self, pipelines: Sequence[Pipeline]) -> "SceneModels":
        """The same detectors around other pipelines, in the order that the constructor had."""
        return SceneModels(list(map(SceneTagger, pipelines, self._detectors)), self.zone_and_lines)

    @property
    def threads(self) -> int:
        return self.scenes[0].pipeline.threads

    def name(self, scene: SceneTagger) -> str | None:
        """What records give as their `model`."""
        return scene.pipeline.model.name if self.are_several else None

    def detect(
        self, pixels: Pixels, share_of_confidence: float | None = None, part: Box | None = None
    ) -> list[Detections]:
        """Each model's boxes, by default for a photograph. A subject is looked for once."""
        found: dict[str, Detections] = {}
        for scene in self.scenes:
            if scene.subject not in found:
                least = share_of_confidence and share_of_confidence * scene.detector.min_confidence
                found[scene.subject] = scene.detect(pixels, least, part)
        return [found[scene.subject] for scene in self.scenes]

    def owners(self, found: Sequence[Detections]) -> list[dict[int, int]]:
        """For each model, the lead's row that each of its rows belongs to, where there is one."""
        return [
            _same_boxes(own.xyxy, found[0].xyxy)
            if scene.subject == self.scenes[0].subject
            else _people_of(own.xyxy, found[0].xyxy)
            for scene, own in zip(self.scenes, found, strict=True)
        ]

    def tag(self, source: str, pixels: Pixels) -> list[Batch]:
        found = self.detect(pixels)
        batches: list[Batch] = []
        crops = [s.crops(source, pixels, own) for s, own in zip(self.scenes, found, strict=True)]
        where = "here" if self.zone_and_lines.zone is None else "in the zone"
        for scene, own, owners in zip(self.scenes, crops, self.owners(found), strict=True):
            name, items = self.name(scene), []
            for row, item in enumerate(own):
                # A face stands where its person does.
                standing = crops[0][owners[row]] if row in owners else item
                if self.zone_and_lines.keeps(standing.place.box):
                    person = owners[row] + 1 if name and row in owners else None
                    items.append(item.at(model=name, person=person))
            items = items or [scene.nothing_in(source, where).at(model=name)]
            batches += scene.pipeline.tag_in_batches(items)
        return batches


def _subject(pipeline: Pipeline, named: str | None) -> str:
    if (subject := subject_of(pipeline.model.spec, named)) is None:
        raise DropnetError(
            f"{pipeline.model.name} does not say what its crops show. Add --subject person or "
            "--subject face. A model says so itself if its recipe has a subject."
        )
    return subject


def _same_boxes(own: Floats, lead: Floats) -> dict[int, int]:
    rows, lead_rows = np.nonzero((own[:, None] == lead).all(axis=2))
    return dict(zip(rows.tolist(), lead_rows.tolist(), strict=True))


def _people_of(faces: Floats, people: Floats) -> dict[int, int]:
    """Pairs as many faces as it can with one person each (bipartite matching)."""
    centres = (faces[:, None, :2] + faces[:, None, 2:]) / 2
    x, y = ((centres - people[:, :2]) / (people[:, 2:] - people[:, :2]).clip(1)).transpose(2, 0, 1)
    fits = (x > 0) & (x < 1) & (y > 0) & (y < _HEAD_SHARE)
    # From the top of the face to the middle of the top of the person, in pixels.
    tops = [np.column_stack([(b[:, 0] + b[:, 2]) / 2, b[:, 1]]) for b in (faces, people)]
    distances = np.linalg.norm(tops[0][:, None] - tops[1], axis=2)
    faces_of: dict[int, int] = {}

    def place(face: int, tried: set[int]) -> bool:
        """Takes the nearest person who has no face, or whose face also fits someone else."""
        for person in np.argsort(distances[face]).tolist():
            if fits[face, person] and person not in tried:
                tried.add(person)
                if person not in faces_of or place(faces_of[person], tried):
                    faces_of[person] = face
                    return True
        return False

    for face in np.argsort(np.where(fits, distances, np.inf).min(axis=1, initial=np.inf)).tolist():
        place(face, set())
    return {face: person for person, face in faces_of.items()}
