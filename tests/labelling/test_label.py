import json
import os
from pathlib import Path

import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from dropnet.data import read_data_set
from dropnet.errors import DropnetError
from dropnet.files import sha256
from dropnet.labelling import job
from dropnet.labelling.corrections import PAGE_COLUMNS

RED_TOP = ("--attribute", "red_top=a person in a red top")
TOPS = (*RED_TOP, "--attribute", "blue_top=a person in a blue top")


def written():
    return read_data_set(Path("labels.csv")).train


def test_the_table_has_the_labels_and_says_that_a_model_made_them(draw, label):
    paths = [draw("0.png", "red"), draw("1.png", "blue", "red"), draw("2.png", "grey", "green")]
    trousers = ("--attribute", "red_legs=a person in red trousers")
    done = label(*RED_TOP, *trousers, "--terms", "Internal use")
    assert done.exit_code == 0
    assert ["red_top", "upper", "1", "2", "0", "0"] in map(str.split, done.stdout.splitlines())
    crops = written()
    assert crops.paths == paths
    assert crops.labels.tolist() == [[1, 0], [0, 1], [0, 0]]
    (source,) = crops.sources
    assert "SigLIP 2" in source.labelled_by
    assert source.terms == "Internal use"


def test_a_doubtful_crop_stays_unknown(draw, label):
    for name, top in enumerate(["red", "red", (125, 85, 85), "blue", "blue"]):
        draw(f"{name}.png", top)
    label(*RED_TOP)
    assert_array_equal(written().labels.ravel(), [1, 1, nan, 0, 0])


def test_an_attribute_that_no_crop_has_gets_no_positive_and_a_warning(draw, label):
    draw("0.png", "blue"), draw("1.png", "grey")
    assert "cannot learn them yet: red_top" in label(*RED_TOP).stderr
    assert written().labels.ravel().tolist() == [0, 0]


def test_an_attribute_that_most_people_have_gets_the_benefit_of_the_doubt(draw, label):
    draw("0.png", "grey")
    Path("own.toml").write_text(
        '[attributes]\nrare = "red"\nusual = { yes = "red", common = true }'
    )
    label("--prompts", "own.toml")
    assert written().labels.tolist() == [[0, 1]]


def test_a_square_crop_has_no_parts_unless_the_prompts_name_one(draw, label):
    draw("face.png", "red", width=32)
    Path("own.toml").write_text('[attributes]\nbrow = { yes = "red", part = "head" }')
    rows = [
        line.split()[:2] for line in label(*RED_TOP, "--prompts", "own.toml").stdout.split("\n")
    ]
    assert ["red_top", "whole"] in rows
    assert ["brow", "head"] in rows


@pytest.mark.parametrize(("option", "greyish"), [("--group", [0, 0]), ("--one-of", [1, 0])])
def test_a_group_has_at_most_one_positive_or_exactly_one(draw, label, option, greyish):
    for name, top in enumerate([(220, 20, 170), "blue", (90, 150, 40)]):
        draw(f"{name}.png", top)
    label(*TOPS, option, "top=red_top,blue_top")
    crops = written()
    assert crops.vocabulary.groups == {"top": ("red_top", "blue_top")}
    assert crops.labels.tolist() == [[1, 0], [0, 1], greyish]


def test_corrections_refit_the_other_crops_and_are_remembered(draw, label, stand_in):
    for number in range(40):
        draw(f"{number:02}.png", ("green", "blue")[number % 2])
    vest = ("--attribute", "hi_vis=a person in a vest")  # The stand-in does not know its colour.
    label(*vest)
    assert not (written().labels == 1).any()
    rows = [f"crops/{number:02}.png,{1 - number % 2}" for number in range(16)]
    Path("answers.csv").write_text("\n".join(["image,Hi Vis", *rows]))
    label(*vest, "--corrections", "answers.csv")
    assert written().labels.ravel().tolist() == [1, 0] * 20
    Path("crops").rename("old")
    Path("crops").mkdir()
    Path("old").rename("crops/moved")
    label(*vest)
    assert written().labels.ravel().tolist() == [1, 0] * 20
    assert stand_in.crops_seen == 40


def test_a_correction_beats_the_score_and_a_newer_one_beats_it(draw, label):
    draw("0.png", "red"), draw("1.png", "blue")
    options = (*TOPS, "--group", "top=red_top,blue_top", "--corrections", "answers.csv")
    for column, expected in (("blue_top", [0, 1]), ("red_top", [1, 0])):
        Path("answers.csv").write_text(f"image,{column}\ncrops/0.png,1")
        label(*options)
        assert written().labels[0].tolist() == expected


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("image,hat\ncrops/0.png,1", "no column for any of: red_top, blue_top"),
        ("image,red_top,blue_top\ncrops/0.png,1,1", "both red_top and blue_top"),
        (",".join(PAGE_COLUMNS) + "\n0.png,red_top,yes,today,0", "row 2 is not as the review page"),
        (None, "is model-labelled"),
    ],
)
def test_a_table_that_holds_no_sound_corrections_is_refused(draw, label, table, cause):
    draw("0.png", "red")
    options = (*TOPS, "--group", "top=red_top,blue_top")
    label(*options)
    Path("answers.csv").write_bytes(table.encode() if table else Path("labels.csv").read_bytes())
    with pytest.raises(DropnetError, match=cause):
        label(*options, "--corrections", "answers.csv")


def test_answers_that_were_remembered_without_times_hold_until_a_newer_one(draw, label):
    hashes = [sha256(draw(f"{n}.png", "red").read_bytes()) for n in range(2)]
    old = {key: {"red_top": False, "blue_top": True} for key in hashes}
    Path("labels-review").mkdir()
    memory = {"format_version": 1, "table_hashes": [], "corrections": old}
    Path("labels-review/corrections.json").write_text(json.dumps(memory))
    Path("answers.csv").write_text("image,blue_top\ncrops/0.png,0")
    label(*TOPS, "--one-of", "top=red_top,blue_top", "--corrections", "answers.csv")
    assert written().labels.tolist() == [[1, 0], [0, 1]]


def test_a_stopped_job_resumes_and_a_changed_image_is_embedded_again(
    draw, label, stand_in, monkeypatch
):
    for number in range(40):
        draw(f"{number:02}.png", "blue")
    embed = stand_in.embed_crops
    with monkeypatch.context() as patch:
        patch.setattr(
            stand_in, "embed_crops", lambda crops: 1 / 0 if stand_in.crops_seen else embed(crops)
        )
        with pytest.raises(ZeroDivisionError):
            label(*RED_TOP)
    assert 0 < stand_in.crops_seen < 40
    assert not Path("labels.csv").exists()
    label(*RED_TOP)
    assert stand_in.crops_seen == 40
    draw("00.png", "red")
    label(*RED_TOP)
    assert stand_in.crops_seen == 41
    assert np.flatnonzero(written().labels == 1).tolist() == [0]


def test_unusable_images_are_named_and_left_out(draw, label):
    good = draw("0.png", "red")
    Path("crops/broken.jpg").write_text("no image")
    draw(os.fsdecode(b"caf\xe9.png"), "red")
    done = label(*RED_TOP)
    assert done.exit_code == 1
    assert "broken.jpg" in done.stderr
    assert "not UTF-8" in done.stderr
    assert written().paths == [good]


@pytest.mark.parametrize("name", ["labels.csv", "labels-review/review.html"])
def test_a_file_that_the_user_changed_is_never_replaced(draw, label, name):
    draw("0.png", "red")
    label(*RED_TOP)
    Path(name).write_text("my own")
    with pytest.raises(DropnetError, match="exists, and"):
        label(*RED_TOP)
    assert Path(name).read_text() == "my own"


def test_a_damaged_cache_is_named(draw, label):
    draw("0.png", "red")
    label(*RED_TOP)
    Path("labels-review/embeddings.sqlite").write_text("damaged" * 100)
    with pytest.raises(DropnetError, match=r"embeddings\.sqlite.*delete it"):
        label(*RED_TOP)


def test_input_past_a_limit_is_refused_before_any_work(draw, label, monkeypatch):
    draw("0.png", "red"), draw("1.png", "red")
    with pytest.raises(DropnetError, match="Lower --questions"):
        label("--prompts", "pedestrian", "--questions", 500)
    monkeypatch.setattr(job, "MOST_CROPS", 1)
    with pytest.raises(DropnetError, match="at most 1 images"):
        label(*RED_TOP)
    assert not Path("labels-review").exists()
