"""What `dropnet engine` keeps and refuses, against the stand-in GPU."""

import json
import shutil

import numpy as np
import pytest
from support import PEOPLE, dropnet

from dropnet import DropnetError, Tagger
from dropnet.arrays import InputSize
from dropnet.errors import CheckFailed
from dropnet.export.deploy.inputs import read_engine
from dropnet.export.tensorrt import job as job_module
from dropnet.export.tensorrt.gate import Gate
from dropnet.export.tensorrt.views import crop_views
from dropnet.images import load_crop
from dropnet.runners.engine_file import record_path
from dropnet.runners.onnx_runtime import CpuRunner

pytestmark = pytest.mark.slow

SIZE = InputSize(32, 16)


def test_an_engine_is_a_plain_file_with_its_record_beside_it(stand_in_engine, stand_in_gpu):
    assert stand_in_engine.read_bytes() == stand_in_gpu.builds[0].SerializeToString()
    record = json.loads(record_path(stand_in_engine).read_text())
    assert (record["format_version"], record["target"]["architecture"]) == (1, "sm87")
    check = record["verified"]
    assert (check["gpu"], check["parity"]["batch_sizes"]) == ("Stand-in GPU", [1, 7, 64])
    assert check["parity"]["passed"] and check["parity"]["crops"] >= 200


@pytest.mark.parametrize(
    ("precision", "distort", "why"),
    [
        ("fp32", lambda scores: scores + 2e-4, "a score differs"),
        ("fp16", lambda scores: scores * np.nan if len(scores) > 8 else scores, "not numbers"),
        ("fp16", lambda scores: scores[::-1], "of decisions equal"),
        ("int8", lambda scores: scores + 0.1, "of decisions equal"),
    ],
)
def test_an_engine_that_fails_is_not_kept(stand_in_gpu, job, tmp_path, precision, distort, why):
    stand_in_gpu.distort = distort
    with pytest.raises(CheckFailed, match=why):
        job.build_here(precision, tmp_path / "toy.engine")
    assert not list(tmp_path.rglob("*.engine*"))


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_dead_rare_attribute_fails_though_nearly_all_decisions_are_equal(tagger, precision):
    gate = Gate(tagger.model, crop_views([], tagger.model.spec.input_size)[:64])
    fp32 = Tagger(tagger.model.path, precision="fp32").pipeline.runner
    scores = fp32(gate.crops)
    rates = (scores >= list(tagger.model.spec.thresholds["balanced"].values())).mean(axis=0)
    alive = np.arange(len(rates)) != np.where(scores.max(axis=0) > 0.3, rates, 1).argmin()
    parity = gate.check(lambda crops: fp32(crops) * alive, precision, batch_sizes=(32,))
    assert "a score differs" in parity.failure


def test_a_cached_engine_is_checked_again_but_not_built_again(stand_in_gpu, job, cache):
    job.build_here("fp32")
    job.build_here("fp32")
    assert len(stand_in_gpu.builds) == 1
    stand_in_gpu.distort = np.sqrt
    with pytest.raises(CheckFailed):
        job.build_here("fp32")
    assert not list(cache.rglob("*.engine*"))


def test_engines_take_bytes_unless_they_are_written_out(stand_in_gpu, job, toy, tmp_path):
    own = job.build_here("fp16")
    own.write(tmp_path / "own.engine")
    with pytest.raises(DropnetError, match="takes uint8 crops"):
        read_engine(tmp_path / "own.engine", toy, "DeepStream")
    job.build_here("fp16", tmp_path / "out.engine")
    assert [build.graph.input[0].name for build in stand_in_gpu.builds] == ["crops", "pixels"]
    assert own.record.verified.parity.batch_sizes == (1, 7, 64, 256)


def test_fp16_for_cuda_is_kept_only_while_it_passes(stand_in_gpu, job, cache, monkeypatch):
    monkeypatch.setattr(job_module, "CudaRunner", lambda graph, name, _: CpuRunner(graph, name))
    assert job.build_for_cuda().plan == next(cache.rglob("fp16.onnx")).read_bytes()
    monkeypatch.setattr(CpuRunner, "__call__", lambda _, crops: np.zeros((len(crops), 6)))
    with pytest.raises(CheckFailed):
        job.build_for_cuda()
    assert not list(cache.rglob("fp16.onnx*"))


def test_a_damaged_engine_is_never_loaded_and_is_built_again(stand_in_engine, job, toy, cache):
    next(cache.rglob("*.engine")).write_bytes(b"cut short")
    with pytest.raises(DropnetError, match="damaged or was replaced"):
        Tagger(toy.path, device="tensorrt")
    job.build_here("fp32")
    assert Tagger(toy.path).device == "tensorrt"


@pytest.mark.parametrize("fastest", ["fp16", "int8"])
def test_auto_takes_the_engine_that_measured_fastest(stand_in_gpu, job, toy, monkeypatch, fastest):
    monkeypatch.setattr(
        job_module, "crops_per_second", lambda runner, _: 1 + (runner.precision == fastest)
    )
    assert job.build_here("auto").record.precision == fastest
    assert Tagger(toy.path).precision == fastest


def test_auto_builds_fp32_where_the_others_fail(stand_in_gpu, job, capsys):
    stand_in_gpu.distort = lambda scores: scores if len(stand_in_gpu.builds) > 2 else 1 - scores
    assert job.build_here("auto").record.precision == "fp32"
    said = capsys.readouterr().out
    assert "fp16 is left out" in said and "int8 is left out" in said


@pytest.mark.parametrize(
    ("call", "message"),
    [("OnnxParser.parse", "unknown operator"), ("Builder.build_serialized_network", "told to")],
)
def test_a_failed_build_gives_tensorrts_reason(stand_in_gpu, job, call, message):
    stand_in_gpu.failing = {call}
    with pytest.raises(DropnetError, match=message) as raised:
        job.build_here("fp32")
    assert "remark" not in str(raised.value)


def test_an_old_tensorrt_is_named(stand_in_gpu, job):
    stand_in_gpu.tensorrt.__version__ = "8.6.1"
    with pytest.raises(DropnetError, match=r"TensorRT 8\.6\.1, and dropnet needs 10\.3"):
        job.build_here("fp32")


def test_only_our_own_files_are_overwritten(stand_in_engine, job, tmp_path):
    job.build_here("fp16", stand_in_engine)
    assert json.loads(record_path(stand_in_engine).read_text())["precision"] == "fp16"
    for theirs, out in [("a", "a"), ("b.json", "b"), ("toy.engine", "toy.engine")]:
        (tmp_path / theirs).write_text("mine")
        with pytest.raises(DropnetError, match="is not dropnet's"):
            job.build_here("fp32", tmp_path / out)
        assert (tmp_path / theirs).read_text() == "mine"


def test_an_engine_from_elsewhere_runs_only_once_it_was_named_and_checked(
    stand_in_engine, stand_in_gpu, job, toy, cache
):
    shutil.copytree(cache, toy.path, dirs_exist_ok=True)
    for file in (stand_in_engine, record_path(stand_in_engine)):
        shutil.copy(file, toy.path)
    shutil.rmtree(cache)
    assert Tagger(toy.path).device == "cpu"

    stand_in_gpu.distort = np.sqrt  # Its record says that it passed. That is not taken on trust.
    with pytest.raises(CheckFailed):
        job.verify_file(toy.path / "toy.engine")
    stand_in_gpu.distort = np.copy
    job.verify_file(toy.path / "toy.engine")
    assert Tagger(toy.path).device == "tensorrt"

    stand_in_gpu.capability = (8, 9)
    with pytest.raises(DropnetError, match=r"built for .* sm87.* this is .* sm89"):
        job.verify_file(stand_in_engine)


def test_a_newer_record_is_refused(stand_in_engine, job):
    record_path(stand_in_engine).write_text('{"format_version": 2}')
    with pytest.raises(DropnetError, match="Upgrade dropnet"):
        job.verify_file(stand_in_engine)


def test_views_differ_and_include_the_users_crops_unchanged():
    views = [view.tobytes() for view in crop_views(PEOPLE[:2], SIZE)]
    assert len(set(views)) == len(views) >= 200
    assert {load_crop(path, SIZE).tobytes() for path in PEOPLE[:2]} == set(views[:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--precision", "fp8"], "no precision named 'fp8'"),
        (["--crops", "empty"], "no images in empty"),
        (["--crops", "broken.jpg"], "broken.jpg cannot serve"),
        (["--device", "cpu"], "not for cpu"),
        (["--device", "cuda", "--precision", "int8"], "only checks fp16"),
        (["--verify", "gone"], "no engine file gone"),
        (["--verify", "broken.jpg"], "broken.jpg.json is missing"),
        (["--verify", "gone", "--out", "x"], "--verify builds nothing"),
    ],
)
def test_bad_options_exit_with_2_and_name_the_cause(toy, tmp_path, options, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.jpg").write_text("no picture")
    done = dropnet("engine", "-m", toy.path, *options, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr
