from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scenes.drawn import BLUE, DETECTOR, RED, blobs, frame, given_job, write_video
from support import FIXED_MODEL, dropnet, for_taggers, records

from dropnet import DropnetError, TrackTagger
from dropnet.cli.scene_options import SceneOptions
from dropnet.formats.box_files import read_boxes
from dropnet.images.boxes import Detections
from dropnet.images.walk import ImageWalk
from dropnet.results import Crossing
from dropnet.scenes.scene import SceneModels, SceneTagger
from dropnet.scenes.zones import Crossings, ZoneAndLines
from dropnet.search.reading import read_blocks
from dropnet.tagging.detected_boxes import DetectedBoxes

DOOR = {"door": [100, 0, 100, 200]}
RIGHT_HALF = [128, 0, 256, 160]


def crossings_of(feet, lines=DOOR):
    """Of someone who is 80 pixels tall, and takes a step each second."""
    crossings = Crossings(ZoneAndLines(lines=lines).lines)
    for time, (x, y) in enumerate(feet):
        crossings.step([x - 10, y - 79, x + 10, y + 1], time)
    return [(crossing.time, crossing.direction) for crossing in crossings.found]


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([50, 150], [(1, "right")]),
        ([50, 100, 150, 100, 50], [(2, "right"), (3, "left")]),
        ([50, 103, 98, 104, 97, 105, 150], [(5, "right")]),
        ([50, 103, 98, 104, 50], []),
        ([50, 150, 98, 104, 150], [(1, "right")]),
        ([50, 103], [(1, "right")]),
    ],
)
def test_someone_who_dithers_on_a_line_crosses_it_once(places, expected):
    found = crossings_of([(x, 100) for x in places], {"door": [100, 200, 100, 0]})
    mirrored = crossings_of([(x, 100) for x in places])
    assert [way for _, way in found] == [way for _, way in mirrored] == [w for _, w in expected]
    if 100 not in places:  # A step onto the line belongs to either side.
        assert found == mirrored == expected


@pytest.mark.parametrize("ends", [[0, 100, 200, 140], [200, 140, 0, 100]])
def test_a_flat_line_is_crossed_down_or_up_and_only_between_its_ends(ends):
    assert crossings_of([(50, 50), (150, 200), (150, 50)], {"a": ends}) == [(1, "down"), (2, "up")]
    assert crossings_of([(250, 50), (250, 200)], {"a": ends}) == []


def test_a_zone_goes_by_the_feet():
    triangle = ZoneAndLines([(0, 100), (200, 100), (0, 300)])
    boxes = [[10, 0, 30, 120], [10, 0, 30, 90], [150, 100, 170, 290]]
    assert [triangle.keeps(box) for box in boxes] == [True, False, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zone": "1,2,3"}, "pairs of numbers"),
        ({"zone": "a,b,c,d"}, "pairs of numbers"),
        ({"zone": "0,0,0.5,1"}, "in pixels"),
        ({"zone": "0,0,nan,9"}, "in pixels"),
        ({"zone": "0,0,5,5,9,9"}, "no area"),
        ({"zone": "0,0,768,0,0,576,768,576"}, "edges cross"),
        ({"line": ["1,2,3,4"]}, "a name of its own"),
        ({"line": ["a=1,2,3,4", "a=5,6,7,8"]}, "a name of its own"),
        ({"line": ["a=5,5,5,5"]}, "two different ends"),
    ],
)
def test_a_wrong_zone_or_line_is_refused(plain_tagger, options, message):
    with pytest.raises(DropnetError, match=message):
        SceneOptions(detect=True, **options).job([plain_tagger.pipeline], ImageWalk([Path()]))


def walk():
    """Red walks into the right half, where its feet are from frame 15. Blue stays on the left."""
    return [frame((8 * n - 2, 9, RED), (9, 90, BLUE)) for n in range(1, 21)]


def detected(scenes, **marks):
    models = SceneModels(scenes, ZoneAndLines(**marks))
    job = DetectedBoxes(models, ImageWalk([Path()], videos=True))
    return for_taggers(job, *scenes)


def test_a_track_is_its_time_in_the_zone_and_has_all_its_crossings(plain_tagger):
    write_video("a.mov", walk())
    scenes = [SceneTagger(plain_tagger, DETECTOR)]
    job = detected(scenes, zone=RIGHT_HALF, lines=DOOR)
    (red,) = records(job)
    crossings = [{"line": "door", "time": 1.0, "direction": "right"}]
    track = {"id": 1, "start": 1.4, "end": 1.9, "frames": 6, "crossings": crossings}
    assert (red.to_dict()["track"], red.frame) == (track, 15)
    assert job.settings.keys() - detected(scenes).settings.keys() == {"zone", "lines"}
    (nobody,) = records(detected(scenes, zone=[200, 100, 250, 150]))
    assert nobody.withheld.code == "nothing_detected"


def test_a_face_stands_where_its_person_does(plain_tagger, tagger_with):
    def heads(pixels, least, part):
        people = blobs(pixels, least)
        return Detections(people.xyxy + np.array([6, 2, -6, -18]), people.confidence)

    faces = SceneTagger(tagger_with("faces"), replace(DETECTOR, subject="face", network=heads))
    pixels = frame((9, 9, RED), (200, 9, BLUE))
    write_video("a.mov", [pixels] * 5)
    Image.fromarray(pixels).save("b.png")
    job = detected([SceneTagger(plain_tagger, DETECTOR), faces], zone=[128, 70, 256, 80])
    found = [(result.model, result.box[0] > 128) for result in records(job)]
    assert found == [("own", True), ("faces", True)] * 2


def test_in_python_a_given_box_outside_the_zone_keeps_its_place_in_the_list(plain_tagger):
    given = TrackTagger(plain_tagger, fps=10, zone=RIGHT_HALF, lines=DOOR)
    own = TrackTagger(SceneTagger(plain_tagger, DETECTOR), fps=10, zone=RIGHT_HALF, lines=DOOR)
    for pixels in walk():
        red, blue = given.update(pixels, blobs(pixels, 0.5).xyxy, [1, 2])
        found = own.update(pixels)
    assert (blue.withheld.code, blue.track, blue.tags) == ("outside_zone", None, [])
    assert [result.track for result in found] == [red.track]
    assert [r.track.crossings for r in given.finish()] == [[Crossing("door", 1, "right")]]


def write_walk():
    write_video("a.mov", walk())
    rows = (f"{n},7,{8 * n - 1},10,32,64\n{n},8,10,91,32,64\n" for n in range(1, 21))
    Path("t.txt").write_text("".join(rows))
    return ImageWalk([Path("a.mov")]), read_boxes(Path("t.txt"))


def test_a_line_outside_the_picture_is_named_once(tagger, caplog):
    tracks = TrackTagger(tagger, lines={**DOOR, "gate": [1600, 0, 1600, 1080]})
    for _ in range(2):
        tracks.update(np.zeros((160, 256, 3), np.uint8), [[9, 9, 41, 73]])
    assert caplog.messages == [
        "The line 'gate' lies outside the picture, which is 256 x 160 pixels."
    ]


def test_a_zone_outside_the_picture_is_named(tagger, caplog):
    TrackTagger(tagger, zone=[300, 0, 900, 99]).update(np.zeros((160, 256, 3), np.uint8), [])
    assert caplog.messages == ["The zone lies outside the picture, which is 256 x 160 pixels."]


def test_a_line_through_a_folder_of_frames_needs_their_rate(plain_tagger):
    _, listing = write_walk()
    Path("frames").mkdir()
    for number, pixels in enumerate(walk(), 1):
        Image.fromarray(pixels).save(f"frames/{number:06}.png")
    job = partial(given_job, plain_tagger, ImageWalk([Path("frames")]), listing)
    with pytest.raises(DropnetError, match="--fps"):
        job(zone_and_lines=ZoneAndLines(lines=DOOR))
    red = records(job(zone_and_lines=ZoneAndLines(lines=DOOR), fps=10))[-2]
    assert red.track.crossings == [Crossing("door", 1, "right")]


@pytest.mark.parametrize("pool", [True, False])
def test_a_files_boxes_outside_the_zone_get_no_record(plain_tagger, pool):
    job = given_job(plain_tagger, *write_walk(), pool=pool, zone_and_lines=ZoneAndLines(RIGHT_HALF))
    assert [(r.box_id, r.frame) for r in records(job)] == [("7", n) for n in range(15, 21)]


def test_a_line_needs_tracks(plain_tagger):
    with pytest.raises(DropnetError, match="needs a video"):
        detected([SceneTagger(plain_tagger, DETECTOR)], lines=DOOR)
    with pytest.raises(DropnetError, match="track ids"):
        given_job(plain_tagger, *write_walk(), pool=False, zone_and_lines=ZoneAndLines(lines=DOOR))


@pytest.mark.slow
def test_the_command_writes_crossings_and_keeps_another_line_out_of_its_file():
    write_walk()
    command = ["tag", "a.mov", "-m", FIXED_MODEL, "--boxes", "t.txt", "-o", "out.csv", "--line"]
    assert dropnet(*command, "door=100,0,100,200").returncode == 0
    red, blue = next(read_blocks(Path("out.csv"), ())).records(np.array([38, 39]))
    assert (red.track.crossings, blue.track.crossings) == ([Crossing("door", 1, "right")], None)
    assert "differs in: lines" in dropnet(*command, "door=90,0,90,200").stderr
