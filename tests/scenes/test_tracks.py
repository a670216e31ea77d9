import csv
import json
import shutil
import subprocess
import sys
import tracemalloc
from collections import deque
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scenes.drawn import (
    BLUE,
    DETECTOR,
    RED,
    blobs,
    figure,
    frame,
    given_job,
    job_of,
    two_walkers,
    with_scores,
    write_video,
)
from support import FIXED_MODEL, dropnet, for_taggers, records

from dropnet import DropnetError
from dropnet.formats.box_files import read_boxes
from dropnet.images.boxes import Detections
from dropnet.images.walk import ImageWalk
from dropnet.record_crops import crop_of
from dropnet.scenes.annotation import Annotator
from dropnet.scenes.scene import SceneModels, SceneTagger
from dropnet.scenes.video import Video
from dropnet.tagging import folder_tagging
from dropnet.tagging.detected_boxes import DetectedBoxes
from dropnet.tagging.folder_tagging import tag_into_file


@pytest.fixture
def tagger(plain_tagger):
    return plain_tagger


def test_each_track_has_its_times_its_best_crop_and_its_mean_scores(tagger):
    frames = two_walkers()
    write_video("a.mov", frames)
    annotator = Annotator(Path("shown"), [Path("a.mov")])
    red, blue = records(job_of(tagger, "a.mov", annotator=annotator))
    assert red.to_dict()["track"] == {"id": 1, "start": 0, "end": 1.1, "frames": 12}
    assert blue.to_dict()["track"] == {"id": 2, "start": 0.7, "end": 2.9, "frames": 22}
    assert (red.frame, red.time, red.box, red.confidence) == (5, 0.4, [20, 10, 52, 74], 1)
    singles = tagger.tag(
        frames[n - 1][10:74, 4 * n : 4 * n + 32] for n in range(1, 11)
    )  # It settles.
    mean = np.mean([list(single.scores.values()) for single in singles], axis=0)
    assert list(red.scores.values()) == pytest.approx(mean, abs=3e-5)
    assert np.array_equal(crop_of(red), figure(RED))
    assert Image.open("shown/a.mov.track-2.annotated.jpg").getpixel((9, 9))[2] > 240


def test_faint_boxes_carry_a_track_but_add_no_scores(tagger):
    write_video("a.mov", [frame((n, 9, (60, 0, 0) if 3 < n < 30 else RED)) for n in range(32)])
    (result,) = records(job_of(tagger, "a.mov"))
    assert result.to_dict()["track"] == {"id": 1, "start": 0, "end": 3.1, "frames": 6}


def test_the_best_crop_is_neither_cut_off_nor_covered(tagger):
    boxes = iter(
        [
            ([[0, -5, 32, 64]], [0.99]),
            ([[0, 5, 32, 69], [16, 5, 48, 69]], [0.99, 0.6]),
            ([[1, 5, 33, 69]], [0.8]),
        ]
    )
    detector = replace(DETECTOR, network=lambda *_: Detections(*map(np.array, next(boxes))))
    write_video("a.mov", [frame((0, 5, RED))] * 3)
    (result,) = records(job_of(tagger, "a.mov", detector, motion=False))
    assert result.frame == 3


def test_a_track_that_is_always_too_small_is_withheld(tagger):
    pixels = frame()
    pixels[10:26, 10:18] = RED
    write_video("a.mov", [pixels] * 3)
    (result,) = records(job_of(tagger, "a.mov"))
    assert (result.withheld.code, result.tags, result.track.frames) == ("too_small", [], 3)


def test_what_is_no_crop_is_not_pooled_and_is_no_best_crop(tagger_with):
    blank = frame()
    blank[9:73, 9:41] = RED
    write_video("a.mov", [blank, frame((9, 9, RED)), *[frame((9, 9, (200, 0, 0)))] * 2])
    tagger = with_scores(tagger_with, [(0.5, 1), (0, 0.4), (0.8, 0.9), (0.4, 0.7)])
    (result,) = records(job_of(tagger, "a.mov"))
    assert (result.scores["female"], result.scores["is_crop"], result.frame) == (0.6, 0.8, 3)
    assert (result.withheld, result.vector[0], result.vector[-1]) == (None, 1, 1)
    assert result.tags == []  # Neither a subjective attribute nor is_crop is shown.


def test_a_false_detection_is_withheld_in_a_video_and_in_a_photo(tagger_with):
    write_video("a.mov", [frame((9, 9, RED))] * 3)
    Image.fromarray(frame((9, 9, RED))).save("b.png")
    tagger = with_scores(tagger_with, [(0.98, 0.4)] * 4)
    track, photo = records(job_of(tagger, "."))
    for result in (track, photo):
        assert (result.withheld.code, result.tags, result.vector) == ("not_a_crop", [], None)
        assert "What the detector found does not look like one person" in result.withheld.message


def spans(tagger, name):
    return [(r.track.id, r.track.start, r.track.end) for r in records(job_of(tagger, name))]


def test_another_person_in_the_same_place_is_another_track(tagger):
    write_video("a.mov", [frame((9, 9, RED))] * 15 + [frame((9, 9, BLUE))] * 25)
    # A settled track is checked in every fifth frame, and its place stays its own for a second.
    assert spans(tagger, "a.mov") == [(1, 0, 1.8), (2, 2.9, 3.9)]
    found = records(job_of(tagger, "a.mov"))
    for result, alone in zip(found, tagger.tag([figure(RED), figure(BLUE)]), strict=True):
        assert result.scores == pytest.approx(alone.scores, abs=3e-5)


def test_someone_who_passes_in_front_neither_ends_a_track_nor_adds_to_it(tagger):
    red, blue = frame((9, 9, (240, 0, 0))), frame((9, 9, BLUE))
    write_video("a.mov", [red] * 15 + ([blue] * 10 + [red] * 2) * 2)
    (result,) = records(job_of(tagger, "a.mov"))
    assert result.to_dict()["track"] == {"id": 1, "start": 0, "end": 3.8, "frames": 19}
    assert result.scores == pytest.approx(tagger.tag([crop_of(result)])[0].scores, abs=3e-5)


def test_light_that_fades_does_not_end_a_track(tagger):
    write_video("a.mov", [frame((9, 9, (255 - n,) * 3)) for n in range(70)])
    assert spans(tagger, "a.mov") == [(1, 0, 6.9)]


def test_a_pause_in_the_recording_ends_every_track(tagger):
    with av.open("a.mkv", "w") as file:
        stream = file.add_stream("ffv1", 10, width=256, height=160, pix_fmt="bgr0")
        for tenths in (0, 1, 2, 600, 601, 602):
            picture = av.VideoFrame.from_ndarray(frame((9, 9, RED)), format="rgb24")
            picture.pts, picture.time_base = tenths, Fraction(1, 10)
            file.mux(stream.encode(picture))
        file.mux(stream.encode())
    assert spans(tagger, "a.mkv") == [(1, 0, 0.2), (2, 60, 60.2)]


def test_a_cut_ends_every_track_but_a_moving_camera_does_not(tagger):
    detector = replace(DETECTOR, network=lambda pixels, least, _: blobs(pixels[:80], least))
    for grounds, lengths in [([0, 0, 0, 200, 200, 200], [3, 3]), ([0, 200] * 3, [6])]:
        frames = [frame((9, 9, RED)) for _ in grounds]
        for pixels, ground in zip(frames, grounds, strict=True):
            pixels[80:] = ground
        write_video("a.mov", frames)
        assert [r.track.frames for r in records(job_of(tagger, "a.mov", detector))] == lengths


def test_nobody_is_lost_where_frames_are_far_apart(tagger):
    frames = [frame((9, 9, RED), (x, 90, BLUE)) for x in (0, 100, 200)]
    write_video("a.mov", frames, rate=Fraction(1, 2))
    assert spans(tagger, "a.mov") == [(1, 0, 4), (2, 0, 4)]


def test_a_fast_video_is_thinned(tagger):
    write_video("a.mov", [frame((9, 9, RED))] * 30, rate=30)
    counts = [records(job_of(tagger, "a.mov", fps=fps))[0].track.frames for fps in (None, 5, 30)]
    assert counts == [10, 5, 30]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_length(tagger):
    peaks = []
    for length in (40, 40, 320):  # The first run imports.
        write_video("a.mov", [frame((9, 9, RED))] * length)
        tracemalloc.start()
        deque(job_of(tagger, "a.mov").run([tagger.pipeline], ["a.mov"]), maxlen=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 1e6  # 280 more crops would be 7 MB.


def tracks_in(path):
    if path.suffix == ".csv":
        rows = csv.DictReader(path.read_text().splitlines())
        return [(r["source"], int(r["track.id"]), float(r["track.end"])) for r in rows]
    is_parquet = path.suffix == ".parquet"
    rows = pq.read_table(path).to_pylist() if is_parquet else map(json.loads, path.open())
    return [(r["source"], r["track"]["id"], r["track"]["end"]) for r in rows]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_a_video_that_was_half_done_is_done_again(tagger, name, monkeypatch):
    Path("in").mkdir()
    write_video("in/a.mov", two_walkers())
    shutil.copy("in/a.mov", "in/b.mov")
    job = job_of(tagger, "in")

    def kill(files):
        if 1.85 < files < 2:  # After the second video's first record.
            raise KeyboardInterrupt

    monkeypatch.setattr(folder_tagging, "_COMMIT_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        tag_into_file([tagger.pipeline], job.files, Path(name), job=job, on_progress=kill)
    tally = tag_into_file([tagger.pipeline], job.files, Path(name), job=job)
    assert (tally.earlier, tally.done, tally.failed) == (1, 2, 0)
    assert tracks_in(Path(name)) == [
        (f"in/{video}.mov", *track) for video in "ab" for track in [(1, 1.1), (2, 2.9)]
    ]


def test_mots_boxes_are_cut_from_a_video(tagger, street):
    picture, ((x1, y1, x2, y2), *_), (crop, *_) = street
    write_video("a.mov", [np.asarray(picture.rotate(180)), np.asarray(picture)])
    lines = [f"{number},7,{x1 + 1},{y1 + 1},{x2 - x1},{y2 - y1}\n" for number in (2, 3)]
    Path("det.txt").write_text("".join(lines))
    found, beyond = records(
        given_job(tagger, ImageWalk([Path("a.mov")]), read_boxes(Path("det.txt")))
    )
    assert (found.frame, found.time, found.box_id) == (2, 0.1, "7")
    assert found.scores == pytest.approx(tagger.tag([crop])[0].scores, abs=2e-5)
    assert (beyond.frame, beyond.error.code) == (3, "frame_not_found")
    shutil.copy("a.mov", "b.mov")
    with pytest.raises(DropnetError, match="is for one video"):
        given_job(tagger, ImageWalk([Path()], videos=True), read_boxes(Path("det.txt")))


@pytest.mark.slow
def test_the_command_goes_from_a_video_to_tracks(yolox):
    pixels = frame()
    pixels[64:96, 96:128] = RED
    write_video("a.mov", [pixels] * 4)
    done = dropnet("tag", ".", "-m", FIXED_MODEL, "--detect", "--detector", yolox)
    assert json.loads(done.stdout)["track"] == {"id": 1, "start": 0, "end": 0.3, "frames": 4}


@pytest.mark.slow
def test_only_videos_and_the_hub_need_an_extra(yolox):
    Image.fromarray(frame((9, 9, RED))).save("a.png")
    Path("b.mp4").touch()
    program = (
        "import sys; from dropnet.cli import main; "
        "absent = 'av huggingface_hub pooch onnx supervision torch'.split(); "
        "sys.modules.update(dict.fromkeys(absent)); "
        "main()"
    )
    command = [sys.executable, "-c", program, "tag", "-m", FIXED_MODEL, "--detect"]
    run = partial(subprocess.run, capture_output=True, text=True)
    assert run([*command, "a.png", "--detector", yolox]).returncode == 0
    assert 'pip install ".[video]"' in run([*command, ".", "--detector", yolox]).stderr
    assert 'pip install ".[detect]"' in run([*command, "a.png"]).stderr


@pytest.mark.parametrize(
    ("brightness", "is_crop", "speed", "is_object"),
    [(140, 0.7, 0, True), (140, 0.99, 0, False), (255, 0.7, 0, False), (140, 0.7, 6, False)],
)
def test_only_what_never_moves_and_leaves_both_networks_unsure_is_an_object(
    tagger_with, brightness, is_crop, speed, is_object
):
    write_video("a.mov", [frame((9 + speed * n, 9, (brightness, 0, 0))) for n in range(15)])
    (result,) = records(job_of(with_scores(tagger_with, [(0, is_crop)] * 15), "a.mov"))
    assert (result.withheld and result.withheld.code) == ("not_a_crop" if is_object else None)


def test_looking_only_where_the_picture_changed_finds_the_same(tagger):
    areas = []

    def in_part(pixels, least, part):
        x1, y1, x2, y2 = part or (0, 0, 256, 160)
        areas.append((x2 - x1) * (y2 - y1) / (256 * 160))
        xyxy, confidence = blobs(pixels[y1:y2, x1:x2], least)
        return Detections(xyxy + np.array([x1, y1, x1, y1]), confidence)

    # One stands where the region's edge cuts them. The other passes, waits, and is gone.
    walk = [[(min(8 * n, 200), 80, BLUE)] if n < 35 else [] for n in range(60)]
    write_video("a.mov", [frame((120, 9, RED), *walker) for walker in walk])
    detector = replace(DETECTOR, network=in_part)
    found = records(job_of(tagger, "a.mov", detector))
    assert sum(areas) < 20
    assert [result.track.frames for result in found] == [35, 60]
    assert found == records(job_of(tagger, "a.mov", detector, motion=False))


def test_an_annotated_video_plays_as_long_and_shows_the_boxes(tagger):
    write_video("a.mov", [frame((20 + n, 40, BLUE))[:159, :255].copy() for n in range(30)], rate=30)
    records(job_of(tagger, "a.mov", annotator=Annotator(Path("shown"), [Path("a.mov")])))
    video = Video("shown/a.mov.annotated.mp4")
    shown = list(video)
    assert (len(shown), shown[-1].time, video.error) == (30, 0.967, None)
    pixels = shown[27].pixels()
    assert pixels[70, 47, 0] > 150 > pixels[70, 60, 0]  # The box's edge, and its inside.
    assert pixels[:30, 300:].min() < 80  # The list has text.


def test_a_face_goes_with_its_person_in_photos_and_videos(tagger, tagger_with):
    def heads(pixels, least, part):
        """Blue figures alone have a face, and there is a portrait on the wall."""
        people = blobs(pixels * np.array([0, 0, 1], np.uint8), least).xyxy
        faces = np.vstack([people + np.array([6, 2, -6, -18]), [[100, 100, 132, 150]]])
        return Detections(faces, np.ones(len(faces)))

    faces = SceneTagger(tagger_with("faces"), replace(DETECTOR, subject="face", network=heads))
    models = SceneModels([faces, SceneTagger(tagger, DETECTOR)])
    pixels = frame((9, 9, RED), (200, 9, BLUE))
    write_video("a.mov", [pixels] * 5)
    Image.fromarray(pixels).save("b.png")
    found = records(
        for_taggers(DetectedBoxes(models, ImageWalk([Path()], videos=True)), faces, tagger)
    )
    expected = [("own", 1, 0), ("own", 2, 2), ("faces", None, 1), ("faces", 2, 2)]
    assert [(r.model, r.person, r.box[2] // 100) for r in found] == expected * 2


@pytest.mark.parametrize("frames", ["a.mov", "frames"])
def test_a_files_track_ids_pool_and_a_resumed_job_agrees(tagger, frames):
    pictures = [frame((9, 9, colour), (99, 9, BLUE)) for colour in (RED, BLUE, RED)]
    write_video("a.mov", pictures)
    Path("frames").mkdir()
    for number, pixels in enumerate(pictures, start=1):
        Image.fromarray(pixels).save(f"frames/{number}.png")
    Path("t.txt").write_text("".join(f"{n},7,10,10,32,64\n{n},8,100,10,32,64\n" for n in (1, 2, 3)))
    job = partial(given_job, tagger, ImageWalk([Path(frames)]), read_boxes(Path("t.txt")))
    red, blue = (r.scores["upper_red"] for r in tagger.tag([figure(RED), figure(BLUE)]))
    assert abs(red - blue) > 0.01
    pooled = records(job())
    expected = [red, blue, (red + blue) / 2, blue, (2 * red + blue) / 3, blue]
    assert [r.scores["upper_red"] for r in pooled] == pytest.approx(expected, abs=3e-5)
    assert (pooled[4].box_id, pooled[4].track.id, pooled[4].track.frames) == ("7", 7, 3)
    alone = records(job(pool=False))[4]
    assert (alone.track, alone.scores["upper_red"]) == (None, pytest.approx(red, abs=3e-5))
    assert records(job(), job().files[-1:])[-2:] == pooled[4:]


def test_mots_frames_count_alike_whichever_images_are_given(tagger):
    for number in range(3):
        Image.fromarray(frame((9, 9, RED))).save(f"frame_{number}.jpg")
    Path("t.txt").write_text("2,1,10,10,32,64\n")
    for paths in ([Path()], [Path("frame_1.jpg"), Path("frame_2.jpg")]):
        (result,) = records(given_job(tagger, ImageWalk(paths), read_boxes(Path("t.txt"))))
        assert Path(result.source).name == "frame_1.jpg"
