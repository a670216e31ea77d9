"""The job's parts on their own, without a cluster."""

import json
import os
import socket
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FIXED_MODEL, PEOPLE

from dropnet import DropnetError, Tagger, __version__
from dropnet.cluster import driver
from dropnet.cluster.inputs import Inputs
from dropnet.cluster.worker import PartTagger, Setup
from dropnet.files import sha256
from dropnet.images import decode
from dropnet.images.walk import ImageWalk
from dropnet.tagging.folder_tagging import tag_into_file
from dropnet.tagging.journal import open_journal
from dropnet.tagging.parquet_folder import ParquetFolder, part_name
from dropnet.tagging.storage import open_store


class Death(BaseException):
    pass


@pytest.fixture
def part(tmp_path):
    """One part of three images. `attempt` gives it to a new worker."""
    (tmp_path / "fatal.jpg").write_bytes(PEOPLE[0].read_bytes())
    output = ParquetFolder(open_store(str(tmp_path / "out")))
    paths = [str(PEOPLE[0]), "fatal.jpg", str(PEOPLE[1])]
    plan = output.plan(paths)
    setup = Setup(__version__, "small", "/own", None, {}, "cpu", "auto", 1, str(tmp_path), [])

    def attempt(pipeline, run="first"):
        worker = PartTagger(replace(setup, run=run), output, plan)
        worker._pipeline = pipeline
        return worker(pa.table({"item": [0]})).to_pylist()[0]

    def die():
        with patch.object(PartTagger, "_tag", side_effect=Death), pytest.raises(Death):
            attempt(None)

    return SimpleNamespace(paths=paths, attempt=attempt, die=die)


@pytest.mark.slow
def test_an_image_that_kills_its_reader_fails_alone(part, tagger, tmp_path, monkeypatch):
    def crashing(image, **options):
        return os._exit(139) if image.endswith("fatal.jpg") else decode(image, **options)

    part.die()
    with monkeypatch.context() as decoder:
        decoder.setattr("dropnet.pipeline.decode", crashing)
        assert part.attempt(tagger.pipeline) == {"name": part_name(0), "rows": 3, "failed": 1}
    first, fatal, last = rows = pq.read_table(tmp_path / "out" / part_name(0)).to_pylist()
    assert [row["source"] for row in rows] == part.paths
    assert fatal["error"]["code"] == "decoder_crashed"
    assert [first["tags"], last["tags"]] == [result.tags for result in tagger.tag(PEOPLE[:2])]


@pytest.mark.slow
def test_a_part_on_which_every_worker_dies_stops_only_this_run(part, tagger):
    for _ in range(4):
        part.die()
    assert "4 workers have died on part-0000000.parquet" in part.attempt(tagger.pipeline)["problem"]
    assert part.attempt(tagger.pipeline, run="second")["rows"] == 3


def test_a_repeat_tries_failed_images_again_and_keeps_the_other_rows(part, tagger, tmp_path):
    def rows():
        return pq.read_table(tmp_path / "out" / part_name(0)).to_pylist()

    (tmp_path / "fatal.jpg").unlink()
    assert part.attempt(tagger.pipeline)["failed"] == 1
    first, _, last = rows()
    (tmp_path / "fatal.jpg").write_bytes(PEOPLE[0].read_bytes())
    assert part.attempt(tagger.pipeline, run="second")["failed"] == 0
    assert rows() == [first, first | {"source": "fatal.jpg"}, last]


def test_a_part_holds_embeddings_and_names_the_drivers_model(part, tagger, tmp_path):
    part.attempt(tagger.pipeline.with_embeddings())
    table = pq.read_table(tmp_path / "out" / part_name(0))
    expected = tagger.embed([PEOPLE[0], PEOPLE[0], PEOPLE[1]])
    np.testing.assert_allclose(table["embedding"].to_pylist(), expected, atol=1e-5)
    (model,) = json.loads(table.schema.metadata[b"dropnet"])["models"]
    assert (model["path"], model["hash"]) == ("/own", tagger.model.model_hash)


def fingerprints(tagger, folder):
    job = driver.ClusterJob(Inputs([str(folder)]), None, tagger.model, {}, "cpu", "auto", None)
    return job._settings(
        SimpleNamespace(device="cpu", precision=tagger.precision), tagger.pipeline.rule
    )


def test_a_job_has_one_fingerprint_on_a_cluster_and_on_one_machine(tagger, tmp_path):
    tag_into_file([tagger.pipeline], ImageWalk([PEOPLE[0].parent]), tmp_path / "out.jsonl")
    with open_journal(tmp_path / "out.jsonl") as journal:
        assert json.loads(json.dumps(fingerprints(tagger, PEOPLE[0].parent)[0])) == journal.settings


def test_a_job_that_the_first_release_began_goes_on_with_the_same_settings_only(tagger, tmp_path):
    rule, place = tagger.pipeline.rule, f"{tmp_path}\0{tmp_path.resolve()}"
    folder = ParquetFolder(open_store(str(tmp_path / "out")))
    folder.claim(
        {
            "model": sha256((FIXED_MODEL / "spec.json").read_bytes()),
            "device": "cpu",
            "precision": tagger.precision,
            "thresholds": sha256(repr((rule.thresholds, rule.exclusive)).encode()),
            "paths": sha256(repr([place]).encode()),
        }
    )
    plan = folder.plan(["a.jpg"])
    assert folder.claim(*fingerprints(tagger, tmp_path)) == plan
    for other in ({"overrides": {"hat": 0.123}}, {"attributes": ["hat"]}):
        with pytest.raises(DropnetError, match="differs in"):
            folder.claim(*fingerprints(Tagger(FIXED_MODEL, **other), tmp_path))


def test_auto_asks_for_an_address_if_ray_has_dropped_its_private_name(monkeypatch):
    monkeypatch.delattr("ray._private.services.get_ray_address_from_environment")
    monkeypatch.setattr(driver.ray, "init", Mock(side_effect=AssertionError))
    with pytest.raises(DropnetError, match="Give the head's HOST:PORT"), driver.connected("auto"):
        pass


def test_a_cluster_that_was_given_no_gpu_uses_none(tagger, monkeypatch):
    nodes = [{"Alive": True, "Resources": {"CPU": 2}}]

    ray = Mock(get=lambda setup: ("cuda" if setup.device == "auto" else setup.device, "fp32"))
    ray.remote().options().remote = lambda setup: setup
    ray.nodes = lambda: nodes
    monkeypatch.setattr(driver, "ray", ray)
    job = driver.ClusterJob(Inputs([]), None, tagger.model, {}, "auto", "auto", None)
    setup = job._setup()
    assert (setup.device, setup.threads) == ("cpu", 1)


def test_auto_does_not_wait_for_a_cluster_that_has_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr("ray._private.services.find_gcs_addresses", frozenset)
    monkeypatch.setattr(driver.ray, "init", Mock(side_effect=AssertionError))
    with pytest.raises(DropnetError, match="Cannot join"), driver.connected("auto"):
        pass
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        (tmp_path / "ray").mkdir()
        (tmp_path / "ray/ray_current_cluster").write_text(address)
        with pytest.raises(DropnetError, match=f"at {address}"), driver.connected("auto"):
            pass


def test_ray_does_not_copy_the_current_folder_under_uv_run(monkeypatch):
    from ray._private import worker
    from ray._private.runtime_env import uv_runtime_env_hook

    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "x"])
    assert worker._maybe_modify_runtime_env(None, True) is None
