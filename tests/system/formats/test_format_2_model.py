"""A model folder of format 2 still opens whole. Expected values are that release's own."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support import figure
from system.formats.stored import dropnet

from dropnet import Tagger
from dropnet.export.tensorrt.gate import Gate
from dropnet.export.tensorrt.graphs import derive_graph, on_cpu
from dropnet.images import load_crop
from dropnet.model_folder import ModelFolder
from dropnet.runners import open_feature_runner, open_runner
from dropnet.runners.engine_file import model_hash

MODEL = ModelFolder.open(Path(__file__).with_name("format_2") / "model")
STORED = dict(np.load(MODEL.path.with_name("model_scores.npz")))
CROPS = np.stack([load_crop(picture, MODEL.spec.input_size) for picture in STORED["pictures"]])
GREY = [False] * 4 + [True] * 4 + [False]
each_precision = pytest.mark.parametrize("precision", ["fp32", "int8"])


def plain_scores(file):
    return onnxruntime.InferenceSession(file).run(None, {"crops": CROPS})[0]


def unknown_tops(scores):
    return (scores[:, 0] == 0).tolist()


@each_precision
def test_the_model_gives_its_records(precision):
    results = Tagger(MODEL.path, precision=precision).tag(STORED["pictures"])
    tags = [r.withheld.code if r.withheld else " ".join(r.tags) for r in results]
    assert tags == STORED[f"{precision}_tags"].tolist()
    scores = [list(result.scores.values()) for result in results]
    np.testing.assert_allclose(
        scores, STORED[precision], atol=0.03 if precision == "int8" else 2e-5
    )


def test_no_field_of_the_spec_is_lost():
    stored = json.loads((MODEL.path / "spec.json").read_text())
    assert stored.items() <= json.loads(dropnet("info --json", MODEL.path).stdout).items()


def test_its_cached_engines_are_still_found():
    assert model_hash(MODEL) == "e46d25ee26f65854c4b7456097a246525da99f78438b69b63f51277df752b195"


@each_precision
@pytest.mark.parametrize("opened", [open_runner, open_feature_runner])
def test_its_runners_mask_what_its_graphs_do_not(opened, precision):
    assert unknown_tops(plain_scores(MODEL.graph(precision))) != GREY
    assert unknown_tops(opened(MODEL, "cpu", precision)(CROPS)) == GREY


@pytest.mark.parametrize("command", ["calibrate", "extend"])
def test_a_model_that_is_made_from_it_has_the_mask_in_its_graphs(command, tmp_path, monkeypatch):
    monkeypatch.setattr("dropnet.export.recalibrate.job._INT8_CROPS", 64)
    monkeypatch.setattr("dropnet.export.extend.job._INT8_CROPS", 40)
    rng, rows = np.random.default_rng(5), ["image,red_top,blue_top"]
    for number in range(40):
        Image.fromarray(figure(number % 2, number // 2 % 2, rng)).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{number % 2},{1 - number % 2}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    out = tmp_path / "new"
    dropnet(command, "-m", MODEL.path, "--data", tmp_path / "labels.csv", "--out", out)
    assert ModelFolder.open(out).spec.format_version == 3
    for file in ("model.onnx", "model.int8.onnx"):
        assert unknown_tops(plain_scores(out / file)) == GREY


def test_triton_and_tensorrt_get_the_masked_graph(tmp_path):
    assert dropnet("triton -m", MODEL.path, "--out", tmp_path).returncode == 0
    assert unknown_tops(plain_scores(tmp_path / "model/1/model.onnx")) == GREY
    graph = derive_graph(MODEL, "fp16", Gate(MODEL, CROPS), print, planar=True)
    assert unknown_tops(on_cpu(graph, "fp16")(CROPS)) == GREY
