"""A turned camera gives the upright camera's records, which also say how it was turned."""

import json
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image
from scenes.drawn import DETECTOR, RED, figure, frame, given_job, job_of, write_video
from support import FIXED_MODEL, dropnet, records

from dropnet import DropnetError
from dropnet.cli.scene_options import SceneOptions
from dropnet.formats.box_files import read_boxes
from dropnet.images.walk import ImageWalk
from dropnet.record_crops import crop_of
from dropnet.results import Result
from dropnet.scenes.live import LiveFrames
from dropnet.scenes.scene import SceneTagger

UPRIGHT, BOX = frame((40, 9, RED)), [40, 9, 72, 73]
each_turn = pytest.mark.parametrize("degrees", [90, 180, 270])


def recorded(degrees):
    """What a camera stores if its picture must be turned clockwise by this much."""
    return np.rot90(UPRIGHT, degrees // 90).copy()


def write(name, degrees):
    if name.endswith(".png"):
        Image.fromarray(recorded(degrees)).save(name)
    else:
        write_video(name, [recorded(degrees)] * 5)


@each_turn
@pytest.mark.parametrize("name", ["a.png", "a.mov"])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_turned_file_gives_the_upright_records_and_crops(plain_tagger, is_given, name, degrees):
    def tagged(rotate):
        write(name, rotate or 0)
        if not is_given:
            return records(job_of(plain_tagger, name, rotate=rotate))
        Path("b.csv").write_text(f"source,frame,x1,y1,x2,y2\n{name},2,40,9,72,73")
        files, listing = ImageWalk([Path(name)]), read_boxes(Path("b.csv"))
        return records(given_job(plain_tagger, files, listing, rotate=rotate))

    (upright,), (turned,) = tagged(None), tagged(degrees)
    assert (turned.box, turned) == (BOX, replace(upright, rotate=degrees))
    assert np.array_equal(crop_of(turned), figure(RED))


@each_turn
def test_python_turns_a_picture_too(plain_tagger, degrees):
    expected = replace(plain_tagger.tag_boxes(UPRIGHT, [BOX])[0], rotate=degrees)
    assert plain_tagger.tag_boxes(recorded(degrees), [BOX], rotate=degrees) == [expected]
    found = SceneTagger(plain_tagger, DETECTOR).tag(recorded(degrees), rotate=degrees)
    assert found == [replace(expected, confidence=1)]


def test_a_live_camera_is_turned(monkeypatch):
    camera = SimpleNamespace(read=lambda: (True, recorded(90)[..., ::-1].copy()), release=int)
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: camera)
    frames = LiveFrames("camera:0", 10, rotate=90)
    assert np.array_equal(next(iter(frames)).pixels(), UPRIGHT)
    assert frames.has_closed(timeout=30)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_a_table_keeps_the_turn_and_another_turn_is_another_job(output):
    write("a.png", 90)
    Path("b.csv").write_text("x1,y1,x2,y2\n40,9,72,73")
    command = ["tag", "a.png", "-m", FIXED_MODEL, "--boxes", "b.csv", "-o", output]
    assert dropnet(*command, "--rotate", 90).returncode == 0
    assert "differs in: rotate" in dropnet(*command, "--rotate", 270).stderr
    found = json.loads(dropnet("find", output, "--json").stdout)
    assert np.array_equal(crop_of(Result(**found)), figure(RED))


def test_only_quarter_turns_of_whole_pictures_are_taken(plain_tagger):
    with pytest.raises(DropnetError, match="90, 180 or 270"):
        SceneOptions(detect=True, rotate=45)
    with pytest.raises(DropnetError, match="needs --boxes or --detect"):
        SceneOptions(rotate=90)
    with pytest.raises(ValueError, match="90, 180 or 270"):
        plain_tagger.tag_boxes(UPRIGHT, [BOX], rotate=45)
