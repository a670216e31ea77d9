from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scenes.drawn import BLUE, DETECTOR, RED, figure, frame, write_video
from typer.testing import CliRunner

from dropnet import DropnetError
from dropnet.cli import app
from dropnet.data import read_data_set
from dropnet.images import decode

RED_TOP = ("--attribute", "red_top=a person in a red top")


@pytest.fixture
def label(stand_in, tmp_path, monkeypatch):
    """Labels the working folder, with a detector that finds drawn figures."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dropnet.scenes.scene.open_detector", lambda *_, **__: DETECTOR)

    def label(*options, path=".", out="labels.csv"):
        words = ["label", path, "-o", out, *RED_TOP, *options]
        return CliRunner().invoke(app, words, catch_exceptions=False)

    return label


def table():
    return read_data_set(Path("labels.csv")).train


def photo(name, *people):
    Image.fromarray(frame(*people)).save(name)


def test_each_person_in_a_photograph_is_cut_out_and_labelled_once(label, stand_in):
    photo("a.png", (10, 10, RED), (100, 50, BLUE))
    photo("b.png", (40, 20, (200, 0, 0)))
    photo("nobody.png")
    for _ in range(2):  # The second run finds the crops of the first among the photographs.
        assert label("--detect").exit_code == 0
        crops = table()
        assert crops.labels.ravel().tolist() == [1, 0, 1]
        assert crops.people().tolist() == [0, 0, 1]
        assert len([*Path("labels-crops").iterdir()]) == stand_in.crops_seen == 3
    assert np.abs(decode(crops.paths[1]).astype(int) - figure(BLUE)).mean() < 2


def test_another_tables_crops_are_not_cut_again(label):
    photo("a.png", (10, 10, RED))
    assert label("--detect", out="first.csv").exit_code == label("--detect").exit_code == 0
    assert len(table()) == 1


def test_given_boxes_are_cut_out(label):
    photo("a.png", (10, 10, RED), (100, 50, BLUE))
    Path("boxes.csv").write_text("image,x1,y1,x2,y2\na.png,100,50,132,114\na.png,10,10,42,74\n")
    assert label("--boxes", "boxes.csv").exit_code == 0
    assert table().labels.ravel().tolist() == [0, 1]


def test_a_track_gives_a_few_crops_that_stay_together(label):
    frames = [
        frame((2 * n, 10, (150 + n, 0, 0)), *([(200 - n, 90, BLUE)] if n < 8 else []))
        for n in range(80)
    ]
    write_video("clip.mov", frames)
    with pytest.raises(DropnetError, match="needs --detect"):
        label(path="clip.mov")
    assert label("--detect").exit_code == 0
    crops = table()
    by_person = [crops.labels[crops.people() == person, 0].tolist() for person in {*crops.people()}]
    assert sorted(by_person) == [[0], [1, 1, 1, 1]]


def test_unreadable_and_empty_pictures_are_named(label):
    photo("nobody.png")
    with pytest.raises(DropnetError, match="Nobody was found"):
        label("--detect")
    photo("a.png", (10, 10, RED))
    Path("broken.jpg").write_bytes(b"\xff\xd8 no picture")
    done = label("--detect")
    assert (done.exit_code, len(table())) == (1, 1) and "broken.jpg" in done.output


def test_scenes_are_refused_unless_they_are_cut_or_called_crops(label, stand_in, monkeypatch):
    embed = stand_in.embed_texts

    def with_green_landscapes(texts):
        return embed([text.replace("landscape", "green") for text in texts])

    monkeypatch.setattr(stand_in, "embed_texts", with_green_landscapes)
    Image.new("RGB", (64, 32), (40, 200, 40)).save("meadow.png")
    with pytest.raises(DropnetError, match="Add --detect"):
        label()
    assert not Path("labels.csv").exists()
    assert label("--crops").exit_code == 0
