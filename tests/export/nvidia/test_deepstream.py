"""With `DEEPSTREAM_INCLUDES` set, the parser is built with DeepStream's own `nvdsinfer.h`."""

import configparser
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import FIXED_MODEL, changed, dropnet

from dropnet.export.tensorrt.graphs import on_cpu
from dropnet.export.tensorrt.job import EngineJob
from dropnet.model.thresholds import DecisionRule, rounded
from dropnet.model_folder import ModelFolder
from dropnet.runners import open_runner
from dropnet.runners.engine_file import record_path

pytestmark = pytest.mark.slow

STAND_IN = Path(__file__).with_name("stand_in_deepstream")


def write(model, engine, out, *options):
    return dropnet(
        "deepstream", "-m", model, "--engine", engine, "--class-id", 2, "--out", out, *options
    )


def read_config(folder):
    config = configparser.ConfigParser()
    config.read(folder / "nvinfer.txt")
    return config["property"]


def built_host(out):
    """Builds the parser, and returns the command of a program that runs it as nvinfer does."""
    includes, config = os.environ.get("DEEPSTREAM_INCLUDES", STAND_IN), read_config(out)
    subprocess.run(["make", "-C", out, f"DEEPSTREAM_INCLUDES={includes}"], check=True)
    subprocess.run(
        ["g++", f"-I{includes}", STAND_IN / "host.cpp", "-ldl", "-o", out / "host"], check=True
    )
    return [out / "host", out / config["custom-lib-path"], config["parse-classifier-func-name"]]


def test_the_config_feeds_the_engine_what_it_takes(stand_in_engine, toy, tmp_path):
    assert write(toy.path, stand_in_engine, tmp_path / "out").returncode == 0
    config = read_config(tmp_path / "out")
    engine = tmp_path / "out" / config["model-engine-file"]
    assert engine.read_bytes() == stand_in_engine.read_bytes()
    expected = {
        "infer-dims": "3;32;16",
        "model-color-format": "0",  # RGB
        "net-scale-factor": "1",
        "maintain-aspect-ratio": "0",
        "operate-on-class-ids": "2",
        "batch-size": "64",
        "input-object-min-width": "12",
        "input-object-min-height": "12",
    }
    assert {key: config[key] for key in expected} == expected
    assert not {"offsets", "onnx-file", "network-input-order"} & set(config)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("thresholds", ["f1", "balanced"])
def test_the_parser_decides_as_dropnet_does(stand_in_engine, toy, tmp_path, thresholds):
    out = tmp_path / "out"
    spec, names = toy.path / "spec.json", toy.spec.attributes
    hiding = {"crop_attribute": "plain", "marks": {names[0]: ["subjective"]}}
    spec.write_text(json.dumps({**json.loads(spec.read_bytes()), **hiding}))
    write(toy.path, stand_in_engine, out, "--thresholds", thresholds, "--threshold", "7up=0.9")
    host = built_host(out)

    # Many of these tie, or lie within rounding of a threshold.
    rng, rule = np.random.default_rng(0), DecisionRule.choose(toy.spec, thresholds, {"7up": 0.9})
    scores = (rng.integers(10, 50, (2000, 6)) / 50 + rng.normal(0, 5e-6, (2000, 6))).astype("f4")
    lines = subprocess.check_output([*host, "6"], input=scores.tobytes()).decode().splitlines()
    is_crop = rounded(scores)[:, [4]] >= rule.thresholds["plain"]
    shown = ~np.isin(names, [names[0], "plain"])
    assert (rule.decide(scores) & ~is_crop).any() and (rule.decide(scores) & is_crop)[:, 0].any()
    assert lines == [
        "".join(f"{index}={names[index]}\t" for index in np.flatnonzero(row))
        for row in rule.decide(scores) & is_crop & shown
    ]
    assert subprocess.run([*host, "5"], input=scores.tobytes()).returncode == 1


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_parser_tags_nothing_unknown_and_nothing_below_the_floor(stand_in_gpu, toy, tmp_path):
    model = ModelFolder.open(changed(toy.path, needs_colour=["7up"], crop_floor=0.1))
    EngineJob(model, [], print).build_here("fp32", engine := tmp_path / "toy.engine")
    write(toy.path, engine, tmp_path / "out", "--threshold", "7up=0", "--threshold", "plain=0")
    scores = np.zeros((3, 6), "f4")
    scores[:, 0], scores[:, 5] = (0.2, 0.2, 0.09), (0, 1e-6, 1e-6)
    output = subprocess.check_output([*built_host(tmp_path / "out"), "6"], input=scores.tobytes())
    assert output.decode().splitlines() == ["4=plain\t", "4=plain\t5=7up\t", ""]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_parser_gives_taggers_tags_and_unknown(masked, masked_engine, tmp_path):
    assert write(masked.model.path, masked_engine, tmp_path / "out", "--unknown").returncode == 0
    graph, names = (
        onnx.load(tmp_path / "out/model.engine", "protobuf"),
        masked.model.spec.attributes,
    )
    scores = on_cpu(graph, "fp32")(masked.crops)
    command = [*built_host(tmp_path / "out"), str(len(names))]
    lines = subprocess.check_output(command, input=scores.tobytes()).decode().splitlines()
    assert [set(line.split()) for line in lines] == [
        {f"{names.index(name)}={name}" for name in record.tags}
        | {f"{names.index(name)}?unknown:{name}" for name in record.unknown or ()}
        for record in masked.records
    ]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_box_without_tags_keeps_what_is_unknown(stand_in_gpu, toy, tmp_path):
    model = ModelFolder.open(changed(toy.path, needs_colour=["7up"], crop_floor=0))
    EngineJob(model, [], print).build_here("fp32", engine := tmp_path / "toy.engine")
    write(toy.path, engine, tmp_path / "out", "--unknown")
    output = subprocess.check_output([*built_host(tmp_path / "out"), "6"], input=bytes(4 * 6))
    assert output == b"5?unknown:7up\t\n"


def test_an_engine_without_the_colour_mask_is_masked_by_tag_and_not_deployed(
    stand_in_engine, toy, tmp_path
):
    model = ModelFolder.open(changed(toy.path, needs_colour=["7up"]))
    grey = np.full((1, 32, 16, 3), 90, np.uint8)
    assert open_runner(model, "tensorrt", "fp32")(grey)[0, 5] == 0
    assert "Build it again" in write(toy.path, stand_in_engine, tmp_path / "out").stderr
    EngineJob(model, [], print).build_here("fp32", stand_in_engine)
    assert write(toy.path, stand_in_engine, tmp_path / "out").returncode == 0
    assert b"colour_mask" in (tmp_path / "out/model.engine").read_bytes()


def test_an_engine_that_deepstream_must_not_load_is_refused(stand_in_engine, toy, tmp_path):
    assert "another model" in write(FIXED_MODEL, stand_in_engine, tmp_path / "out").stderr
    record = json.loads(record_path(stand_in_engine).read_text())
    record["target"]["library"] = "tensorrt_rtx"
    record_path(stand_in_engine).write_text(json.dumps(record))
    done = write(toy.path, stand_in_engine, tmp_path / "out")
    assert done.returncode == 2 and "TensorRT for RTX" in done.stderr
    assert not (tmp_path / "out").exists()
