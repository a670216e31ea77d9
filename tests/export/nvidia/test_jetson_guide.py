"""The guide's commands, with stand-ins for the GPU, the camera and the detector."""

import json
import signal
import time
from pathlib import Path

import cv2
import pytest
from support import PEOPLE, ROOT
from system.test_docs import code_lines, commands_in, whole_picture_detector
from typer.testing import CliRunner

from dropnet.cli import app

pytestmark = pytest.mark.slow

RECORDS = Path("tracks.jsonl")


class Camera:
    """Shows one person until they have a record, and then presses Ctrl-C."""

    def __init__(self, number):
        self.picture, self.deadline = cv2.imread(str(PEOPLE[0])), time.monotonic() + 120
        self.written, self.watched = RECORDS.stat().st_size, True

    def read(self):
        time.sleep(0.05)
        is_done = RECORDS.stat().st_size > self.written or time.monotonic() > self.deadline
        if is_done and self.watched:
            self.watched = False
            signal.raise_signal(signal.SIGINT)
        return True, self.picture

    def release(self):
        pass


def test_the_guide_leads_from_a_camera_to_records(stand_in_gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setattr("dropnet.scenes.scene.open_detector", whole_picture_detector)
    monkeypatch.setattr(cv2, "VideoCapture", Camera)
    watched = 0
    for words in commands_in(code_lines("export/jetson.md")):
        words = ["camera:0" if "://" in word else word for word in words]
        stand_in_gpu.batches.clear()
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == 0, (words, done.output)
        assert bool(stand_in_gpu.batches) == (words[0] in ("engine", "tag"))
        watched += "camera:0" in words

    records = [json.loads(line) for line in RECORDS.read_text().splitlines()]
    assert [record["track"]["state"] for record in records] == ["settled", "ended"] * watched
    assert watched and all(record["tags"] for record in records)
    assert Path("counts.html").exists()
