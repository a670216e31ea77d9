import io
import json
import shutil
import socket
import subprocess
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import DROPNET, FIXED_MODEL, PEOPLE, dropnet

from dropnet import DropnetError, __version__
from dropnet.cli import main
from dropnet.tagging.parquet_folder import ParquetFolder, Plan
from dropnet.tagging.storage import open_store

pytestmark = pytest.mark.slow
CROPS = 200  # Three parts.
HATS = ["--threshold", "hat=0.01"]


@pytest.fixture(scope="module")
def site(s3, tmp_path_factory):
    """Different crops in `crops/` and on S3, and one process's result in `one.parquet`."""
    folder = tmp_path_factory.mktemp("site")
    crops = folder / "crops"
    crops.mkdir()
    for number in range(CROPS - 3):
        with Image.open(PEOPLE[number % len(PEOPLE)]) as person:
            person.resize((40 + number % 50, 100 + number // 2)).save(crops / f"{number:03}.jpg")
    (crops / "cut off.jpg").write_bytes(PEOPLE[0].read_bytes()[:900])
    (crops / "empty.png").touch()
    Image.new("RGB", (4, 4)).save(crops / "tiny é+%20.png")
    (crops / "notes.txt").touch()
    for file in crops.iterdir():
        s3.put(f"crops/{file.name}", file.read_bytes())
    shutil.copytree(FIXED_MODEL, folder / "own")
    done = dropnet("tag", "crops", "-m", "own", *HATS, "-o", "one.parquet", cwd=folder)
    assert done.returncode == 1, done.stderr
    return folder


def rows_of(table, prefix=""):
    rows = [{**row, "source": prefix + row["source"]} for row in table.to_pylist()]
    return sorted(rows, key=lambda row: row["source"])


def test_killed_workers_lose_and_double_no_row(cluster, s3, site):
    killed = []

    def kill_once():
        if not killed:
            shutil.rmtree(site / "only here")  # New workers must get the model from the driver.
            killed.append(cluster.kill_workers())

    shutil.copytree(site / "own", site / "only here")
    s3.on_get["/bucket/crops/150.jpg"] = kill_once
    s3.put("locked.jpg")
    s3.on_get["/bucket/locked.jpg"] = lambda: "AccessDenied"
    output = "s3://bucket/results/tags.parquet"
    paths = ["s3://bucket/crops", "s3://bucket/locked.jpg"]
    done = dropnet(
        "tag", *paths, "-m", "only here", *HATS, "-o", output, "--ray", cluster.address, cwd=site
    )

    assert done.returncode == 1, done.stderr
    assert killed[0] >= 1
    assert "201 images" in done.stderr
    assert "Warning" not in done.stderr
    assert "3 failed, 1 other file skipped" in done.stderr
    listed = s3.client.list_objects_v2(Bucket="bucket", Prefix="results/")["Contents"]
    files = {
        entry["Key"].split("/", 2)[2]: s3.client.get_object(Bucket="bucket", Key=entry["Key"])
        for entry in listed
    }
    contents = {name: answer["Body"].read() for name, answer in files.items()}
    table = pa.concat_tables(
        pq.read_table(io.BytesIO(content)) for name, content in contents.items() if name[0] != "_"
    )
    expected = pq.read_table(site / "one.parquet")
    *rows, locked = rows_of(table)
    assert table.schema == expected.schema
    assert rows == rows_of(expected, "s3://bucket/")
    assert locked["error"]["message"] == "You have no permission to read it."
    assert "made-up" not in done.stderr + done.stdout + repr(contents)

    def found(results):
        lines = dropnet("find", results, "hat", "--json", cwd=site).stdout.splitlines()
        return [json.loads(line)["source"].removeprefix("s3://bucket/") for line in lines]

    assert found(output) == found("one.parquet") != []


def test_a_killed_job_never_passes_for_whole_and_goes_on(cluster, s3, site):
    output = site / "two.parquet"
    first_part = output / "part-0000000.parquet"
    last = "s3://bucket/crops/000.jpg"
    command = [
        "tag",
        "crops",
        last,
        "-m",
        "own",
        *HATS,
        "-o",
        output.name,
        "--ray",
        cluster.address,
    ]

    def kill_job():
        while job.poll() is None and not first_part.exists():
            time.sleep(0.05)
        job.kill()
        return "ExpiredToken"

    s3.on_get["/bucket/crops/000.jpg"] = kill_job
    with subprocess.Popen([*DROPNET, *command], cwd=site) as job:
        assert job.wait(600) == -9
    cluster.kill_workers()
    del s3.on_get["/bucket/crops/000.jpg"]
    assert "is not finished" in dropnet("find", output).stderr
    with pytest.raises(pa.ArrowInvalid, match="UNFINISHED"):
        pq.read_table(output)

    before = first_part.stat()
    done = dropnet(*command, cwd=site)

    assert done.returncode == 1, done.stderr
    assert "done before, 2 failed" in done.stderr
    assert (first_part.stat().st_ino, first_part.stat().st_mtime) == (
        before.st_ino,
        before.st_mtime,
    )
    expected = rows_of(pq.read_table(site / "one.parquet"))
    assert rows_of(pq.read_table(output)) == [*expected, {**expected[0], "source": last}]


def test_a_workers_refusal_reaches_the_user_in_plain_words(cluster, tmp_path):
    options = ["--device", "cuda", "--precision", "int8", "--ray", cluster.address]
    done = dropnet("tag", PEOPLE[0], "-m", FIXED_MODEL, "-o", tmp_path / "x.parquet", *options)
    assert done.returncode == 2
    assert done.stderr.endswith(
        "Error: The device cuda runs only fp32 and fp16. For int8, use tensorrt.\n"
    )
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "x.parquet").exists()


def test_find_says_what_it_reads_on_s3(s3):
    done = dropnet("find", "s3://bucket/tags.csv")
    assert (done.returncode, "only a NAME.parquet" in done.stderr) == (2, True)


def test_a_node_that_does_not_share_the_disk_writes_nothing(environment, tmp_path):
    from dropnet.cluster.worker import PartTagger, Setup

    unmounted = [str(tmp_path / "a.jpg")]
    setup = Setup(__version__, "face", "face", None, {}, "cpu", "auto", 1, "/", unmounted)
    with pytest.raises(DropnetError, match="Images must be on S3, or on a disk that every node"):
        setup.open_pipeline()
    worker = PartTagger(setup, ParquetFolder(open_store(str(tmp_path))), Plan("list", 1, 1))
    [report] = worker(pa.table({"item": [0]})).to_pylist()
    assert "The output must be on S3, or on a disk that every node" in report["problem"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--ray {closed}", "-o NAME.parquet"),
        ("--ray {closed} -o x.csv", "-o NAME.parquet"),
        ("--ray {closed} -o x.parquet --detect", "crops only"),
        ("--ray {closed} -o x.parquet --boxes boxes.csv", "crops only"),
        ("--ray {closed} -o x.parquet --restart", "replaces nothing"),
        ("--ray {closed} -o x.parquet --threshold hatt=0.5", "no attribute named"),
        ("--ray {closed} -o x.parquet --threads 0", "--threads"),
        ("--ray {closed} -o x.parquet", "No Ray cluster answers"),
        ("--ray local -o x.parquet", "starts no cluster"),
        ("--ray ray://{closed} -o x.parquet", "takes no URL"),
        ("--ray {closed} -o s3://key:made-up-secret@bucket/x.parquet", "s3://BUCKET/PATH"),
        ("--ray {closed} -o s3://absent/x.parquet", "NoSuchBucket"),
        ("--ray {closed} -o x.parquet s3://bucket/absent", "There is no file or folder"),
        ("-o s3://bucket/x.parquet", "with --ray"),
        ("s3://bucket/crops", "with --ray"),
    ],
)
def test_what_cannot_work_is_refused(options, message, s3, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed, pytest.raises(SystemExit) as stopped:
        closed.bind(("127.0.0.1", 0))
        words = options.format(closed=f"127.0.0.1:{closed.getsockname()[1]}").split()
        monkeypatch.setattr(sys, "argv", ["dropnet", "tag", str(PEOPLE[0]), "-m", "face", *words])
        main()
    said = capsys.readouterr().err
    assert stopped.value.code == 2
    assert message in said
    assert "made-up" not in said
    assert list(tmp_path.iterdir()) == []
