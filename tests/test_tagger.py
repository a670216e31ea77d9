import json
import subprocess
import sys
import threading

import cv2
import numpy as np
import pytest
from PIL import Image
from support import FACES, PEOPLE, ROOT

from dropnet import DropnetError, Tagger
from dropnet.images import load_crop
from dropnet.runners.onnx_runtime import session_options


def scores(results):
    return np.array([list(result.scores.values()) for result in results])


def test_every_kind_of_input_gives_the_same_scores(tagger):
    path, image = PEOPLE[0], Image.open(PEOPLE[0])
    results = tagger.tag([path, str(path), path.read_bytes(), image, np.asarray(image)])
    results += tagger.tag([cv2.imread(str(path)), path], bgr=True)
    np.testing.assert_allclose(scores(results), scores(results[:1] * 7), atol=2e-5)
    assert [result.source for result in results[1:3]] == [str(path), "images[2]"]


def test_results_keep_their_order_across_batches_and_errors(tagger):
    images = [*PEOPLE, b"junk"] * 30
    alone = [tagger.tag([image])[0] for image in images[:9]] * 30
    assert [r.vector for r in tagger.tag(images)] == [r.vector for r in alone]


def test_the_record_follows_the_design(tagger):
    good, bad = (result.to_dict() for result in tagger.tag([PEOPLE[0], b"junk"]))
    assert list(good) == ["source", "tags", "vector", "scores"]
    assert tuple(good["scores"]) == tagger.attributes
    assert good["tags"] == [n for n, on in zip(good["scores"], good["vector"], strict=True) if on]
    assert all(0 <= score <= 1 for score in good["scores"].values())
    assert (list(bad), list(bad["error"])) == (["source", "error"], ["code", "message"])


def test_a_reused_frame_buffer_is_read_before_it_changes(tagger):
    frames = [cv2.resize(np.asarray(Image.open(path)), (64, 128)) for path in PEOPLE]

    def camera():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    assert tagger.tag(camera()) == tagger.tag(frames)


def test_a_stream_reads_only_a_little_ahead():
    paths = iter(PEOPLE * 1000)
    next(Tagger("pedestrian", threads=2).stream(paths))
    assert len(list(paths)) > 7000


def test_a_tiny_image_keeps_its_scores_and_has_no_tags(tagger):
    tiny, empty = tagger.tag([np.zeros((8, 4, 3), np.uint8), np.zeros((0, 4, 3), np.uint8)])
    assert (tiny.withheld.code, tiny.tags, sum(tiny.vector)) == ("too_small", [], 0)
    assert len(tiny.scores) == 30
    assert empty.error.code == "unreadable_image"


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([np.zeros((128, 64, 3))], "float64"),
        ([np.zeros((3, 128, 64), np.uint8)], r"\(3, 128, 64\)"),
        ([np.zeros((128, 64), np.uint8)], r"\(128, 64\)"),
        ([None], "NoneType"),
        ("a.jpg", "list of images"),
        (np.zeros((128, 64, 3), np.uint8), "list of images"),
    ],
)
def test_a_wrong_type_or_shape_is_an_error(tagger, images, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tagger.tag(images)


def test_scores_that_are_not_numbers_never_become_a_record():
    tagger = Tagger("pedestrian")
    tagger.runner = lambda crops: np.full((len(crops), 30), np.nan)
    with pytest.raises(DropnetError, match="not numbers"):
        tagger.tag(PEOPLE)


def test_an_override_changes_one_decision():
    [always], [never] = (
        Tagger("pedestrian", overrides={"hat": value}).tag(PEOPLE[:1]) for value in (0, 1)
    )
    assert set(always.tags) - set(never.tags) == {"hat"}


def test_the_shipped_models_see_what_the_examples_plainly_show(tagger):
    red_jacket, black_coat = tagger.tag(
        ROOT / f"examples/people/street-{n}.jpg" for n in (444, 516)
    )
    assert {"upper_red", "lower_blue"} <= set(red_jacket.tags)
    assert {"upper_black", "lower_black"} <= set(black_coat.tags)
    collins, hopper = Tagger("face").tag(FACES)
    assert {"smiling"} == {"smiling", "eyeglasses", "wearing_hat"} & set(collins.tags)
    assert {"eyeglasses", "wearing_hat"} <= set(hopper.tags)


@pytest.mark.parametrize(("name", "attributes"), [("pedestrian", 30), ("face", 40)])
def test_the_shipped_models_run_int8_and_state_their_terms(name, attributes):
    tagger = Tagger(name, device="cpu")
    assert (tagger.precision, len(tagger.attributes)) == ("int8", attributes)
    assert "Non-commercial research" in tagger.model.spec.terms


def test_the_shipped_models_stay_under_35_mb():
    assert sum(path.stat().st_size for path in (ROOT / "models").rglob("*")) < 35e6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade dropnet"),
        ({"attributes": ["hat", "hat"]}, "named twice"),
        ({"thresholds": {"f1": {"hat": 0.5}}}, "one value for each attribute"),
        ({"input_size": {"height": 64, "width": 64}}, "does not fit"),
        ({"files": {"fp32": {"name": "../model.onnx", "sha256": ""}}}, "damaged"),
    ],
)
def test_a_wrong_spec_is_refused(model_copy, change, message):
    spec = model_copy / "spec.json"
    spec.write_text(json.dumps(json.loads(spec.read_text()) | change))
    with pytest.raises(DropnetError, match=message):
        Tagger(model_copy)


def test_a_damaged_graph_is_refused(model_copy):
    with (model_copy / "model.int8.onnx").open("r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    with pytest.raises(DropnetError, match="does not match its hash"):
        Tagger(model_copy)


def test_tagging_imports_no_pytorch_and_turns_telemetry_off():
    program = f"""
import os, sys
from dropnet import Tagger
Tagger("pedestrian").tag([{str(PEOPLE[0])!r}])
print(sorted({{"torch", "onnx", "scipy"}} & set(sys.modules)), os.environ["ORT_DISABLE_TELEMETRY"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] 1\n"


def test_a_large_photo_is_tagged_as_training_sees_it_and_its_boxes_in_full(tagger, tmp_path):
    Image.open(PEOPLE[0]).resize((1100, 2200)).save(photo := tmp_path / "photo.jpg")
    trained_on = load_crop(photo, tagger.model.spec.input_size)
    assert tagger.tag([photo])[0].scores == tagger.tag([trained_on])[0].scores
    box = (20, 30, 1090, 2150)
    Image.open(photo).crop(box).save(alone := tmp_path / "alone.bmp")
    assert tagger.tag_boxes(photo, [box])[0].scores == tagger.tag([alone])[0].scores


def test_an_idle_tagger_keeps_no_thread(tagger):
    before = set(threading.enumerate())
    tagger.tag(PEOPLE * 5)
    assert set(threading.enumerate()) <= before
    assert session_options().intra_op_num_threads == 1  # so ONNX Runtime has no pool to spin


def test_large_files_go_in_small_batches_also_after_small_ones(tmp_path, monkeypatch):
    tagger, sizes = Tagger("pedestrian", threads=1), []
    (large := tmp_path / "large.jpg").write_bytes(PEOPLE[0].read_bytes() + bytes(2**20))
    monkeypatch.setattr(tagger, "results", lambda batch, *_: sizes.append(len(batch)) or [])
    tagger.tag([PEOPLE[0]] * 33 + [large] * 30)
    assert sizes[0] == 32
    assert sizes[1] < 20
    assert set(sizes[2:]) == {1}


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (200, 30, 30)])
def test_a_blank_picture_gets_no_tags_even_with_a_little_grain(tiny_model, colour):
    grain = np.random.default_rng(0).integers(-2, 3, (32, 32, 3))
    [result] = Tagger(tiny_model).tag([(grain + colour).clip(0, 255).astype(np.uint8)])
    assert (result.tags, result.withheld.code) == ([], "not_a_crop")
    assert "blank" in result.withheld.message and "--detect" in result.withheld.message


@pytest.mark.parametrize(
    ("width", "top_score", "withheld"),
    [(64, 0.07, True), (166, 0.09, False), (167, 0.39, True), (300, 0.41, False)],
)
def test_a_wide_picture_needs_five_times_the_crop_floor(model_copy, width, top_score, withheld):
    spec = model_copy / "spec.json"
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"crop_floor": 0.08}))
    tagger = Tagger(model_copy)
    tagger.runner = lambda crops: np.full((len(crops), len(tagger.attributes)), top_score)
    [result] = tagger.tag([np.random.default_rng(0).integers(0, 256, (128, width, 3), np.uint8)])
    assert bool(result.withheld) == withheld


def test_a_mistyped_choice_gets_all_of_a_short_list():
    with pytest.raises(DropnetError, match=r"Known: .*cuda"):
        Tagger("pedestrian", device="gpu")
