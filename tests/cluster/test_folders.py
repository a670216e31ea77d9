import errno
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.stub import Stubber
from werkzeug import Response

from dropnet import DropnetError
from dropnet.cluster.inputs import Inputs, download
from dropnet.tagging.parquet_folder import ParquetFolder, part_name
from dropnet.tagging.s3 import _client, client
from dropnet.tagging.storage import open_store

pytestmark = pytest.mark.slow
SETTINGS = {"model": "a", "paths": "b"}


@pytest.fixture(params=["disk", "s3"])
def place(request, s3, tmp_path):
    return str(tmp_path) if request.param == "disk" else f"s3://bucket/{tmp_path.name}"


@pytest.fixture
def folder(place):
    return ParquetFolder(open_store(f"{place}/x.parquet"))


def fill(folder, images):
    folder.claim(SETTINGS)
    plan = folder.plan(map(str, range(images)))
    for part in range(plan.parts):
        folder.store.write(part_name(part), b"rows")
    return plan


@pytest.mark.parametrize("name", ["x.parquet", "x.parquet/theirs.parquet"])
def test_other_peoples_files_are_refused(place, folder, name):
    open_store(place).create(name, b"theirs")
    with pytest.raises(DropnetError, match=r"exists|holds other files"):
        folder.check_writable()


def test_a_finished_job_is_refused_and_keeps_no_lists(folder):
    plan = fill(folder, 10)
    folder.check_writable()
    folder.finish(plan)
    with pytest.raises(DropnetError, match="finished job"):
        folder.check_writable()
    names = {"_SUCCESS", "_plan.json", "_settings.json", "part-0000000.parquet"}
    assert set(folder.store.names()) == names


def test_a_finished_job_with_errors_can_be_read_and_repeated(folder):
    folder.claim({"job": 1})
    plan = folder.plan(["a.jpg"])
    folder.store.write(part_name(0), b"rows")
    folder.finish(plan, has_errors=True)
    assert list(folder.parts()) == [(part_name(0), b"rows")]
    folder.check_writable()
    assert folder.paths(folder.claim({"job": 1}), 0) == ["a.jpg"]


def test_another_job_cannot_add_rows(folder):
    plan = fill(folder, 10)
    with pytest.raises(DropnetError, match=r"differs in: model\."):
        folder.claim({**SETTINGS, "model": "other"})
    assert folder.claim(SETTINGS) == plan


def test_two_jobs_at_once_follow_the_first_list(folder):
    names = ["a\nb.jpg", os.fsdecode(b"\xe9.jpg")]
    assert folder.claim(SETTINGS) is folder.claim(SETTINGS) is None
    folder.plan(names)
    assert folder.paths(folder.plan(["new.jpg", *names]), 0) == names


def test_a_folder_that_lacks_a_part_is_neither_finished_nor_read(folder):
    plan = fill(folder, 100)
    folder.finish(plan)
    folder.store.remove("part-0000001.parquet")
    for attempt in (lambda: folder.finish(plan), lambda: list(folder.parts())):
        with pytest.raises(DropnetError, match="lacks 1 of its 2 parts"):
            attempt()


def test_planning_holds_few_paths_in_memory(tmp_path):
    peaks = []
    for name in "ab":  # pathlib interns names, and Python's table of those may grow by 8 MB, once.
        (tmp_path / name).mkdir()
        folder = ParquetFolder(open_store(str(tmp_path / name)))
        tracemalloc.start()
        plan = folder.plan(f"{number:0100}" for number in range(100_000))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < 3_000_000  # All paths take 15 MB.
    paths = [path for part in range(plan.parts) for path in folder.paths(plan, part)]
    assert list(map(int, paths)) == list(range(100_000))


def test_s3_is_walked_like_a_disk_and_overlaps_count_once(s3):
    wanted = ["w/a.JPG", "w/sub/b.png", "w/sub/named.dat", "w/.named/c.jpg"]
    skipped = ["w/._a.jpg", "w/a.annotated.jpg", "w/.hidden/d.jpg", "w/notes.txt"]
    skipped.append("w/@eaDir/a.JPG/SYNOPHOTO_THUMB_M.jpg")
    for key in [*wanted, *skipped, "w/", "w/sub/", "w2/other.jpg"]:
        s3.put(key)
    given = ["w", "w/", "w/sub", "w/a.JPG", "w/sub/named.dat", "w/.named"]
    inputs = Inputs([f"s3://bucket/{path}" for path in given])
    assert sorted(inputs) == sorted(f"s3://bucket/{key}" for key in wanted)
    assert inputs.skipped == len(skipped)


def test_a_lost_object_gets_a_record_but_bad_credentials_stop_the_job(s3):
    assert download("s3://bucket/gone.jpg").code == "file_not_found"
    s3.on_get["/bucket/late.jpg"] = lambda: "ExpiredToken"
    with pytest.raises(DropnetError, match="ExpiredToken") as raised:
        download("s3://bucket/late.jpg")
    assert "made-up" not in str(raised.value)


def test_a_download_outlasts_server_errors_and_a_broken_connection(s3):
    s3.put("shaky.jpg", b"whole")
    cut_off = Response(iter([b"wh"]), headers={"Content-Length": "5"})
    answers = iter([*[Response(status=500)] * 3, cut_off])
    s3.on_get["/bucket/shaky.jpg"] = lambda: next(answers, None)
    assert download("s3://bucket/shaky.jpg") == b"whole"


def test_a_key_that_s3_does_not_delete_is_an_error(s3):
    with Stubber(client()) as answers:
        answers.add_response("list_objects_v2", {"Contents": [{"Key": "out/_work/1"}]})
        answers.add_response("delete_objects", {"Errors": [{"Key": "1", "Code": "AccessDenied"}]})
        with pytest.raises(DropnetError, match="_work: AccessDenied"):
            open_store("s3://bucket/out").remove("_work")


def test_a_conditional_write_that_clashes_is_tried_again_but_not_for_ever(s3, monkeypatch):
    monkeypatch.setattr("dropnet.tagging.s3._PAUSE_SECONDS", 0)
    store, clash = open_store("s3://bucket/out"), "ConditionalRequestConflict"
    with Stubber(client()) as answers:
        answers.add_client_error("put_object", clash, http_status_code=409)
        answers.add_response("put_object", {})
        store.create("a", b"")
        answers.assert_no_pending_responses()
        for _ in range(8):
            answers.add_client_error("put_object", clash, http_status_code=409)
        with pytest.raises(DropnetError, match=clash):
            store.create("a", b"")


def test_threads_that_start_together_share_one_client(s3):
    _client.cache_clear()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: client(), range(2))
    assert first is second


def test_a_job_that_met_a_full_disk_can_be_repeated(tmp_path, monkeypatch):
    def lose_content(file):
        file.truncate(0)
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = ParquetFolder(open_store(str(tmp_path)))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("dropnet.tagging.storage.flush_to_disk", lose_content)
        folder.claim(SETTINGS)
    folder.check_writable()
    assert fill(folder, 10).images == 10
