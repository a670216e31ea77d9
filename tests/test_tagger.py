import pickle
import queue
import subprocess
import sys
import threading
import time

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image
from support import FACES, FIXED_MODEL, PEOPLE, ROOT, changed, use_runner

from dropnet import DropnetError, ImageError, Tagger
from dropnet.files import sha256
from dropnet.images import load_crop
from dropnet.model.shipped_files import shipped_models
from dropnet.model_folder import ModelFolder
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
    decided = [name for name, on in zip(good["scores"], good["vector"], strict=True) if on]
    assert "age_teenager" in decided
    assert good["tags"] == [name for name in decided if name != "age_teenager"]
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
    next(Tagger(FIXED_MODEL, threads=2).stream(paths))
    assert len(list(paths)) > 7000


def test_a_tiny_image_keeps_its_scores_and_has_no_tags(tagger):
    tiny, empty = tagger.tag([np.zeros((8, 4, 3), np.uint8), np.zeros((0, 4, 3), np.uint8)])
    assert (tiny.withheld.code, tiny.tags) == ("too_small", [])
    assert "vector" not in tiny.to_dict()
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
    tagger = Tagger(FIXED_MODEL)
    use_runner(tagger, lambda crops: np.full((len(crops), 30), np.nan))
    with pytest.raises(DropnetError, match="not numbers"):
        tagger.tag(PEOPLE)


def test_an_override_changes_one_decision():
    [always], [never] = (
        Tagger(FIXED_MODEL, overrides={"hat": value}).tag(PEOPLE[:1]) for value in (0, 1)
    )
    assert set(always.tags) - set(never.tags) == {"hat"}


@pytest.mark.slow
def test_the_shipped_models_see_what_the_examples_plainly_show():
    red_jacket, black_coat = Tagger("pedestrian").tag(
        ROOT / f"examples/people/street-{n}.jpg" for n in (444, 516)
    )
    assert {"upper_red", "lower_blue"} <= set(red_jacket.tags)
    assert {"upper_black", "lower_black"} <= set(black_coat.tags)
    collins, hopper = Tagger("face").tag(FACES)
    assert {"smiling"} == {"smiling", "eyeglasses", "wearing_hat"} & set(collins.tags)
    assert {"eyeglasses", "wearing_hat"} <= set(hopper.tags)


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped_models())
def test_the_shipped_models_run_int8_and_state_their_terms(name):
    tagger = Tagger(name, device="cpu")
    assert tagger.precision == "int8"
    terms = "CC BY 4.0" if name.endswith("-open") else "Non-commercial research"
    assert terms in tagger.model.spec.terms


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="It needs a clone.")
def test_the_tracked_tree_with_its_models_stays_under_52_mb():
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    assert sum((ROOT / name).stat().st_size for name in names if (ROOT / name).is_file()) < 52e6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade dropnet"),
        ({"attributes": ["hat", "hat"]}, "named twice"),
        ({"thresholds": {"f1": {"hat": 0.5}}}, "one value for each attribute"),
        ({"input_size": {"height": 64, "width": 64}}, "does not fit"),
        ({"files": {"fp32": {"name": "../model.onnx", "sha256": ""}}}, "damaged"),
    ],
)
def test_a_wrong_spec_is_refused(model_copy, change, message):
    with pytest.raises(DropnetError, match=message):
        Tagger(changed(model_copy, **change))


def test_a_damaged_graph_is_refused(model_copy):
    with (model_copy / "model.int8.onnx").open("r+b") as file:
        file.seek(10_000)
        file.write(b"damage")
    with pytest.raises(DropnetError, match="does not match its hash"):
        Tagger(model_copy)


@pytest.mark.slow
def test_tagging_imports_no_pytorch_and_turns_telemetry_off():
    program = f"""
import os, sys
from dropnet import Tagger
Tagger({str(FIXED_MODEL)!r}).embed([{str(PEOPLE[0])!r}])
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


def test_large_files_go_in_small_batches_also_after_small_ones(tmp_path):
    pipeline = Tagger(FIXED_MODEL, threads=1).pipeline
    (large := tmp_path / "large.jpg").write_bytes(PEOPLE[0].read_bytes() + bytes(4 * 2**20))
    sizes = list(map(len, pipeline.tag_all([("", PEOPLE[0])] * 129 + [("", large)] * 30)))
    assert sizes[0] == 128
    assert sizes[1] < 20
    assert set(sizes[2:]) == {1}


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (200, 30, 30)])
def test_a_blank_picture_gets_no_tags_even_with_a_little_grain(tagger, colour):
    grain = np.random.default_rng(0).integers(-2, 3, (32, 32, 3))
    [result] = tagger.tag([(grain + colour).clip(0, 255).astype(np.uint8)])
    assert (result.tags, result.withheld.code) == ([], "not_a_crop")
    assert "blank" in result.withheld.message


def test_the_crop_attribute_withholds_below_its_threshold_and_is_never_a_tag(model_copy):
    changed(model_copy, crop_attribute="pants")
    score = Tagger(FIXED_MODEL).tag(PEOPLE[:1])[0].scores["pants"]
    passing, rejecting = (
        Tagger(model_copy, overrides={"pants": value}, all_tags=True)
        for value in (score, score + 1e-5)
    )
    [kept], [rejected] = passing.tag(PEOPLE[:1]), rejecting.tag(PEOPLE[:1])
    assert kept.vector[4] == 1 and kept.tags and "pants" not in kept.tags
    assert (rejected.tags, rejected.vector, rejected.scores) == ([], None, kept.scores)
    assert all(way in rejected.withheld.message for way in ("--detect", "tag_scene", "detect=true"))
    [boxed] = rejecting.tag_boxes(PEOPLE[0], [(0, 0, 999, 999)])
    assert boxed.withheld.message == "It does not look like one person. Check the box."


def test_tags_leave_out_marked_attributes_unless_they_are_asked_for(model_copy):
    changed(model_copy, marks={"hat": ["subjective"], "bag": ["unusable"], "pants": ["unreliable"]})
    always = {"hat": 0, "bag": 0, "pants": 0}

    def result(**options):
        return Tagger(model_copy, overrides=always, **options).tag(PEOPLE[:1])[0]

    usual, everything, named = result(), result(all_tags=True), result(attributes=["bag", "hat"])
    assert set(everything.tags) - set(usual.tags) == {"hat", "bag"} and "pants" in usual.tags
    assert (everything.vector, everything.scores) == (usual.vector, usual.scores)
    assert (named.tags, named.vector) == (["hat", "bag"], [1, 1])
    assert list(named.scores.items()) == [(name, usual.scores[name]) for name in ("hat", "bag")]


def test_a_chosen_attribute_still_loses_to_a_better_one_of_its_group():
    tagger = Tagger(FIXED_MODEL, overrides={"age_old": 0}, attributes=["age_old"])
    assert tagger.tag(PEOPLE[:1])[0].vector == [0]


@pytest.mark.parametrize(("names", "message"), [(["hats"], "Did you mean hat"), ([], "is empty")])
def test_wrong_attributes_are_explained(names, message):
    with pytest.raises(DropnetError, match=message):
        Tagger(FIXED_MODEL, attributes=names)


def test_a_grey_crop_scores_no_colour_where_the_model_says_so(model_copy, tagger):
    colours = [name for name in tagger.attributes if name.startswith(("upper", "lower"))]
    images = [PEOPLE[4], Image.open(PEOPLE[4]).convert("L")]
    before = tagger.tag(images)
    coloured, grey = Tagger(changed(model_copy, needs_colour=colours)).tag(images)
    assert coloured == before[0] and set(before[1].tags) & set(colours)
    assert grey.scores == before[1].scores | dict.fromkeys(colours, 0)
    assert not set(grey.tags) & set(colours)


def test_padding_changes_nothing_where_the_model_says_so(model_copy, tagger):
    padded = [np.pad(Image.open(path), ((0, 0), (30, 31), (0, 0))) for path in PEOPLE]
    trimming, expected = Tagger(changed(model_copy, trim_padding=True)), scores(tagger.tag(PEOPLE))
    assert (scores(trimming.tag(padded)) == expected).all()
    assert (scores(tagger.tag(padded)) != expected).any()


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_embeddings_are_what_the_classifier_reads(precision):
    tagger = Tagger(FIXED_MODEL, precision=precision)
    graph = onnx.load_from_string(tagger.model.graph(precision)).graph
    weights = {part.name: onnx.numpy_helper.to_array(part) for part in graph.initializer}
    features = tagger.embed(PEOPLE * 5)
    assert (features.dtype, features.shape, tagger.embed([]).shape) == ("f4", (40, 24), (0, 24))
    matrix, bias, slopes, offsets = (weights[n] for node in graph.node[-4:] for n in node.input[1:])
    from_features = 1 / (1 + np.exp(-((features @ matrix.T + bias) * slopes + offsets)))
    np.testing.assert_allclose(from_features, scores(tagger.tag(PEOPLE * 5)), atol=2e-5)
    prepared = [tagger.pipeline.prepare("", image) for image in (b"junk", *PEOPLE)]
    both = tagger.pipeline.with_embeddings().score(prepared)
    assert (both[0] == tagger.pipeline.score(prepared)[0]).all() and both[1].shape == (8, 24)


def test_an_image_that_cannot_be_embedded_is_named(tagger):
    with pytest.raises(ImageError, match=r"images\[1\]"):
        tagger.embed([PEOPLE[0], b"junk"])


def test_a_pickled_tagger_keeps_its_settings_in_another_folder(model_copy, monkeypatch):
    monkeypatch.chdir(model_copy.parent)
    tagger = Tagger("copy", overrides={"hat": 0}, attributes=["hat"], precision="fp32")
    monkeypatch.chdir(ROOT)
    pickled = pickle.dumps(tagger)
    again = pickle.loads(pickled)
    assert (again.precision, again.tag(PEOPLE)) == ("fp32", tagger.tag(PEOPLE))
    changed(model_copy, terms="Other terms.")
    with pytest.raises(DropnetError, match="has changed"):
        pickle.loads(pickled)


def test_a_stream_yields_all_that_came_before_a_pause(tagger):
    camera = queue.SimpleQueue()
    results = tagger.stream(iter(lambda: camera.get(timeout=20), None))
    for count in (1, 3, 32, 100):
        for _ in range(count):
            camera.put(PEOPLE[0])
        assert all(next(results).tags for _ in range(count))
    camera.put(None)
    assert list(results) == []


def test_a_stream_raises_its_inputs_error_after_the_results_before_it(tagger):
    results = tagger.stream(iter([PEOPLE[0], None]))
    assert next(results).tags
    with pytest.raises(TypeError, match="NoneType"):
        next(results)


def test_a_dropped_stream_stops_its_threads(tagger):
    before = set(threading.enumerate())
    next(tagger.stream(iter(lambda: PEOPLE[0], None)))
    deadline = time.monotonic() + 20
    while set(threading.enumerate()) - before:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_weights_are_read_only_if_they_match_their_hash(model_copy):
    with pytest.raises(DropnetError, match="no weights"):
        ModelFolder.open(model_copy).weights()
    (model_copy / "w").write_bytes(b"1")
    model = ModelFolder.open(changed(model_copy, weights={"name": "w", "sha256": sha256(b"1")}))
    assert model.read(model.spec.weights) == b"1"
    assert model.model_hash != ModelFolder.open(FIXED_MODEL).model_hash
    (model_copy / "w").write_bytes(b"2")
    with pytest.raises(DropnetError, match="does not match its hash"):
        model.weights()


def test_a_folder_without_a_subject_gets_that_of_its_data(model_copy):
    assert ModelFolder.open(changed(model_copy, subject=None)).spec.subject == "person"


def test_a_mistyped_choice_gets_all_of_a_short_list():
    with pytest.raises(DropnetError, match=r"Known: .*cuda"):
        Tagger(FIXED_MODEL, device="gpu")
