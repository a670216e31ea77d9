"""`Tagger.tag` on one thread, against the fastest decoder plus bare inference.

    python benchmarks/decoding.py MODEL FOLDER [MODEL FOLDER]...

The first 256 JPEG crops of each folder are tagged from their files, and again saved as PNG. The
bound decodes bytes that are already in memory, and neither resizes nor makes records.
"""

import importlib.util
import io
import sys
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from dropnet import Tagger

DECODERS = [
    lambda content: cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR),
    lambda content: Image.open(io.BytesIO(content)).load(),
]
JPEG_DECODERS = [*DECODERS, partial(simplejpeg.decode_jpeg, fastdct=True, fastupsample=True)]
if importlib.util.find_spec("pyspng"):
    DECODERS.append(importlib.import_module("pyspng").load)


def measure(tagger, files, decoders):
    """CPU microseconds a crop, each the best of seven rounds in which all steps take turns."""
    contents = [file.read_bytes() for file in files]
    crops = np.array([tagger.pipeline.prepare("", file).crop for file in files])
    steps = [
        lambda: tagger.tag(map(str, files)),
        lambda: [
            tagger.pipeline.runner(crops[start : start + 32]) for start in range(0, len(crops), 32)
        ],
        *(lambda decode=decode: deque(map(decode, contents), 0) for decode in decoders),
    ]
    rounds = np.empty((7, len(steps)))
    for index in np.ndindex(rounds.shape):
        start = time.process_time()
        steps[index[1]]()
        rounds[index] = time.process_time() - start
    whole, network, *decoding = 1e6 * rounds.min(axis=0) / len(files)
    share = (min(decoding) + network) / whole
    return f"{min(decoding):.0f} | {network:.0f} | {whole:.0f} | {share:.0%}"


if __name__ == "__main__":
    cv2.setNumThreads(1)
    print("| Model | Crops | Format | Decoder, µs | Network, µs | `tag`, µs | Of the bound |")
    print("|---|---|---|--:|--:|--:|--:|")
    for model, folder in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        tagger, jpegs = Tagger(model, threads=1), sorted(Path(folder).rglob("*.jpg"))[:256]
        row = f"| {tagger.model.name} | {Path(folder).name}"
        print(row, "| JPEG |", measure(tagger, jpegs, JPEG_DECODERS), "|")
        with tempfile.TemporaryDirectory() as scratch:
            pngs = [Path(scratch, f"{index}.png") for index in range(len(jpegs))]
            for jpeg, png in zip(jpegs, pngs, strict=True):
                Image.open(jpeg).save(png)
            print(row, "| PNG |", measure(tagger, pngs, DECODERS), "|")
