import json
import os
import shutil
import signal
import subprocess
import threading
import time
from functools import partial
from itertools import count
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image
from support import DROPNET, FIXED_MODEL, PEOPLE, use_runner

from dropnet import DropnetError, Tagger
from dropnet.images.boxes import Box
from dropnet.images.walk import ImageWalk
from dropnet.pipeline import Pipeline
from dropnet.tagging.folder_tagging import run_job, tag_into_file
from dropnet.tagging.jobs import Tagged, WholeImages
from dropnet.tagging.text_files import encode_json_lines
from dropnet.tagging.workers import CAN_FORK

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="Other systems use threads.")
PATHS = [str(PEOPLE[number % len(PEOPLE)]) for number in range(60)]


@pytest.fixture
def own_tagger():
    before = psutil.Process().children()
    yield Tagger(FIXED_MODEL)
    assert psutil.Process().children() == before


def records(tagger, paths, cores=3):
    chunks = run_job([tagger.pipeline], WholeImages(paths), paths, encode_json_lines, cores)
    return [json.loads(line) for chunk in chunks for line in chunk.rows.splitlines()]


def before_each_read(tagger, step):
    class Watched(Pipeline):
        def prepare(self, source, image, **how):
            return super().prepare(step(source) or source, image, **how)

    real = tagger.pipeline
    tagger.pipeline = Watched(real.model, real.rule, real.runner, real.threads)


def test_several_processes_give_one_processs_records_in_order(own_tagger):
    assert records(own_tagger, PATHS) == [result.to_dict() for result in own_tagger.tag(PATHS)]
    before_each_read(own_tagger, lambda _: time.sleep(0.002) or str(os.getpid()))
    readers = {int(record["source"]) for record in records(own_tagger, PATHS)}
    assert len(readers) == 3 and os.getpid() not in readers


def test_workers_resize_large_pictures_after_the_parent_has_started_opencvs_threads(
    own_tagger, tmp_path
):
    path = str(tmp_path / "large.bmp")
    Image.open(PEOPLE[0]).resize((900, 1500)).save(path)
    expected = own_tagger.tag([path])[0].to_dict()
    assert records(own_tagger, [path]) == [expected]


def test_a_gpu_is_called_by_the_parent_alone(own_tagger):
    expected, real, scored = records(own_tagger, PATHS), own_tagger.pipeline.runner, []
    use_runner(own_tagger, lambda crops: scored.append(len(crops)) or real(crops), device="cuda")
    assert records(own_tagger, PATHS) == expected
    assert sum(scored) == len(PATHS)  # A worker's own calls would not reach this list.


def test_a_gpu_gets_the_right_crops_from_a_batch_in_parts_and_from_boxes(own_tagger, tmp_path):
    paths = [str(tmp_path / "missing.jpg"), *PATHS]

    def run(pipelines, some):
        for path in (some := list(some)):
            boxes = [Box(0, top, 30, 60) for top in range(4)]
            items = list(pipelines[0].prepare_boxes(path, path, boxes))
            yield Tagged([path], [pipelines[0].tag(items)], progress=0.5)
        yield from WholeImages(()).run(pipelines, some)

    def rows(cores):
        job = SimpleNamespace(run=run, independent_files=True)
        chunks = run_job([own_tagger.pipeline], job, paths, encode_json_lines, cores)
        return sorted(line for chunk in chunks for line in chunk.rows.splitlines())

    expected = rows(cores=1)
    use_runner(own_tagger, own_tagger.pipeline.runner, device="cuda", batch_size=3)
    assert rows(cores=2) == expected and len(expected) == 5 * len(paths)


@pytest.mark.slow
def test_a_gpu_that_workers_queue_for_still_gets_full_batches(own_tagger, monkeypatch):
    # The parent's clock runs a minute for each call, and hardly at all while a worker decodes.
    real, sizes, clock, ticks = own_tagger.pipeline.runner, [], threading.local(), count()
    now = SimpleNamespace(perf_counter=lambda: vars(clock).get("waited", 0) + next(ticks) / 1e6)

    def slow(crops):
        clock.waited = vars(clock).get("waited", 0) + 60
        sizes.append(len(crops))
        return real(crops)

    monkeypatch.setattr("dropnet.tagging.workers.time", now)
    use_runner(own_tagger, slow, device="cuda", batch_size=256)
    records(own_tagger, PATHS * 15, cores=2)
    assert max(sizes) == 256


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_runners_error_ends_the_job_in_its_own_words(own_tagger, device):
    def refuse(_):
        raise DropnetError("The device fell off the bus.")

    use_runner(own_tagger, refuse, device=device)
    with pytest.raises(DropnetError, match="fell off the bus"):
        records(own_tagger, PATHS)


def test_a_worker_that_is_killed_costs_no_record(own_tagger, tmp_path):
    expected, fuse = records(own_tagger, PATHS), tmp_path / "fuse"

    def die_once(source):
        if source == PATHS[3] and not fuse.exists():
            fuse.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    before_each_read(own_tagger, die_once)
    assert records(own_tagger, PATHS) == expected
    assert fuse.exists()


def test_a_file_is_not_blamed_when_someone_ends_its_workers_in_turn(own_tagger, tmp_path):
    expected = records(own_tagger, PATHS)

    def end_thrice(source):
        if source == PATHS[3] and (ended := len(list(tmp_path.iterdir()))) < 3:
            (tmp_path / f"{ended}-{os.getpid()}").touch()
            os.kill(os.getpid(), signal.SIGTERM)

    before_each_read(own_tagger, end_thrice)
    assert records(own_tagger, PATHS[:8], cores=2) == expected[:8]
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("die", "code", "failed_in_repeat"),
    [
        (lambda: os._exit(139), "decoder_crashed", 1),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "out_of_memory", 0),
    ],
)
def test_a_file_that_kills_its_worker_fails_alone(
    own_tagger, tmp_path, die, code, failed_in_repeat
):
    for name in ("a", "fatal", "z"):
        shutil.copy(PEOPLE[0], tmp_path / f"{name}.jpg")
    images, out = ImageWalk([tmp_path]), tmp_path / "out.jsonl"
    before_each_read(own_tagger, lambda source: source.endswith("fatal.jpg") and die())
    assert tag_into_file([own_tagger.pipeline], images, out, cores=2).failed == 1
    first, fatal, last = map(json.loads, out.read_text().splitlines())
    assert (fatal["error"]["code"], first["scores"]) == (code, last["scores"])
    assert (
        tag_into_file([Tagger(FIXED_MODEL).pipeline], images, out, cores=2).failed
        == failed_in_repeat
    )


@pytest.mark.slow
def test_workers_that_die_on_every_file_end_the_job(own_tagger):
    before_each_read(own_tagger, lambda _: os._exit(139))
    with pytest.raises(DropnetError, match="keep dying"):
        records(own_tagger, PATHS)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_its_parent(tmp_path, ending):
    shutil.copy(PEOPLE[0], tmp_path / "first.jpg")
    for number in range(3000):
        os.link(tmp_path / "first.jpg", tmp_path / f"{number}.jpg")
    command = [*DROPNET, "tag", tmp_path, "-m", FIXED_MODEL, "--threads", "3"]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=heed) as parent:
        parent.stdout.readline()  # The full pipe now holds the job up.
        workers = psutil.Process(parent.pid).children()
        if ending == signal.SIGKILL:
            workers[0].suspend()  # like one that hangs on a file, and never looks at its socket
        parent.send_signal(ending)
        parent.communicate(timeout=60)  # Workers share the pipe, so it ends with the last of them.
    assert len(workers) == 3
    assert parent.returncode != 0
