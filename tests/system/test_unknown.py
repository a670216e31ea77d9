"""A grey picture of a red top is neither red nor "not red", wherever its record goes."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import supervision as sv
from PIL import Image
from support import FIXED_MODEL, ROOT, changed
from system.formats.stored import dropnet

from dropnet import Tagger, TrackTagger

RED = Image.open(ROOT / "examples/people/street-444.jpg").convert("RGB").resize((64, 128))
RED.paste((200, 30, 30), (12, 22, 52, 66))
GREY = RED.convert("L").convert("RGB")
BOX = [[0, 0, *RED.size]]
COLOURS = ["upper_black", "upper_red", "upper_gray"]  # in the model's order


@pytest.fixture(autouse=True)
def _crops(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changed(shutil.copytree(FIXED_MODEL, Path("model")), format_version=2, needs_colour=COLOURS)
    Path("in").mkdir()
    GREY.save("in/grey.png")
    RED.save("in/red.png")
    Image.merge("RGB", RED.split()[::-1]).save("in/blue.png")


def test_a_record_names_what_its_crop_cannot_show():
    grey, red, tiny = Tagger("model").tag([GREY, RED, GREY.resize((8, 10))])
    assert (grey.unknown, red.unknown, tiny.unknown) == (COLOURS, None, None)
    assert "unknown" not in red.to_dict() and "upper_red" in red.tags
    (chosen,) = Tagger("model", attributes=["hat", "upper_red"]).tag([GREY])
    assert chosen.unknown == ["upper_red"]


def test_no_threshold_makes_a_tag_of_it():
    (grey,) = Tagger("model", thresholds="balanced", overrides={"upper_red": 0}).tag([GREY])
    assert dict(zip(grey.scores, grey.vector, strict=True))["upper_red"] == 0
    assert "upper_red" not in grey.tags


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_a_search_matches_it_neither_way(name):
    dropnet("tag in -m model -o", name)
    assert dropnet(f"find {name} upper_red").stdout == "in/red.png\n"
    without = dropnet(f"find {name} --not upper_red")
    assert without.stdout == "in/blue.png\n" and "1 for which an attribute" in without.stderr
    found = [json.loads(line) for line in dropnet(f"find {name} --json").stdout.splitlines()]
    assert found == [r.to_dict() for r in Tagger("model").tag(sorted(Path("in").iterdir()))]


def test_tables_leave_it_empty_or_list_it():
    dropnet("tag in -m model -o out.csv")
    _, grey, red = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert [name for name in grey if name.startswith("tag.") and not grey[name]] == [
        f"tag.{name}" for name in COLOURS
    ]
    assert red["tag.upper_red"] == "1"
    dropnet("tag in -m model -o out.parquet")
    assert pq.read_table("out.parquet")["unknown"].to_pylist() == [None, COLOURS, None]
    found = Tagger("model").tag_detections(GREY, sv.Detections(np.array(BOX)))
    assert found.data["unknown"].tolist() == [", ".join(COLOURS)]


def test_a_track_knows_what_any_of_its_crops_has_shown():
    tagger = Tagger("model")
    tracks = TrackTagger(tagger)
    first, second, third = (tracks.update(frame, BOX, [1])[0] for frame in (GREY, RED, GREY))
    assert (first.unknown, second.unknown, third.unknown) == (COLOURS, None, None)
    assert third.scores["upper_red"] == tagger.tag([RED])[0].scores["upper_red"]


def test_eval_counts_it_apart_and_not_as_a_miss():
    Path("in/labels.csv").write_text("image,upper_red\ngrey.png,1\nred.png,1\nblue.png,0\n")
    figures = json.loads(dropnet("eval -m model --data in/labels.csv --json").stdout)
    assert figures["unknown"] == dict.fromkeys(COLOURS, 1)  # A red top is not black or grey.
    assert figures["by_attribute"]["upper_red"]["f1"]["f1"] == 100
    assert "Unknown: 3 labels" in dropnet("eval -m model --data in/labels.csv").stdout


def test_the_gallery_filters_it_neither_way(chromium):
    dropnet("tag in -m model -o out.jsonl")
    dropnet("find out.jsonl -o page.html")
    page = chromium.new_page()
    page.goto(Path("page.html").absolute().as_uri())
    page.locator(".picture").nth(1).click()
    assert "upper_red" in page.inner_text("#unknown")
    page.click("#close")
    page.click('.chip button[value="upper_red"][data-wanted="false"]')
    assert page.locator("main .source").all_text_contents() == ["in/blue.png"]
