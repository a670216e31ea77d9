import functools
import json
import pickle
import re

import msgspec
import numpy as np
import pytest
import supervision as sv
from PIL import Image
from scenes.drawn import (
    BLUE,
    DETECTOR,
    RED,
    blobs,
    figure,
    frame,
    two_walkers,
    with_scores,
    write_video,
)
from support import PEOPLE, ROOT, changed, use_runner

from dropnet import ImageError, Tagger, TrackTagger
from dropnet.record_crops import crop_of
from dropnet.scenes.scene import SceneTagger
from dropnet.scenes.video import Video


@pytest.fixture
def tagger(plain_tagger):
    return plain_tagger


BOXES = np.array([[9, 9, 41, 73], [99, 9, 131, 73]])
BOTH = frame((9, 9, RED), (99, 9, BLUE))


def test_supervisions_detections_and_plain_arrays_give_the_same(tagger):
    found = sv.Detections(BOXES, tracker_id=np.array([5, -1]))
    first = TrackTagger(tagger).update(BOTH[..., ::-1], found, bgr=True)
    assert first == TrackTagger(tagger).update(BOTH, BOXES.tolist(), np.array([5.0, np.nan]))
    assert [(r.box_id, r.track and r.track.id, r.frame) for r in first] == [
        ("5", 5, 1),
        (None, None, 1),
    ]
    assert [r.scores for r in first] == [r.scores for r in tagger.tag_boxes(BOTH, BOXES)]
    assert TrackTagger(tagger).update(BOTH, sv.Detections.empty(), bgr=False) == []


def test_mistakes_are_named_and_a_bad_box_or_frame_ends_nothing(tagger):
    tracks = TrackTagger(tagger)
    with pytest.raises(TypeError, match="bgr=True"):
        tracks.update(BOTH, sv.Detections(BOXES))
    with pytest.raises(ValueError, match="2 boxes and 1 ids"):
        tracks.update(BOTH, BOXES, [1])
    good, outside = tracks.update(BOTH, [BOXES[0], [900, 9, 950, 99]], ["a", "b"])
    assert (good.box_id, outside.error.code) == ("a", "box_outside_image")
    assert tracks.update(b"junk", BOXES[:1], ["a"])[0].error.code == "unreadable_image"
    assert tracks.update(BOTH, BOXES[:1], ["a"])[0].track.frames == 2


def test_a_settled_track_is_scored_less_often_and_late_frames_count_as_much(tagger_with):
    rows = iter([(0, 1)] * 10 + [(1, 1)] * 90)
    tracks = TrackTagger(with_scores(tagger_with, rows), fps=10)
    for _ in range(50):
        (result,) = tracks.update(BOTH, BOXES[:1], [3])
    assert len(list(rows)) == 100 - 18
    assert (result.scores["female"], result.time) == (0.8, 4.9)
    assert result.to_dict()["track"] == {"id": 3, "start": 0, "end": 4.9, "frames": 50}


def test_a_large_model_scores_a_tracks_first_crops_and_its_clearly_better_ones(tagger, tagger_with):
    trained = msgspec.to_builtins(tagger.model.spec.provenance)
    large = functools.partial(tagger_with, provenance=trained | {"backbone": "vit_siglip"})
    rows = iter([(0, 1)] * 100)
    tracks = TrackTagger(with_scores(large, rows))
    for confidence in [0.6] * 20 + [0.62, 0.9] + [0.6] * 20:
        found = sv.Detections(
            BOXES[:1], confidence=np.array([confidence]), tracker_id=np.array([3])
        )
        tracks.update(BOTH, found, bgr=False)
    assert len(list(rows)) == 100 - 4
    assert tracks.finish()[0].frame == 22


def test_grey_frames_do_not_water_down_a_tracks_colours(model_copy):
    tagger = Tagger(changed(model_copy, needs_colour=["upper_black"]))
    photo, tracks = Image.open(PEOPLE[0]), TrackTagger(tagger)
    grey, box = photo.convert("L"), [[0, 0, *photo.size]]
    alone = [tagger.tag_boxes(image, box)[0].scores for image in (grey, photo)]
    pooled = [tracks.update(image, box, [1])[0].scores for image in (grey, photo, grey)]
    assert alone[1]["upper_black"] > 0.001
    assert [s["upper_black"] for s in pooled] == [0, *[alone[1]["upper_black"]] * 2]
    mean = (2 * alone[0]["female"] + alone[1]["female"]) / 3
    assert pooled[2]["female"] == pytest.approx(mean, abs=2e-5)


def test_a_withheld_crop_shows_its_tracks_tags_if_there_are_any(tagger_with):
    tracks = TrackTagger(with_scores(tagger_with, [(1, 0), (0.7, 1), (0, 0)]))
    results = [tracks.update(BOTH, BOXES[:1], [1])[0] for _ in range(3)]
    assert [(r.withheld and r.withheld.code, r.scores["female"]) for r in results] == [
        ("not_a_crop", 1),
        (None, 0.7),
        (None, 0.7),
    ]


def test_an_ended_track_is_reported_once_and_forgotten(tagger):
    tracks, ended = TrackTagger(tagger, max_age=2), []
    for ids in ([1, 2], [2], [2], [1, 2], [2], [2], [2], [1, 2]):
        results = tracks.update(BOTH, BOXES[-len(ids) :], ids)
        ended.append([(result.track.id, result.track.frames) for result in tracks.ended])
    assert ended == [[]] * 7 + [[(1, 2)]]
    assert [result.track.frames for result in results] == [1, 8]
    assert sorted(result.track.id for result in tracks.finish()) == [1, 2]
    assert tracks.finish() == []


@pytest.mark.parametrize("boxes", [None, BOXES])
def test_without_ids_the_tracking_is_ours(tagger, boxes):
    tracks = TrackTagger(SceneTagger(tagger, DETECTOR))
    frames = [tracks.update(BOTH, boxes) for _ in range(3)]
    assert [[r.track and r.track.id for r in results] for results in frames] == [
        [None, None],
        [None, None],
        [1, 2],
    ]
    assert [result.box for result in frames[2]] == BOXES.tolist()
    assert tracks.update(frame(), None if boxes is None else []) == []


def test_crop_of_gives_the_last_frames_crops_and_each_tracks_best(tagger):
    tracks, pixels = TrackTagger(tagger), BOTH.copy()
    red, blue = tracks.update(pixels, BOXES, [1, 2])
    pixels[:] = 0  # A camera may use its buffer again.
    assert np.array_equal(crop_of(blue), figure(BLUE))
    assert json.loads(json.dumps(red.to_dict()))["box"] == [9, 9, 41, 73]
    tracks.update(pixels, BOXES, [1, 2])
    with pytest.raises(ImageError, match="latest frame"):  # Kept records must not fill the memory.
        crop_of(blue)
    best, _ = pickle.loads(pickle.dumps(tracks.finish()))
    assert np.array_equal(crop_of(best), figure(RED))


def test_frames_of_a_turned_camera_are_set_upright(tagger):
    tracks = TrackTagger(SceneTagger(tagger, DETECTOR), rotate=90)
    results = tracks.update(np.rot90(BOTH))
    assert [(result.box, result.rotate) for result in results] == [(b, 90) for b in BOXES.tolist()]


def test_the_way_a_person_faces_is_one_crops_and_not_a_mean(tagger_with):
    spec = tagger_with().model.spec
    names = ["facing_front", *spec.attributes[1:]]
    thresholds = {name: dict.fromkeys(names, 0.5) for name in spec.thresholds}
    tagger = tagger_with(attributes=names, groups={}, marks={}, thresholds=thresholds)
    scores = iter([0.1, 0.9, 0.2])
    tracks = TrackTagger(use_runner(tagger, lambda _: np.full((1, len(names)), next(scores))))
    for confidence in (0.6, 0.9, 0.7):
        found = sv.Detections(
            BOXES[:1], confidence=np.array([confidence]), tracker_id=np.array([1])
        )
        (latest,) = tracks.update(BOTH, found, bgr=False)
    (final,) = tracks.finish()
    assert (latest.scores["facing_front"], final.scores["facing_front"]) == (0.2, 0.9)
    assert (final.frame, final.scores[names[1]]) == (2, 0.4)


def test_the_guides_supervision_loop_runs():
    guide = (ROOT / "docs/guide/video.md").read_text()
    program = re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1]
    write_video("street.mp4", two_walkers()[7:12], codec="mpeg4", pixel_format="yuv420p")

    def detect_and_track(pixels):
        xyxy = blobs(np.where(pixels > 120, 255, 0).astype(np.uint8), 0).xyxy
        return sv.Detections(xyxy, class_id=np.zeros(2, int), tracker_id=np.array([4, 9]))

    exec(program, names := {"detect_and_track": detect_and_track})
    assert [(r.track.id, r.track.frames) for r in names["results"]] == [(4, 5), (9, 5)]
    assert sum(1 for _ in Video("tagged.mp4")) == 5
