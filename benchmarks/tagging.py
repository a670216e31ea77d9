"""Times tagging through the command line, Python and REST, each beside its yardstick, on Linux.

    python benchmarks/tagging.py CROPS [--crossroad XML] [--model NAME]... [--quick] [--rows A,B]

CROPS is a folder of JPEG crops of people. Rows whose inputs are not given are left out. The two
sides of a ratio are measured in the same round. docs/benchmarks.md explains the method.
"""

import argparse
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from functools import cache
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import dropnet  # noqa: F401 (It turns ONNX Runtime's telemetry off, for every process below.)

PEERS = Path(__file__).with_name("tagging_peers.py")
PROBES = Path(__file__).with_name("tagging_probes.py")
CORES = len(os.sched_getaffinity(0))
DISTINCT_FILES = 4000
MOST_SECONDS = 150  # of one process, so that one which hangs costs only its row
BOUNDARY = "0d1e7c52b6a94f38"


class Run(NamedTuple):
    seconds: float
    megabytes: float  # the peak of its largest process
    printed: bytes


class Failed(Exception):
    pass


def python(*arguments):
    """Runs a process to its end."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=out, stderr=errors)
        watchdog = threading.Timer(MOST_SECONDS, process.kill)
        watchdog.daemon = True
        watchdog.start()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        watchdog.cancel()
        seconds = time.perf_counter() - started
        out.seek(0)
        errors.seek(0)
        if process.returncode:
            raise Failed(f"{' '.join(command)}\n{errors.read().decode()}")
        return Run(seconds, usage.ru_maxrss * 1024 / 1e6, out.read())


class Trial:
    """Makes the inputs, and measures. `new_round` forgets the figures that rows share."""

    def __init__(self, options, scratch):
        self.options, self.scratch, self.files = options, scratch, options.files
        self.seconds = 1 if options.quick else 3  # of each probe that runs for a set time
        self.notes = {}
        for name in ("originals", "folder", "best_setting"):
            setattr(self, name, cache(getattr(self, name)))
        self.new_round()

    def new_round(self):
        for name in ("tag", "probe"):
            setattr(self, name, cache(getattr(type(self), name).__get__(self)))

    def originals(self, kind):
        """Copies of the user's files, on the scratch disk."""
        target = self.scratch / kind
        target.mkdir()
        given = getattr(self.options, "crops" if kind == "png" else kind)
        if not (found := sorted(given.glob("*.jpg"))[: min(DISTINCT_FILES, self.files // 10)]):
            raise Failed(f"{given} holds no .jpg files.")
        if kind != "png":
            return [Path(shutil.copy(path, target)) for path in found]
        from PIL import Image

        for path in found[:1000]:
            Image.open(path).save(target / f"{path.stem}.png")
        return sorted(target.iterdir())

    def folder(self, kind, files):
        """That many hard links to the originals."""
        folder = self.scratch / f"{kind}-{files}"
        folder.mkdir()
        for number, path in enumerate(islice(cycle(self.originals(kind)), files)):
            os.link(path, f"{folder}/{number:019}{path.suffix}")
        return folder

    def output(self, suffix="jsonl"):
        for earlier in self.scratch.glob("results.*"):
            earlier.unlink()
        return self.scratch / f"results.{suffix}"

    def command(self, path, model, *options, suffix="jsonl"):
        """Runs `dropnet tag`, which exits with an error unless every file was read."""
        options = "-m", model, "--device", "cpu", "-o", self.output(suffix), *options
        return python("-m", "dropnet", "tag", path, *options)

    def tag(self, model, files, kind, suffix):
        return self.command(self.folder(kind, files), model, suffix=suffix)

    def warm_up(self):
        """Runs the commands whose start counts. A peer is run when its best setting is sought."""
        options, one = self.options, self.folder("crops", 1)
        for suffix in ("jsonl", "parquet"):
            self.command(one, options.model[0], suffix=suffix)

    def rate(self, model, suffix="jsonl"):
        return self.files / self.tag(model, self.files, "crops", suffix).seconds

    def probe(self, name, model, *arguments, kind="crops", files=None):
        folder = self.folder(kind, files or self.files // 5)
        self.output()
        return json.loads(python(PROBES, name, folder, model, *arguments).printed)

    def job(self, model, *runner, suffix="jsonl", **inputs):
        return self.probe("job", model, self.scratch / f"results.{suffix}", *runner, **inputs)

    def peer(self, name, files, *settings):
        options = [f"--setting={json.dumps(setting)}" for setting in settings]
        output = self.output()
        folder = self.folder("faces" if name == "age_gender" else "crops", files)
        run = python(PEERS, name, folder, output, f"--xml={vars(self.options).get(name)}", *options)
        if (rows := output.read_bytes().count(b'"scores"')) != files:
            raise Failed(f"{name} scored {rows} of {files} files.")
        return run

    def best_setting(self, name, files):
        _, setting = max(json.loads(self.peer(name, files).printed), key=lambda pair: pair[0])
        self.notes[name] = ", ".join(f"{key} {value}" for key, value in setting.items())
        return setting


# Each of these yields rows: a title, dropnet's figure, and the figure that it is divided by.


def crossroad(trial):
    files = whole_batches(trial.files / 2)  # At its rate, it then runs about as long.
    setting = trial.best_setting("crossroad", whole_batches(trial.files / 20))
    theirs = files / trial.peer("crossroad", files, setting).seconds
    for model in trial.options.model:
        yield f"`tag`, {model}, against `crossroad-0230` on OpenVINO", trial.rate(model), theirs


def age_gender(trial):
    files = whole_batches(trial.files / 2)
    setting = trial.best_setting("age_gender", whole_batches(trial.files / 20))
    theirs = files / trial.peer("age_gender", files, setting).seconds
    ours = files / trial.tag("face-open", files, "faces", "jsonl").seconds
    yield "`tag`, face-open, against `age-gender-0013` on OpenVINO", ours, theirs


def large(trial):
    folder = trial.folder("crops", files := whole_batches(trial.files / 400))
    trial.command(trial.folder("crops", 1), "pedestrian-large")  # Its first use builds the graphs.
    int8, fp32 = (
        files / trial.command(folder, "pedestrian-large", "--precision", precision).seconds
        for precision in ("int8", "fp32")
    )
    yield "`tag`, pedestrian-large, against its FP32 graph", int8, fp32


def bare(trial):
    for model in trial.options.model:
        theirs = trial.probe("bare", model, trial.seconds)["rate"]
        yield f"`tag`, {model}, against bare inference", trial.rate(model), theirs
        running = trial.job(model, files=trial.files // 2)["rate"]
        yield f"The same without the command's start, {model}", running, theirs


def formats(trial):
    model = trial.options.model[0]
    for suffix, name in {"csv": "CSV", "parquet": "Parquet"}.items():
        yield f"{name} against JSON Lines", trial.rate(model, suffix), trial.rate(model)


def against_decoder(trial, title, kind, model):
    inputs = {"kind": kind, "files": trial.files // 6}
    decoder = trial.probe("fastest_decoder", model, trial.seconds, **inputs)
    network = trial.probe("bare", model, trial.seconds, **inputs)
    trial.notes[f"The fastest decoder of {title}"] = decoder["name"]
    both = 1 / (1 / decoder["rate"] + 1 / network["rate"])
    ours = trial.job(model, **inputs)["rate"]
    return f"{title}, against their fastest decoder plus bare inference", ours, both


def png(trial):
    yield against_decoder(trial, "PNG crops", "png", trial.options.model[0])


def faces(trial):
    yield against_decoder(trial, "Face JPEGs", "faces", "face")


def photos(trial):
    options, files = trial.options, max(trial.files // 80, 1)
    for model, detector in {
        "face": options.face_detector,
        "pedestrian": options.person_detector,
    }.items():
        if detector:
            run = trial.command(
                trial.folder("photos", files), model, "--detect", "--detector", detector
            )
            found = (trial.scratch / "results.jsonl").read_bytes().count(b'"scores"')
            trial.notes[f"Found for {model} in {files:,} photos"] = f"{found:,}"
            alone = trial.probe(
                "detector", model, detector, trial.seconds, kind="photos", files=files
            )
            title = f"`tag --detect`, {model}, against decoding photos and the detector alone"
            yield title, files / run.seconds, alone["rate"]


def serial(trial):
    model = trial.options.model[0]
    for suffix, name in {"jsonl": "JSON Lines", "parquet": "Parquet"}.items():
        times = trial.job(model, suffix=suffix, files=trial.files // 2)
        title = f"Serial share, {name}: the parent's CPU µs a crop, against the workers'"
        yield title, times["parent"], times["workers"]


def free(trial):
    inputs = {"crops": (trial.options.model[0], trial.files), "faces": ("face", trial.files // 6)}
    for kind, (model, files) in inputs.items():
        if getattr(trial.options, kind):
            ours = trial.job(model, "free", kind=kind, files=files)["rate"]
            theirs = trial.probe("decoders", model, trial.seconds, kind=kind, files=files)["rate"]
            title = f"`tag` on {kind} with a runner that costs nothing, against the decoders alone"
            yield title, ours, theirs


def memory(trial):
    model = trial.options.model[0]
    few, many = (trial.tag(model, trial.files // n, "crops", "jsonl").megabytes for n in (10, 1))
    yield f"Peak MB at {trial.files:,} files, against {trial.files // 10:,}", many, few


def start(trial):
    ours, theirs = [], []
    for _ in range(3):
        ours.append(trial.command(trial.folder("crops", 1), trial.options.model[0]).seconds)
        theirs.append(python("-c", "import cv2, onnxruntime").seconds)
    title = "Milliseconds to tag one image, against `import cv2, onnxruntime`"
    yield title, 1000 * statistics.median(ours), 1000 * statistics.median(theirs)


def in_python(trial):
    model = trial.options.model[0]
    rates = trial.probe("python", model)
    ways = {"paths": "a list of paths", "arrays": "a list of arrays", "single": "one path a call"}
    for key, way in ways.items():
        yield f"Python, {way}, against `tag`", rates[key], trial.rate(model)


def rest(trial):
    """The client shares the cores with the service."""
    from serving_load import http_post, send

    model = trial.options.model[0]
    target = f"/v1/models/{Path(model).name}/predict"
    crops = [path.read_bytes() for path in trial.originals("crops")[:256]]
    part = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    forms = [
        b"".join(part.encode() + crop + b"\r\n" for crop in crops[at : at + 32])
        + f"--{BOUNDARY}--\r\n".encode()
        for at in range(0, len(crops) - 31, 32)
    ]
    loads = {
        32: [http_post(target, f"multipart/form-data; boundary={BOUNDARY}", f) for f in forms],
        1: [http_post(target, "image/jpeg", crop) for crop in crops],
    }
    command = [sys.executable, "-m", "dropnet", "serve", "-m", model, "--device=cpu", "--port=0"]
    rates = {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as service:
        try:
            log = b""
            while not (address := re.search(rb"http://127.0.0.1:(\d+)", log)):
                if not (line := service.stderr.readline()):
                    raise Failed(log.decode())
                log += line
            threading.Thread(target=service.stderr.read, daemon=True).start()
            for size, requests in loads.items():
                count, clients = (trial.files // 160, 4) if size > 1 else (trial.files // 12, 32)
                send(int(address[1]), service.pid, requests, clients, clients)  # warms it up
                load = send(int(address[1]), service.pid, requests, count, clients)
                if any(status != 200 for _, status, _ in load.answers):
                    raise Failed("The service refused a request.")
                rates[size] = count * size / load.seconds
        finally:
            service.terminate()
    for size, rate in rates.items():
        yield f"REST, {size} a request, against `tag`", rate, trial.rate(model)


def resnet(trial):
    setting = trial.best_setting("resnet50", whole_batches(trial.files / 250))
    ((theirs, _),) = json.loads(
        trial.peer("resnet50", whole_batches(trial.files / 100), setting)[2]
    )
    yield (
        "`tag` against the paper's ResNet-50 in PyTorch",
        trial.rate(trial.options.model[0]),
        theirs,
    )


# Each with the options that it needs.
ROWS = {
    "crossroad": (crossroad, "crossroad"),
    "age_gender": (age_gender, "age_gender", "faces"),
    "large": (large,),
    "bare": (bare,),
    "formats": (formats,),
    "png": (png,),
    "faces": (faces, "faces"),
    "photos": (photos, "photos"),
    "serial": (serial,),
    "free": (free,),
    "memory": (memory,),
    "start": (start,),
    "python": (in_python,),
    "rest": (rest,),
    "resnet": (resnet,),
}


def whole_batches(files):
    return 128 * max(round(files / 128), 1)


def spread(values, form):
    middle = format(statistics.median(values), form)
    return f"{middle} ({min(values):{form}} to {max(values):{form}})" if values[1:] else middle


def print_table(figures, trial):
    print("| Items a second, unless stated: median (range) | dropnet | The other | Ratio |")
    print("|---|--:|--:|--:|")
    for title, pairs in figures.items():
        ours, theirs = zip(*pairs, strict=True)
        ratios = [a / b for a, b in pairs]
        form = ",.0f" if min(ours) > 50 else ".1f"
        ratio = spread(ratios, ".1%" if title.startswith("Serial") else ".2f")
        print(f"| {title} | {spread(ours, form)} | {spread(theirs, form)} | {ratio} |")
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"\nOn {CORES} cores of {cpu[1] if cpu else platform.machine()}, with ONNX Runtime "
        f"{version('onnxruntime')} and {trial.files:,} files. Rounds: {trial.options.rounds}. "
        f"Where no model is named, it is {trial.options.model[0]}.\n"
    )
    for name, note in trial.notes.items():
        print(f"- {name}: {note}")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("crops", type=Path)
    add("--model", action="append", help="May be repeated. Default: pedestrian")
    add("--crossroad", type=Path, help="The .xml file of Intel's crossroad-0230")
    add("--age-gender", type=Path, help="The .xml file of Intel's age-gender-0013")
    add("--faces", type=Path, help="A folder of JPEG crops of faces")
    add("--photos", type=Path, help="A folder of JPEG photos of people")
    add("--person-detector", type=Path)
    add("--face-detector", type=Path)
    add("--rows", help=f"Some of {','.join(ROWS)}. Default: all but large and resnet")
    add("--quick", action="store_true", help="One short round: about three minutes on two cores")
    add("--rounds", type=int)
    add("--files", type=int, help="Default: 50,000 for each core, or 20,000 with --quick")
    options = parser.parse_args()
    options.model = options.model or ["pedestrian"]
    options.rounds = options.rounds or (1 if options.quick else 3)
    options.files = options.files or CORES * (20_000 if options.quick else 50_000)
    possible = [row for row, (_, *needs) in ROWS.items() if all(map(vars(options).get, needs))]
    chosen = (
        options.rows.split(",")
        if options.rows
        else [r for r in possible if r not in ("large", "resnet")]
    )
    if impossible := [row for row in chosen if row not in possible]:
        parser.error(f"The row {impossible[0]} is unknown, or an input that it needs is not given.")
    options.rows = chosen
    return options


def main():
    options, figures, failures = parse_options(), defaultdict(list), 0
    # Both sides start from bytecode, as after a usual install. A first, untimed pass writes it.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(options, Path(scratch))
        trial.warm_up()
        for _ in range(options.rounds):
            trial.new_round()
            for row in options.rows:
                try:
                    for title, *pair in ROWS[row][0](trial):
                        figures[title].append(pair)
                        print(f"{title}: {pair[0]:,.1f} and {pair[1]:,.1f}", file=sys.stderr)
                except Failed as failure:
                    failures += 1
                    print(f"The row {row} failed: {failure}", file=sys.stderr)
        print_table(figures, trial)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
