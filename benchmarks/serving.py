"""Loads `dropnet serve` on loopback, checks every answer, and prints Markdown tables.

Exits with 1 after a wrong reply, a 5xx, or growing memory. docs/benchmarks.md has the method.
"""

import argparse
import base64
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import httpx
import numpy as np
from PIL import Image
from serving_load import Load, http_post, send

from dropnet import Result, Tagger
from dropnet.model.shipped_files import EXAMPLES

DROPNET = [sys.executable, "-m", "dropnet"]
FORM = "multipart/form-data; boundary=0d1e7c52b6a94f38"
DISTINCT_CROPS = 1024
SCORE_TOLERANCE = 2e-5  # Records have five decimals, and a batch's size can move the last.
WARM_UP_FRACTION = 0.2
ROUNDS = 4  # Each side of a ratio counts with its best, since other programs only ever slow it.


@dataclass(frozen=True)
class Case:
    """A request and its right answer."""

    request: bytes
    results: list[Result]
    status: int = 200


def write_crops(folder: Path, count: int) -> list[Path]:
    """The example people, cut and compressed anew, so that each crop has its own scores."""
    rng = random.Random(0)
    people = [Image.open(path) for path in sorted(EXAMPLES.glob("people/*.jpg"))]
    paths = [folder / f"{index:06}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        if index >= DISTINCT_CROPS:
            path.hardlink_to(paths[index % DISTINCT_CROPS])
            continue
        person = rng.choice(people)
        left, top, right, bottom = (rng.uniform(0, 0.15) * side for side in person.size * 2)
        box = left, top, person.width - right, person.height - bottom
        person.resize((64, 128), box=box).save(path, quality=rng.randint(75, 92))
    return paths[:DISTINCT_CROPS]


def form(crops: list[bytes]) -> bytes:
    line = b"--" + FORM.partition("=")[2].encode()
    head = b'Content-Disposition: form-data; name="image"; filename="a.jpg"\r\n'
    head += b"Content-Type: image/jpeg\r\n"
    return b"".join(b"%s\r\n%s\r\n%s\r\n" % (line, head, crop) for crop in crops) + line + b"--\r\n"


def form_cases(target: str, crops: list[bytes], results: list[Result], size: int) -> list[Case]:
    return [
        Case(http_post(target, FORM, form(crops[at : at + size])), results[at : at + size])
        for at in range(0, len(crops), size)
    ]


def mixed_cases(target: str, crops: list[bytes], results: list[Result]) -> list[Case]:
    """The three kinds of body in turn. Every tenth request is bad."""
    cases = []
    for index, crop in enumerate(crops[:1000]):
        if index % 10 < 9:
            bodies = [
                ("image/jpeg", crop),
                (FORM, form([crop])),
                ("application/json", b'{"images": ["%s"]}' % base64.b64encode(crop)),
            ]
            cases.append(Case(http_post(target, *bodies[index % 3]), [results[index]]))
            continue
        faults = [
            ("image/jpeg", crop[: len(crop) // 2], 422),
            ("image/jpeg", crop[::-1], 422),
            ("image/jpeg", b"P6 20000 20000 255\n", 413),
            ("application/json", b'{"images": [', 400),
            (FORM, form([crop])[:-30], 400),
        ]
        content_type, body, status = faults[index // 10 % len(faults)]
        cases.append(Case(http_post(target, content_type, body), [], status))
    return cases


def is_right(case: Case, status: int, body: bytes) -> bool:
    if status != case.status:
        return False
    if status != 200:
        return "code" in json.loads(body)["error"]
    records = json.loads(body)["results"]
    return len(records) == len(case.results) and all(
        abs(record["scores"][name] - score) <= SCORE_TOLERANCE
        for record, result in zip(records, case.results, strict=True)
        for name, score in result.scores.items()
    )


@dataclass(frozen=True)
class Measured:
    name: str
    clients: int
    load: Load
    rate: float  # Images a second. A bad request counts as one.
    wrong: int
    faults: int  # 5xx answers

    def row(self) -> str:
        load, count = self.load, len(self.load.latencies)
        p50, p99 = 1000 * np.percentile(load.latencies, [50, 99])
        return (
            f"| {self.name} | {self.clients} | {count:,} | {self.rate:,.0f} | {p50:.1f} "
            f"| {p99:.1f} | {1000 * load.server_cpu / count:.2f} "
            f"| {1000 * load.client_cpu / count:.2f} |"
        )


def measure(port: int, pid: int, name: str, cases: list[Case], count: int, clients: int):
    print(f"{name}: {count:,} requests", file=sys.stderr)
    requests = [case.request for case in cases]
    send(port, pid, requests, 2 * clients, clients)
    load = send(port, pid, requests, count, clients)
    wrong = sum(
        times for (at, *answer), times in load.answers.items() if not is_right(cases[at], *answer)
    )
    faults = sum(times for (_, status, _), times in load.answers.items() if status >= 500)
    rate = count * len(cases[0].results) / load.seconds
    return Measured(name, clients, load, rate, wrong, faults)


@contextmanager
def serving(command: list[str], model: str, folder: Path) -> Iterator[partial[Measured]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {name: v for name, v in os.environ.items() if not name.startswith("DROPNET_")}
    variables.update(BENTOML_DO_NOT_TRACK="true", BENTOML_HOME=str(folder), BENCHMARK_MODEL=model)
    log = folder / "server.log"
    with log.open("w") as output:
        address = ["--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen(command + address, env=variables, stdout=output, stderr=output)
    try:
        for _ in range(600):
            with suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).is_success:
                    break
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.1)
        yield partial(measure, port, server.pid)
    finally:
        server.terminate()
        server.wait()


def tag_rate(folder: Path, model: str) -> float:
    """The rate that the command reports, which leaves out its start."""
    command = [*DROPNET, "tag", str(folder), "-m", model, "--device", "cpu"]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    rate = float(re.search(rb"\(([\d,]+) a second\)", done.stderr)[1].replace(b",", b""))
    print(f"dropnet tag: {rate:,.0f} images a second", file=sys.stderr)
    return rate


def fastest(runs: Iterable[Measured]) -> Measured:
    """The fastest of some rounds, with the wrong answers and the 5xx answers of them all."""
    runs = list(runs)
    best = max(runs, key=lambda run: run.rate)
    return replace(best, wrong=sum(r.wrong for r in runs), faults=sum(r.faults for r in runs))


class Bench:
    """The three parts of the benchmark. Each adds rows to the tables."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.tagger = Tagger(options.model, device="cpu")
        self.model = str(self.tagger.model.path.resolve())
        (folder / "crops").mkdir()
        self.crops = [path.read_bytes() for path in write_crops(folder / "crops", options.images)]
        self.results = self.tagger.tag(self.crops)
        self.target = f"/v1/models/{self.tagger.model.name}/predict"
        self.command = [*DROPNET, "serve", "-m", self.model, "--device", "cpu"]
        self.name = f"`dropnet serve`, {self.tagger.precision}"
        self.runs: list[Measured] = []
        self.ratios: list[tuple[str, float]] = []
        self.checks: list[tuple[str, str, str, bool]] = []

    def singles(self) -> None:
        """One image a request, against a plain BentoML service around the same FP32 file."""
        count, clients = self.options.singles, self.options.clients
        results = Tagger(self.model, device="cpu", precision="fp32").tag(self.crops)
        theirs = [sys.executable, "-m", "bentoml", "serve", "serving_plain:Plain"]
        theirs += ["--working-dir", str(Path(__file__).parent)]
        with serving(theirs, self.model, self.folder) as run:
            cases = form_cases("/predict", self.crops, results, 1)
            name = "Plain `@bentoml.api`, fp32, 1 image"
            plain = fastest(run(name, cases, count // 3, clients) for _ in range(ROUNDS))
        with serving([*self.command, "--precision", "fp32"], self.model, self.folder) as run:
            name = "`dropnet serve`, fp32, 1 image"
            cases = form_cases(self.target, self.crops, results, 1)
            ours = fastest(run(name, cases, count, clients) for _ in range(ROUNDS))
            self.runs += [plain, ours, run(name, cases, count // 10, 1)]
        self.ratios.append(("1 image in fp32, against the plain service", ours.rate / plain.rate))

    def batches(self) -> None:
        """32 images a request, against `dropnet tag` on the same crops. The two take turns."""
        cases, runs, tagging = form_cases(self.target, self.crops, self.results, 32), [], 0.0
        count, clients = self.options.images // 32, self.options.clients
        with serving(self.command, self.model, self.folder) as run:
            for _ in range(ROUNDS):
                runs.append(run(f"{self.name}, 32 images", cases, count, clients))
                tagging = max(tagging, tag_rate(self.folder / "crops", self.model))
        self.runs.append(ours := fastest(runs))
        compared = f"32 images, against `dropnet tag` at {tagging:,.0f} a second"
        self.ratios.append((compared, ours.rate / tagging))

    def load(self) -> None:
        """Many requests of every kind, a tenth of them bad, while memory is watched."""
        cases = mixed_cases(self.target, self.crops, self.results)
        with serving(self.command, self.model, self.folder) as run:
            soak = run(f"{self.name}, mixed", cases, self.options.soak, self.options.clients)
        self.runs.append(soak)
        memory = np.array(soak.load.memory[int(WARM_UP_FRACTION * len(soak.load.memory)) :]) / 2**20
        check = "Memory in the mixed run, after warm-up and at its peak"
        measured = f"{memory[0]:.0f} and {memory.max():.0f} MiB"
        self.checks.append((check, measured, "within 5%", memory.max() <= 1.05 * memory[0]))

    def report(self) -> bool:
        """Prints the tables, and returns whether every check passed."""
        print("| Run | Clients | Requests | Images/s | p50 ms | p99 ms ", end="")
        print("| Server CPU ms | Client CPU ms |\n|---|--:|--:|--:|--:|--:|--:|--:|")
        print(*(run.row() for run in self.runs), sep="\n")
        if self.ratios:
            print("\n| Rate | Ratio |\n|---|--:|")
            print(*(f"| {compared} | {ratio:.2f} |" for compared, ratio in self.ratios), sep="\n")
        wrong = sum(run.wrong for run in self.runs)
        faults = sum(run.faults for run in self.runs)
        checks = [
            ("Wrong answers", f"{wrong}", "0", wrong == 0),
            ("5xx answers", f"{faults}", "0", faults == 0),
            *self.checks,
        ]
        print("\n| Check | Measured | Bound | Passed |\n|---|--:|--:|---|")
        for check, measured, bound, passed in checks:
            print(f"| {check} | {measured} | {bound} | {'yes' if passed else 'NO'} |")
        return all(passed for *_, passed in checks)


if __name__ == "__main__":
    parts = ["singles", "batches", "load"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="may be repeated")
    parser.add_argument("--model", default="pedestrian")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--soak", type=int, default=50_000, help="requests in the mixed run")
    parser.add_argument("--singles", type=int, default=3000, help="requests of 1 image")
    parser.add_argument("--images", type=int, default=20_480, help="for 32-image requests and tag")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(given, Path(scratch))
        for part in given.only or parts:
            getattr(bench, part)()
        sys.exit(0 if bench.report() else 1)
