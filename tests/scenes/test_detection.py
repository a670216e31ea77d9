import csv
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from unittest.mock import patch

import httpx
import msgspec
import numpy as np
import onnx
import pytest
from PIL import Image
from scenes.drawn import DETECTOR, blobs
from support import DROPNET, FACES, FIXED_MODEL, changed, dropnet, use_runner

from dropnet import DropnetError, Tagger, TrackTagger
from dropnet.arrays import InputSize
from dropnet.files import sha256
from dropnet.images.boxes import Detections
from dropnet.model.subjects import subject_of
from dropnet.runners.onnx_runtime import open_session
from dropnet.scenes.detectors import Framing, layouts, open_detector, weights
from dropnet.scenes.detectors.network import with_free_size
from dropnet.scenes.detectors.tiles import Tiled
from dropnet.scenes.detectors.yunet import YuNet
from dropnet.scenes.scene import SceneModels, SceneTagger, scene_taggers


@pytest.fixture
def photo():
    """Twice the stand-in's size: two red cells, a dim one and a blue one."""
    pixels = np.zeros((384, 512, 3), np.uint8)
    pixels[128:192, 384:448] = pixels[192:256, 64:128] = (255, 0, 0)
    pixels[64:128, 192:256], pixels[256:320, 256:320] = (85, 0, 0), (0, 0, 255)
    return pixels


def test_yoloxs_rows_become_boxes_in_the_photos_pixels(yolox, photo):
    detector = open_detector("person", str(yolox)).network
    corners, confidences = detector(photo, 0.5)
    assert sorted(corners.round().tolist()) == [[72, 144, 120, 304], [392, 80, 440, 240]]
    assert confidences == pytest.approx([0.9, 0.9], abs=1e-4)
    assert detector(photo, 0.2).confidence[-1] == pytest.approx(0.3, abs=1e-4)
    assert detector(photo[:1, :1], 0.5).xyxy.shape == (0, 4)


def test_a_box_gets_its_margin_and_the_models_shape():
    corners = np.array([[100, 100, 120, 200], [100, 100, 200, 200]], float)
    boxes = Framing(margin=0.1, lift=0.05).around(corners, InputSize(128, 64))
    assert boxes.tolist() == [[80, 85, 140, 205], [90, 85, 210, 205]]


def graph_of(outputs, inputs=None, metadata=None):
    """An ONNX file that gives these constants, whatever the image."""
    helper, as_tensor = onnx.helper, onnx.numpy_helper.from_array
    inputs = inputs or {"images": (onnx.TensorProto.FLOAT, [1, 3, 256, 256])}
    nodes = [
        helper.make_node("Constant", [], [name], value=as_tensor(v)) for name, v in outputs.items()
    ]
    graph = helper.make_graph(
        nodes,
        "constant",
        [helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()],
        [
            helper.make_tensor_value_info(n, as_tensor(v).data_type, v.shape)
            for n, v in outputs.items()
        ],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    helper.set_model_props(model, metadata or {})
    onnx.save(model, "constant.onnx")
    return "constant.onnx"


def rows(count, columns, *first):
    array = np.zeros((1, count, columns), np.float32)
    for index, row in enumerate(first):
        array[0, index, : len(row)] = row
    return array


# A person and a bicycle. The photo is 512 x 384, and the input 256 x 256: padded, or stretched.
PADDED, BICYCLE = (150, 96, 50, 96), (30, 30, 20, 20)
SHARES, BICYCLE_SHARES = (150 / 256, 0.5, 50 / 256, 0.5), (0.1, 0.1, 0.1, 0.1)
LOGITS = rows(300, 80, [np.log(4) + 20], [0, 22]) - 20
LAYOUTS = {
    "YOLOv8": {"out": rows(1344, 84, (*PADDED, 0.8), (*BICYCLE, 0, 0.9)).swapaxes(1, 2)},
    "YOLOv5": {"out": rows(4032, 85, (*PADDED, 0.8, 1), (*BICYCLE, 1, 0, 0.9))},
    "transposed YOLOv8": {"out": rows(1344, 84, (*PADDED, 0.8), (*BICYCLE, 0, 0.9))},
    "YOLOv7 end to end": {
        "out": rows(2, 7, (0, 125, 48, 175, 144, 0, 0.8), (0, 9, 9, 50, 50, 1, 0.9))[0]
    },
    "YOLOv6": {"out": rows(1344, 85, (*PADDED, 0.8, 1), (*BICYCLE, 1, 0, 0.9))},
    "end to end": {"out": rows(300, 6, (125, 48, 175, 144, 0.8, 0), (9, 9, 50, 50, 0.9, 1))},
    "older Ultralytics RT-DETR": {"out": rows(300, 84, (*SHARES, 0.8), (*BICYCLE_SHARES, 0, 0.9))},
    "newer Ultralytics RT-DETR": {
        "out": rows(300, 6, (*SHARES, 0.8, 0), (*BICYCLE_SHARES, 0.9, 1))
    },
    "Hugging Face": {"logits": LOGITS, "pred_boxes": rows(300, 4, SHARES, BICYCLE_SHARES)},
    "RT-DETR": {
        "labels": np.array([[0, 1]]),
        "boxes": rows(2, 4, (125, 64, 175, 192), (9, 9, 50, 50)),
        "scores": np.array([[0.8, 0.9]], np.float32),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_person_in_the_photos_pixels(layout, photo):
    inputs = {"images": (onnx.TensorProto.FLOAT, ["batch", 3, 256, 256])}
    if layout == "RT-DETR":
        inputs["orig_target_sizes"] = onnx.TensorProto.INT64, ["batch", 2]
    found = open_detector("person", graph_of(LAYOUTS[layout], inputs)).network(photo, 0.5)
    assert found.xyxy == pytest.approx(np.array([[250, 96, 350, 288]]))
    assert found.confidence == pytest.approx([0.8], abs=1e-4)


# The person and the face in the test picture, each as a centre and a size in shares of it.
KNOWN_PERSON, KNOWN_FACE = np.array([[62, 157, 76, 214], [272, 271, 91, 113]]) / 384
KNOWN_CORNERS = 16, 33, 67, 176  # the person's, in the input


def hugging_face(box, classes, own):
    logits = np.full((1, 300, classes), -20, np.float32)
    logits[0, 0, own] = 3
    return {"logits": logits, "pred_boxes": rows(300, 4, box)}


@pytest.mark.parametrize(
    ("subject", "outputs"),
    [
        ("person", hugging_face(KNOWN_PERSON, 91, 1)),
        ("person", hugging_face(KNOWN_PERSON, 366, 1)),
        ("person", {"out": rows(300, 6, (*KNOWN_CORNERS, 0.9, 1), (9, 9, 50, 50, 0.9, 0))}),
        ("face", hugging_face(KNOWN_FACE, 1, 0)),
        ("face", {"out": rows(300, 6, (*KNOWN_FACE, 0.9, 0))}),
    ],
)
def test_the_known_picture_shows_which_class_is_the_subject(subject, outputs):
    found = open_detector(subject, graph_of(outputs)).network(np.zeros((384, 384, 3), "u1"), 0.5)
    box = {"person": [24, 50, 100, 264], "face": [227, 215, 318, 328]}[subject]
    assert found.xyxy.tolist() == [pytest.approx(box, abs=1)]


@pytest.mark.parametrize(
    ("subject", "outputs"),
    [
        ("person", hugging_face(KNOWN_PERSON, 20, 14)),  # Pascal VOC's classes, without names
        ("person", hugging_face(KNOWN_FACE, 1, 0)),
        ("face", {"out": rows(300, 6, (*KNOWN_PERSON, 0.9, 0), (*KNOWN_FACE, 0.9, 0))}),
        ("person", {"out": rows(4032, 85, (*KNOWN_CORNERS, 1, 1))}),  # corners for a centre
        ("person", {"out": rows(4032, 85, (*KNOWN_PERSON, 1, 1))}),  # shares for pixels
        ("person", {"out": rows(4032, 85, *[(20 * n, 99, 15, 40, 1, 1) for n in range(12)])}),
    ],
)
def test_a_file_that_does_not_find_the_known_subject_is_refused(subject, outputs):
    with pytest.raises(DropnetError, match=f"does not find the {subject}"):
        open_detector(subject, graph_of(outputs))


def test_the_original_detr_is_refused_by_name():
    with pytest.raises(DropnetError, match="original DETR"):
        open_detector("person", graph_of(hugging_face(KNOWN_PERSON, 92, 1)))


def test_a_decoded_yolox_gets_pixels_up_to_255(yolox, photo):
    """It has YOLOv6's shape, and finds nobody in YOLOv6's input."""
    model = onnx.load(yolox)
    (places,) = (tensor for tensor in model.graph.initializer if tensor.name == "rows")
    decoded = onnx.numpy_helper.to_array(places).copy()
    decoded[0, :, :4] = [(x, y, 50, 140) for y in range(16, 256, 32) for x in range(16, 256, 32)]
    places.CopyFrom(onnx.numpy_helper.from_array(decoded, "rows"))
    onnx.save(model, "decoded.onnx")
    found = open_detector("person", "decoded.onnx").network(photo, 0.5)
    assert sorted(found.xyxy.round().tolist()) == [[46, 84, 146, 364], [366, 20, 466, 300]]


def test_weights_beside_the_graph_are_loaded_and_hashed(yolox, photo):
    Path("own").mkdir()
    onnx.save(onnx.load(yolox), "own/a.onnx", save_as_external_data=True, location="a.onnx.data")
    detector = open_detector("person", "own")
    assert len(detector.network(photo, 0.5).xyxy) == 2
    assert detector.sha256 != sha256(Path("own/a.onnx").read_bytes())


def test_a_files_class_names_choose_the_subject_and_its_metadata_the_size(photo):
    inputs = {"images": (onnx.TensorProto.FLOAT16, [1, 3, "height", "width"])}
    metadata = {"names": "{0: 'helmet', 1: 'Human face'}", "imgsz": "[256, 256]"}
    file = graph_of(LAYOUTS["YOLOv8"], inputs, metadata)
    assert open_detector("face", file).network(photo, 0.5).xyxy.tolist() == [[40, 40, 80, 80]]
    with pytest.raises(DropnetError, match="its classes are helmet, Human face"):
        open_detector("person", file)


def test_a_graph_with_a_free_size_takes_any_shape():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        g (float[1, 3, 64, 64] x) => (float[1, 3, 64, 64] y) { y = Relu (x) }""")
    session = open_session(with_free_size(model.SerializeToString()))
    assert session.run(None, {"x": np.ones((1, 3, 2, 5), np.float32)})[0].shape == (1, 3, 2, 5)


def test_the_detector_runs_on_the_taggers_device(yolox, tagger_with, monkeypatch):
    devices, tagger = [], tagger_with()
    use_runner(tagger, tagger.pipeline.runner, device="cuda:1")
    monkeypatch.setattr(
        "dropnet.scenes.detectors.open_session",
        lambda graph, device: devices.append(device) or open_session(graph),
    )
    SceneTagger(tagger, yolox)
    assert devices == ["cuda:1"]


def white_boxes(pixels, least, most):
    found = blobs(np.where(pixels > 127, 255, 0).astype(np.uint8), 0)
    heights = found.xyxy[:, 3] - found.xyxy[:, 1]
    return found.take((least <= heights) & (heights <= most))


def test_faces_of_any_size_are_found_once(monkeypatch):
    monkeypatch.setattr(YuNet, "__init__", lambda _: None)
    monkeypatch.setattr(YuNet, "_detect", lambda _, pixels, __: white_boxes(pixels, 10, 400))
    pixels = np.zeros((2880, 3840, 3), np.uint8)
    squares = [[90, 90, 2700, 2700], [3000, 600, 3600, 1200], [3000, 90, 3040, 130]]
    for x1, y1, x2, y2 in squares:
        pixels[y1:y2, x1:x2] = 255
    assert YuNet()(pixels, 0.5).xyxy == pytest.approx(np.array(squares), rel=0.01)


def test_yunets_cells_become_boxes(photo):
    outputs = {}
    for stride in (8, 16, 32):
        cells = 512 * 384 // stride**2
        outputs |= {f"{name}_{stride}": rows(cells, 1) for name in ("cls", "obj")}
        outputs[f"bbox_{stride}"] = rows(cells, 4)
    cell = 3 * 32 + 5  # in row 3 and column 5
    outputs["cls_16"][0, cell], outputs["obj_16"][0, cell] = 0.81, 1
    outputs["bbox_16"][0, cell] = 0.5, 0.25, np.log(2), np.log(2.5)
    found = YuNet(Path(graph_of(outputs)).read_bytes())(photo, 0.7)
    assert found.xyxy == pytest.approx(np.array([[72, 32, 104, 72]]))
    assert found.confidence == pytest.approx([0.9])


def test_tiles_find_small_people_once_and_cut_nobody_up():
    def sees_a_twentieth(pixels, least, part=None):
        return white_boxes(pixels, max(pixels.shape) / 20, 9999)

    pixels = np.zeros((1080, 1920, 3), np.uint8)
    people = [[x, y, x + 25, y + 60] for x in (5, 600, 755, 1895) for y in (0, 590, 1000)]
    people.append([1000, 100, 1400, 1000])
    for x1, y1, x2, y2 in people:
        pixels[y1:y2, x1:x2] = 255
    assert sorted(Tiled(sees_a_twentieth, 416)(pixels, 0.5).xyxy.tolist()) == sorted(people)
    assert Tiled(sees_a_twentieth, 416, tiles=1)(pixels, 0.5).xyxy.tolist() == people[-1:]


def test_a_face_is_not_taken_from_its_person_by_a_nearer_one(tagger):
    scenes = [SceneTagger(tagger, replace(DETECTOR, subject=name)) for name in ("person", "face")]
    people = np.array([[228, 70, 397, 360], [310, 70, 390, 290]], float)
    faces = np.array([[275, 88, 295, 112], [314, 72, 332, 94], [9, 9, 30, 30]], float)
    found = [Detections(xyxy, np.ones(len(xyxy))) for xyxy in (people, faces)]
    assert SceneModels(scenes).owners(found) == [{0: 0, 1: 1}, {0: 0, 1: 1}]


def test_each_detector_goes_to_the_models_of_its_subject(yolox, tagger, tagger_with):
    faces = graph_of(LAYOUTS["YOLOv8"], metadata={"names": "{0: 'face'}"})
    pipelines = [each.pipeline for each in (tagger_with(subject="face"), tagger, tagger)]
    scenes = scene_taggers(pipelines, [str(yolox), faces])
    assert [own.subject for own in scenes] == ["face", "person", "person"]
    assert scenes[1].detector is scenes[2].detector
    with pytest.raises(DropnetError, match="No model needs"):
        scene_taggers([tagger.pipeline], [str(yolox), faces])


@pytest.mark.parametrize("name", [weights.YUNET.name, "my-faces.onnx"])
def test_one_folder_serves_both_subjects(yolox, tagger, tagger_with, monkeypatch, name):
    monkeypatch.setattr(weights.HubFile, "download", None)
    monkeypatch.setattr(weights.ReleaseFile, "download", None)
    Path("both").mkdir()
    shutil.copy(yolox, "both/yolox_nano.onnx")
    faces = graph_of(LAYOUTS["YOLOv8"], metadata={"names": "{0: 'face'}"})
    shutil.copy(faces, f"both/{name}")
    scenes = scene_taggers([tagger_with(subject="face").pipeline, tagger.pipeline], ["both"])
    hashes = [sha256(Path(file).read_bytes()) for file in (faces, yolox)]
    assert [own.detector.sha256 for own in scenes] == hashes


@pytest.mark.slow
def test_one_frame_gives_the_same_records_through_every_interface(yolox, photo):
    Image.fromarray(photo).save("a.png")
    options = ["-m", FIXED_MODEL, "--detect", "--detector", yolox]
    command = [json.loads(line) for line in dropnet("tag", "a.png", *options).stdout.splitlines()]
    tagger = Tagger(FIXED_MODEL, detector=yolox)
    assert len(command) == 2
    assert [result.to_dict() for result in tagger.tag_scene("a.png")] == command
    in_bgr = tagger.tag_scene(photo[..., ::-1], bgr=True, source="a.png")
    assert [result.to_dict() for result in in_bgr] == command
    tracked = TrackTagger(tagger, source="a.png").update(photo)
    assert [result.to_dict() for result in tracked] == [
        r | {"frame": 1, "time": 0} for r in command
    ]

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1/models/{FIXED_MODEL.name}/predict?detect=true"
    files, reply = {"images": ("a.png", Path("a.png").read_bytes())}, None
    with subprocess.Popen([*DROPNET, "serve", *map(str, options), "--port", str(port)]) as service:
        try:
            while service.poll() is None and (reply is None or reply.status_code == 503):
                time.sleep(0.2)
                with suppress(httpx.ConnectError):
                    reply = httpx.post(url, files=files, trust_env=False, timeout=60)
        finally:
            service.terminate()
    assert reply.json()["results"] == command


@pytest.mark.slow
def test_the_command_tags_annotates_and_accounts_for_every_file(yolox, photo, tagger):
    Path("in/day").mkdir(parents=True)
    Image.fromarray(photo).save("in/day/a.png")
    Image.new("RGB", (99, 99)).save("in/dark.png")
    Path("in/broken.jpg").touch()
    command = ["tag", "in", "-m", FIXED_MODEL, "--detect", "--detector", yolox.parent]
    command += ["--margin", "0.1", "--annotate", "in/shown", "-o", "out.csv"]
    assert dropnet(*command).returncode == 1
    assert "0 files" in dropnet(*command).stderr  # Its own pictures are not new input.
    broken, dark, *people = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert (broken["error"], dark["withheld"]) == ("unreadable_image", "nothing_detected")
    boxes = [[48, 128, 144, 320], [368, 64, 464, 256]]
    assert [[int(row[edge]) for edge in ("x1", "y1", "x2", "y2")] for row in people] == boxes
    for row, (x1, y1, x2, y2) in zip(people, boxes, strict=True):
        alone = tagger.tag([photo[y1:y2, x1:x2]])[0]
        assert float(row["score.upper_red"]) == pytest.approx(alone.scores["upper_red"], abs=2e-5)
        assert row["confidence"] == "0.9"
    shown = np.asarray(Image.open("in/shown/day/a.png.annotated.jpg"))
    assert shown[300, 48].sum() > 300 > shown[300, 60].sum()  # The box's edge, and its inside.
    assert shown[:, 560:].min() < 80  # The list has text.


@pytest.fixture
def host(tmp_path):
    """Serves the folder `host` as the hub or a release page would. Gives its URL and its log."""
    asked = []

    class Files(SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("X-Repo-Commit", weights.YUNET.revision)
            self.send_header("ETag", '"b"')
            super().end_headers()

        def log_message(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path / "host")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.mark.slow
def test_a_detector_is_fetched_from_the_hub_once_and_the_default_at_its_commit(
    yolox, photo, host, tmp_path
):
    url, asked = host
    pinned = "{}/resolve/{revision}/{}".format(*weights.YUNET[:2], revision=weights.YUNET.revision)
    for name in ("me/people/resolve/main/red.onnx", pinned):
        Path("host", name).parent.mkdir(parents=True)
        shutil.copy(yolox, Path("host", name))
    Image.fromarray(photo).save("a.png")
    own = {"HF_ENDPOINT": url, "NO_PROXY": "127.0.0.1", "HF_HOME": str(tmp_path / "cache")}
    env = {name: v for name, v in os.environ.items() if not name.startswith("HF_")} | own
    run = partial(dropnet, "tag", "a.png", "-m", FIXED_MODEL, "--detect", env=env)
    first = run("--detector", "me/people/red.onnx")
    asked.clear()
    again = run("--detector", "me/people/red.onnx")
    assert asked == []
    replaced, missing = run("--subject", "face"), run("--detector", "me/nothing")
    assert [json.loads(line)["confidence"] for line in first.stdout.splitlines()] == [0.9, 0.9]
    assert again.stdout == first.stdout
    assert "not the file that dropnet knows" in replaced.stderr
    assert (missing.returncode, "cannot be fetched" in missing.stderr) == (2, True)


def test_the_default_person_detector_is_fetched_once_and_held_to_its_hash(
    yolox, host, tmp_path, monkeypatch
):
    url, asked = host
    Path("host").mkdir()
    shutil.copy(yolox, "host/yolox_nano.onnx")
    monkeypatch.setenv("DROPNET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(weights, "YOLOX_NANO", weights.YOLOX_NANO._replace(release=url))
    with pytest.raises(DropnetError, match="does not match"):
        open_detector("person")
    assert not list(Path("cache").rglob("*.onnx"))
    known = sha256(yolox.read_bytes())
    monkeypatch.setattr(weights, "YOLOX_NANO", weights.YOLOX_NANO._replace(sha256=known))
    assert [open_detector("person").sha256 for _ in range(2)] == [known] * 2
    assert len(asked) == 2


def test_what_cannot_detect_is_refused(yolox):
    Path("words.onnx").write_text("words")
    graph_of({"scores": np.zeros((1, 1000), np.float32)})
    for subject, where, options, message in [
        ("person", "constant.onnx", {}, "its output has the shape"),
        ("person", str(yolox), {"tiles": 0}, "from 1 to 16"),
        ("face", str(yolox), {}, "not a face detector"),
        ("person", "words.onnx", {}, "not a person detector"),
        ("person", "models/gone.onnx", {}, "no file or folder"),
        ("person", str(yolox), {"margin": 20}, "share of the box"),
        ("person", str(yolox), {"min_confidence": 50}, "from 0.05 to 1"),
    ]:
        with pytest.raises(DropnetError, match=message):
            open_detector(subject, where, **options)


def test_the_subject_is_the_models_own_or_its_datas_and_is_never_guessed(tagger, tagger_with):
    assert subject_of(tagger.model.spec, "face") == "face"
    provenance = msgspec.to_builtins(tagger.model.spec.provenance)
    provenance["data"] = [{"name": "Market-1501", "credit": "", "terms": "Research only"}]
    assert subject_of(tagger_with(subject=None, provenance=provenance).model.spec) == "person"
    provenance["data"] = [{"name": "market-stalls.csv", "credit": "", "terms": ""}]
    assert subject_of(tagger_with(subject="face", provenance=provenance).model.spec) == "face"
    with pytest.raises(DropnetError, match="Add --subject"):
        tagger_with(subject=None, provenance=provenance).tag_scene(FACES[0])


def test_the_real_networks_find_what_was_pasted_in(real_detectors, street):
    frame, pasted, _ = street
    face = Image.open(FACES[0]).resize((100, 100))
    with_face = Image.new("RGB", frame.size, "gray")
    with_face.paste(face, (500, 40))
    for subject, image, boxes in [
        ("person", frame, pasted),
        ("face", with_face, [[500, 40, 600, 140]]),
    ]:
        detector = open_detector(subject, str(real_detectors))
        found = detector.network(np.asarray(image), detector.min_confidence).xyxy
        assert np.array(sorted(found.tolist())) == pytest.approx(np.array(boxes), abs=30)


def test_a_model_may_take_weaker_boxes_in_photographs_but_not_in_video(yolox, photo, model_copy):
    tagger = Tagger(changed(model_copy, photo_confidence=0.25))
    assert len(SceneTagger(tagger, yolox).tag(photo)) == 3
    assert len(SceneTagger(tagger, yolox, min_confidence=0.5).tag(photo)) == 2
    assert len(SceneTagger(Tagger(FIXED_MODEL), yolox).tag(photo)) == 2
    [in_video] = SceneModels([SceneTagger(tagger, yolox)]).detect(photo, 1)
    assert len(in_video.xyxy) == 2


def test_weaker_boxes_come_from_a_coarser_look_at_the_whole_photograph(model_copy, monkeypatch):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        nano (float[1, 3, 416, 416] images) => (float[1, 3549, 85] output)
        <int64[3] shape = {1, 85, -1}> {
            fine = AveragePool <kernel_shape = [8, 8], strides = [8, 8]> (images)
            middle = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (fine)
            coarse = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (middle)
            a = Conv (fine, zeros)  b = Conv (middle, zeros)  c = Conv (coarse, zeros)
            d = Reshape (a, shape)  e = Reshape (b, shape)  f = Reshape (c, shape)
            all = Concat <axis = 2> (d, e, f)
            output = Transpose <perm = [0, 2, 1]> (all)
        }""")
    zeros = np.zeros((85, 3, 1, 1), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(zeros, "zeros"))
    onnx.save(model, "nano.onnx")
    monkeypatch.setattr(layouts, "proven", lambda readings, _: next(readings))
    tagger, square = (
        Tagger(changed(model_copy, photo_confidence=0.3)),
        np.zeros((700, 700, 3), "u1"),
    )

    def sides(scenes, *confidence):
        with patch.object(layouts, "run", wraps=layouts.run) as run:
            scenes.detect(square, *confidence)
        return [call.args[1]["images"].shape[2] for call in run.call_args_list]

    assert sides(SceneTagger(tagger, "nano.onnx")) == [352]
    assert sides(SceneTagger(tagger, "nano.onnx", tiles=2)) == [352, 416, 416, 416, 416]
    assert sides(SceneTagger(tagger, "nano.onnx"), 0.1) == [416]  # as in video
    assert sides(SceneTagger(tagger, "nano.onnx", min_confidence=0.3)) == [416]
    assert sides(SceneTagger(Tagger(FIXED_MODEL), "nano.onnx")) == [416]


def test_a_models_margin_is_the_default_one(yolox, photo, model_copy):
    def boxes(model, **options):
        return [result.box for result in SceneTagger(Tagger(model), yolox, **options).tag(photo)]

    model = changed(model_copy, margin=0.3)
    assert boxes(model) == boxes(FIXED_MODEL, margin=0.3) != boxes(FIXED_MODEL)
    assert boxes(model, margin=0.02) == boxes(FIXED_MODEL)
