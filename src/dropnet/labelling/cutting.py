"""Cuts the crops that `dropnet label` labels out of photographs and videos.

No model of ours looks at them, so none passes on its terms.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np

from dropnet.arrays import Crops, InputSize, Scores
from dropnet.errors import DropnetError, ImageError, needs_extra, unknown_name
from dropnet.files import path_text, sha256, write_atomically
from dropnet.images import is_video
from dropnet.model.spec import (
    FORMAT_VERSION,
    THRESHOLD_SETS,
    ModelFile,
    ModelSpec,
    Provenance,
)
from dropnet.model.thresholds import DecisionRule
from dropnet.model_folder import ModelFolder
from dropnet.pipeline import Pipeline
from dropnet.record_crops import as_jpeg, crops_of
from dropnet.results import Reason, Result, results_of
from dropnet.runners.batching import BATCH_SIZE, default_threads, map_in_order
from dropnet.scenes.scene import SceneModels
from dropnet.search.people import track_of

CROPS_PER_TRACK = 4
_FRAMES_PER_CROP = 10  # Nearer frames show the same.
_MISNAMED = "It is gone, or its name is not UTF-8. Rename it."
_SHAPES = {"person": InputSize(128, 64), "face": InputSize(128, 128)}  # Boxes are widened to these.


class _NoNetwork:
    device, precision, batch_size = "cpu", "fp32", BATCH_SIZE

    def __call__(self, crops: Crops) -> Scores:
        return np.full((len(crops), 1), 0.5, np.float32)


def cutting_pipeline(subject: str) -> Pipeline:
    """With it, `tag`'s jobs find, frame and track as usual, and score nothing."""
    if subject not in _SHAPES:
        raise unknown_name("subject", subject, _SHAPES)
    spec = ModelSpec(
        attributes=("found",),
        groups={},
        format_version=FORMAT_VERSION,
        input_size=_SHAPES[subject],
        thresholds={key: {"found": 0.5} for key in THRESHOLD_SETS},
        files={"fp32": ModelFile("none", "")},
        parity={},
        provenance=Provenance((), 0, 0, "", False, "", 0, ""),
        terms="",
        activation_ranges={},
        subject="face" if subject == "face" else "person",
    )
    model = ModelFolder("label", Path(), spec)
    return Pipeline(model, DecisionRule.choose(spec, "f1"), _NoNetwork(), default_threads())


def detected(models: SceneModels, paths: Iterable[str]) -> Iterator[Result]:
    """A record for each box in a photograph, and for each tracked box in a video."""
    for are_videos, run in groupby(paths, is_video):
        if are_videos:
            yield from (record for path in run for record in _tracked(models, path))
        else:
            for records in map_in_order(models.scenes[0].tag, run, models.threads):
                yield from records


def _tracked(models: SceneModels, path: str) -> Iterator[Result]:
    with needs_extra("video"):
        from dropnet.scenes.video import Video
        from dropnet.scenes.video_tagger import DEFAULT_FPS, VideoTagger

    video, tagger, last = Video(path), VideoTagger(models, path_text(path)), None
    for frame in video:
        if (step := round(frame.time * DEFAULT_FPS)) != last:
            last = step
            tagger.step(frame.pixels(), frame.number, frame.time)
            yield from (record for record in results_of(tagger.in_view()) if record.track)
    if video.error:
        yield Result(path_text(path), error=Reason.of(video.error))


@dataclass(frozen=True)
class Cut:
    """The crops to label, each with its identity, and the inputs that failed, each with why."""

    identities: dict[Path, str] = field(default_factory=dict)
    failed: dict[Path, str] = field(default_factory=dict)


def cut_out(
    records: Iterable[Result], folder: Path, most: int, track: Callable[..., Iterable[Result]]
) -> Cut:
    """Writes each crop under a name that its content decides, so a repeated job changes none."""
    cut, alone, by_track = Cut(), list[Result](), defaultdict[object, list[Result]](list)
    for record in track(records, description="Finding"):
        if record.error:
            cut.failed[Path(record.source)] = record.error.message
        elif not record.withheld:
            (by_track[key] if (key := track_of(record)) else alone).append(record)
        if len(alone) + len(by_track) > most:
            raise DropnetError(f"One job labels at most {most:,} crops. Label these in parts.")
    # Neighbours' crops in a photograph overlap, so they share an identity.
    chosen = [(record, "" if record.frame else record.source) for record in alone]
    for number, own in enumerate(by_track.values(), 1):
        count = min(CROPS_PER_TRACK, 1 + len(own) // _FRAMES_PER_CROP)
        spread = (own[(2 * part + 1) * len(own) // (2 * count)] for part in range(count))
        chosen += [(record, f"track {number} in {own[0].source}") for record in spread]
    folder.mkdir(parents=True, exist_ok=True)
    for index, crop in crops_of([record for record, _ in chosen]):
        record, identity = chosen[index]
        if isinstance(crop, ImageError):
            is_there = Path(record.source).exists()
            cut.failed[Path(record.source)] = crop.message if is_there else _MISNAMED
            continue
        content = as_jpeg(crop)
        file = folder.absolute() / f"{Path(record.source).stem[:50]}-{sha256(content)[:12]}.jpg"
        if not file.exists():
            write_atomically(file, content)
        cut.identities[file] = identity
    return cut
