"""Damaged files give the right result or a refusal. FUZZ_ROUNDS=5000 makes a long run."""

import io
import os
import random
import re
import signal
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support import ROOT
from system.properties.samples import SAMPLES, make, scores_in

from dropnet import DropnetError
from dropnet.formats.box_files import mot

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "25"))
CAPPED = [name for name in SAMPLES if name.endswith((".mat", ".xml"))]
PIECES = [
    *(b"", b" ", b",", b";", b"\t", b"\n", b"\r", b'"', b"'", b"=", b"\\", b"/", b".", b"..", b"-"),
    *(b"\0", b"\xff", b"\xef\xbb\xbf", "\N{SUPERSCRIPT TWO}".encode(), b"\\u0000", b"\\ud800"),
    *(b"0", b"-1", b"2", b"1e308", b"1e999", b"9" * 30, b"9" * 5000, b"x" * 300, b"[" * 5000),
    *(b"nan", b"inf", b'"nan"', b'"inf"', b"null", b"[]", b"{}", b"true", b"label:", b"a.jpg"),
]
NUMBERS = [b"0", b"-1", b"7", b"0.5", b"1e308", b"9" * 30, b"nan", b'"inf"', b"null", b"1.050", b""]


def mutated(content, rng):
    """Changes a few words, marks or bytes, or repeats or cuts a stretch."""
    numbers = list(re.finditer(rb"\b\d[\d.]*", content))
    if numbers and rng.random() < 0.3:  # The file stays well-formed, and so is read further.
        start, end = rng.choice(numbers).span()
        return content[:start] + rng.choice(NUMBERS) + content[end:]
    for _ in range(rng.choice([1, 1, 2, 4])):
        words = [word.span() for word in re.finditer(rb"[\w.]+|\W", content)] or [(0, 0)]
        (start, end), other = rng.choice(words), slice(*rng.choice(words))
        new = rng.choice([rng.choice(PIECES)] * 4 + [content[other], rng.randbytes(end - start)])
        start, end = rng.choice([(start, end)] * 6 + [(end, end), (start, other.start)])
        content = content[:start] + new + content[end:]
    return content[: rng.randrange(len(content) + 1)] if rng.random() < 0.05 else content


def with_a_mutated_part(archive, rng):
    """A changed byte of the archive itself would only fail its checksum."""
    chosen = rng.choice(
        ["xl/worksheets/sheet1.xml"] * 3 + ["xl/sharedStrings.xml", "xl/workbook.xml"]
    )
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, mutated(old.read(name), rng) if name == chosen else old.read(name))
    return file.getvalue()


def with_changed_bytes(content, rng):
    """Overwrites a few bytes, as a failing disk does. Every length and offset stays in place."""
    start = rng.randrange(len(content))
    new = rng.choice([rng.randbytes(1), rng.randbytes(4), bytes(16), b"\xff\xff\xff\x7f"])
    return (content[:start] + new + content[start + len(new) :])[: len(content)]


def damaged_copies(name, content, sound, read):
    """Yields damaged content, the facts that must survive it, and whether it may add others.

    Where no reader could tell damage from an edit, only the other records must survive.
    """
    rng, sample = random.Random(name), SAMPLES[name]
    for _ in range(ROUNDS):
        anywhere = with_a_mutated_part if name.endswith(".xlsx") else mutated
        yield anywhere(content, rng), set(), True
        if sample.sealed or name.endswith(".mat"):
            yield (
                with_changed_bytes(content, rng),
                sound if sample.sealed else set(),
                not sample.sealed,
            )
        if sample.closed:
            yield content[: rng.randrange(len(content))], sound, False
    if sample.record:
        (line,) = (line for line in content.splitlines(keepends=True) if sample.record in line)
        others = read(content.replace(line, b"")) & sound
        assert others and (others < sound or name.startswith("results"))
        line = line.rstrip()
        for _ in range(ROUNDS):
            yield content.replace(line, mutated(line, rng)), others, True
        for number in re.finditer(rb"\d+", line):  # No value may be guessed from a garbled one.
            for garbage in (b"O", b" 7x", b"\xef\xbf\xbd"):
                garbled = line[: number.end()] + garbage + line[number.end() :]
                yield content.replace(line, garbled), others, False


def fuzz(name, folder, before_each=lambda: None):
    path, sample = make(name, Path(folder)), SAMPLES[name]

    def read(content):
        before_each()
        path.write_bytes(content)  # After a failure, it is still there to look at.
        return sample.read(path)

    content = path.read_bytes()
    sound = read(content)
    assert sound
    for damaged, kept, may_add in damaged_copies(name, content, sound, read):
        with suppress(DropnetError):
            facts = read(damaged)
            assert kept <= facts, f"{path} lost {kept - facts}"
            assert may_add or facts <= sound, f"{path} gave {facts - sound}"


def fuzz_under_caps(name, folder):
    """For a child process. A file that takes over 30 s kills it, as does a crash."""
    import resource

    SAMPLES[name].read(make(name, Path(folder)))  # The libraries load before the cap.
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 256 * 2**20,) * 2)
    fuzz(name, folder, lambda: signal.setitimer(signal.ITIMER_REAL, 30))


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in CAPPED])
def test_a_damaged_file_gives_the_right_result_or_a_refusal(name, tmp_path):
    fuzz(name, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="The caps need Linux.")
@pytest.mark.parametrize("name", CAPPED)
def test_damaged_matlab_and_xml_files_also_stay_within_time_and_memory(name, tmp_path):
    code = "import sys, system.properties.test_fuzz as t; t.fuzz_under_caps(*sys.argv[1:])"
    command = [sys.executable, "-c", code, name, tmp_path]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_fuzzer_notices_a_reader_that_guesses(tmp_path, monkeypatch):
    def leading_digits(cell, **options):
        return float(re.match(r"(\d+(\.\d+)?)?", cell.replace("O", "0"))[0] or 0)

    monkeypatch.setattr(mot, "number", leading_digits)
    with pytest.raises(AssertionError, match=r"mot\.txt gave"):
        fuzz("mot.txt", tmp_path)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("coco.json", b"640", b'"inf"', r"annotations\[0\]"),
        ("coco.json", b"9}", b"[" * 100_000, "not valid JSON"),
        ("boxes.csv", b".jpg", b"\0/1.jpg", "No image under the paths|NUL"),
        ("recipe.toml", b"= 3", b"= " + b"[" * 5000, "not a valid recipe"),
        ("recipe.toml", b'"bag"', b'"hat"', "'hat' twice"),
        ("recipe.toml", b"hat", b"b\xe9ret", "UTF-8"),
        ("maad.csv", b"Bald", b"male", "named twice"),
        ("maad.csv", b"Bald", b"\xe9", "damaged"),
        ("upar.csv", b"PETA", b"x" * 300, "No image that"),
        ("paddle.txt", b"0,0,1", b"0,2,1", "row 2: '2' is not a label"),
        ("results.jsonl", b"[1,2,30,40]", b"[1,2]", "line 1: .*box"),
        ("results.jsonl", b"[1,0]", b"[" * 100_000, "line 1"),
        ("results.jsonl", b"0.75", b"75", "line 1: this record scores 75"),
        ("results.csv", b",1,0,2,9", b",1,nan,2,9", "row 2: nan is no time"),
        ("results.csv", b"tag.bag", b"tag.b\xe9ret", "CSV UTF-8"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_rare_damage_is_refused_with_its_cause(name, old, new, message, tmp_path):
    path = make(name, tmp_path)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(DropnetError, match=message):
        SAMPLES[name].read(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"source": None}, "damaged"), ({"scores": {"hat": 75.0, "bag": 0.0}}, "row 1: .* scores 75")],
)
def test_a_parquet_file_that_a_script_spoilt_is_refused(change, message, tmp_path):
    path = make("results.parquet", tmp_path)
    table = pq.read_table(path)
    pq.write_table(table.from_pylist([table.to_pylist()[0] | change], table.schema), path)
    with pytest.raises(DropnetError, match=message):
        scores_in(path)
