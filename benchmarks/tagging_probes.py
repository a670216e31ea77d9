"""Parts of the tagging pipeline, each timed alone. `tagging.py` runs them, one process each.

    python benchmarks/tagging_probes.py PROBE FOLDER MODEL [ARGUMENT...]

It prints one JSON object. A `rate` is in items a second, and leaves out the process's start.
"""

import io
import json
import multiprocessing
import os
import resource
import sys
import time
from functools import partial
from itertools import repeat
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import cv2
import numpy as np
import simplejpeg
from PIL import Image

import dropnet.tagger
from dropnet import Tagger, cli
from dropnet.images import decode, load_crop
from dropnet.runners.base import GPU_BATCH_SIZE
from dropnet.runners.batching import BATCH_SIZE, usable_cores
from dropnet.tagging import folder_tagging

CORES = usable_cores()
DECODERS = {
    "OpenCV": lambda content: cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR),
    "Pillow": lambda content: np.asarray(Image.open(io.BytesIO(content))),
    "simplejpeg": simplejpeg.decode_jpeg,
}


def rate_on_all_cores(step, items, seconds):
    """Calls a second, with a process for each core that goes through its own part of `items`."""
    counts = multiprocessing.get_context("fork").SimpleQueue()

    def run(own):
        cv2.setNumThreads(0)
        step(own[0])
        calls, started = 0, time.perf_counter()
        while (passed := time.perf_counter() - started) < seconds:
            step(own[calls % len(own)])
            calls += 1
        counts.put(calls / passed)

    start = multiprocessing.get_context("fork").Process
    processes = [start(target=run, args=[items[core::CORES]]) for core in range(CORES)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            sys.exit("A process failed.")
    return sum(counts.get() for _ in processes)


def crops_of(paths, tagger):
    return np.stack([load_crop(path, tagger.model.spec.input_size) for path in paths])


def bare(paths, model, seconds):
    """The network on decoded crops."""
    tagger = Tagger(model, device="cpu")
    batches = list(repeat(crops_of(paths[:BATCH_SIZE], tagger), CORES))
    return {"rate": BATCH_SIZE * rate_on_all_cores(tagger.pipeline.runner, batches, float(seconds))}


def decoders(paths, model, seconds):
    """dropnet's own way from a file to the network's input."""
    spec = dropnet.tagger.ModelFolder.open(model).spec
    step = partial(load_crop, size=spec.input_size, trim=spec.trim_padding)
    return {"rate": rate_on_all_cores(step, paths, float(seconds))}


def detector(paths, model, file, seconds):
    """Decoding a photo and running the detector, with no crop cut or scored."""
    scenes = Tagger(model, device="cpu", detector=file).scenes
    return {"rate": rate_on_all_cores(lambda p: scenes.detect(decode(p)), paths, float(seconds))}


def fastest_decoder(paths, model, seconds):
    """The best library at reading and decoding, with no resize and no checks."""

    def read_and_decode(decoder, path):
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            decoder(file.read())

    names = [name for name in DECODERS if name != "simplejpeg" or paths[0].endswith(".jpg")]
    steps = {name: partial(read_and_decode, DECODERS[name]) for name in names}
    rates = {n: rate_on_all_cores(step, paths, float(seconds) / 2) for n, step in steps.items()}
    return {"rate": max(rates.values()), "name": max(rates, key=rates.get)}


def python(paths, model):
    """`Tagger` on paths, on arrays, and on one path at a time."""
    tagger = Tagger(model, device="cpu")
    arrays = list(crops_of(paths[:1024], tagger))
    arrays = (arrays * (len(paths) // len(arrays) + 1))[: len(paths)]
    few = paths[: len(paths) // 8 + 1]
    ways = {
        "paths": lambda: tagger.tag(paths),
        "arrays": lambda: tagger.tag(arrays),
        "single": lambda: [tagger.tag([path])[0] for path in few],
    }
    rates = {}
    for name, way in ways.items():
        started = time.perf_counter()
        rates[name] = sum(bool(result.scores) for result in way()) / (time.perf_counter() - started)
    return rates


class FreeRunner:
    """Stands in for a GPU that takes no time. It answers with the scores of some real crops."""

    device, precision, batch_size = "cuda", "fp32", GPU_BATCH_SIZE

    def __init__(self, scores):
        self._scores = np.resize(scores, (GPU_BATCH_SIZE, scores.shape[1]))

    def __call__(self, crops):
        return self._scores[: len(crops)]


def job(paths, model, output, runner="real"):
    """`dropnet tag`, with the CPU time of its parent and of its workers while the job runs."""
    real, measured = folder_tagging.tag_into_file, {}

    def timed(*arguments, **options):
        started, cpu = time.perf_counter(), time.process_time()
        counts = real(*arguments, **options)
        measured["rate"] = counts.done / (time.perf_counter() - started)
        measured["parent"] = 1e6 * (time.process_time() - cpu) / counts.done
        measured["workers"] = (
            1e6 * sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) / counts.done
        )
        return counts

    if runner == "free":
        tagger = Tagger(model, device="cpu")
        free = FreeRunner(tagger.pipeline.runner(crops_of(paths[:BATCH_SIZE], tagger)))
        dropnet.tagger.open_runner = lambda *_: free
    folder_tagging.tag_into_file = timed
    command = ["tag", str(Path(paths[0]).parent), "-m", model, "--device", "cpu", "-o", output]
    paths.clear()
    if cli.app(command, standalone_mode=False):
        sys.exit("The job failed.")
    return measured


if __name__ == "__main__":
    every = bare, decoders, detector, fastest_decoder, python, job
    probes = {probe.__name__: probe for probe in every}
    name, folder, *arguments = sys.argv[1:]
    print(json.dumps(probes[name](sorted(e.path for e in os.scandir(folder)), *arguments)))
