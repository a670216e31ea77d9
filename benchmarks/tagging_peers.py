"""Pipelines around other models, from a folder of JPEG crops to JSON Lines. `tagging.py` runs them.

    python benchmarks/tagging_peers.py PEER FOLDER OUTPUT [--xml FILE] [--setting JSON]...

It prints each setting's crops a second, without start-up. With no --setting it tries them all.
"""

import argparse
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress, product
from pathlib import Path

import cv2
import msgspec
import numpy as np
import simplejpeg

CORES = len(os.sched_getaffinity(0))
CROSSROAD_NAMES = "male bag backpack hat long_sleeves long_pants long_hair coat".split()  # noqa: SIM905
RESNET_NAMES = [f"attribute_{index}" for index in range(30)]


def decoded(path, colours, height=0, width=0):
    """With a size, the decoder shrinks a larger picture toward it, which is faster."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return simplejpeg.decode_jpeg(file.read(), colours, min_height=height, min_width=width)


def json_lines(paths, scores, names):
    rows = zip(paths, scores.astype("f8").round(5).tolist(), (scores >= 0.5).tolist(), strict=True)
    return msgspec.json.Encoder().encode_lines(
        {
            "source": path,
            "tags": list(compress(names, found)),
            "scores": dict(zip(names, values, strict=True)),
        }
        for path, values, found in rows
    )


def compiled(xml, cache, batch, output):
    """It takes uint8 [batch, H, W, 3] in BGR order, and works out only a named `output`."""
    # The model converter is not needed, and reports its import to Intel.
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    import openvino as ov

    core = ov.Core()
    whole = core.read_model(xml)
    model = ov.Model([whole.output(output).get_node()], whole.get_parameters()) if output else whole
    model.reshape([batch, *list(model.input().shape)[1:]])
    steps = ov.preprocess.PrePostProcessor(model)
    steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    steps.input().model().set_layout(ov.Layout("NCHW"))
    # OpenVINO picks bf16 by itself where the CPU has it.
    settings = {"NUM_STREAMS": CORES, "INFERENCE_NUM_THREADS": CORES, "CACHE_DIR": str(cache)}
    return core.compile_model(steps.build(), "CPU", settings)


def on_openvino(output, names, least_size, options, batch, feeders):
    """One stream for each core. Threads decode straight into their own request's input."""
    model = compiled(options.xml, options.output.with_name("cache"), batch, output)
    own, requests = threading.local(), [model.create_infer_request() for _ in range(feeders)]
    cv2.setNumThreads(1)

    def tag_batch(paths):
        if not hasattr(own, "request"):
            own.request = requests.pop()
        for path, place in zip(paths, own.request.get_input_tensor().data, strict=False):
            cv2.resize(decoded(path, "BGR", *least_size), place.shape[1::-1], dst=place)
        outputs = own.request.infer(share_outputs=True).values()
        return json_lines(
            paths, np.hstack([each[: len(paths), :, 0, 0] for each in outputs]), names
        )

    pool = ThreadPoolExecutor(feeders)
    return lambda paths: pool.map(
        tag_batch, [paths[start : start + batch] for start in range(0, len(paths), batch)]
    )


def resnet50(options, batch, workers, precision):
    """At the paper's 128 x 64, with batch norms folded in. Random weights take the same time."""
    import torch
    from torch.fx.experimental.optimization import fuse
    from torchvision import models

    torch.set_grad_enabled(False)
    torch.set_num_threads(CORES)
    kind = getattr(torch, precision)
    network = fuse(models.resnet50(num_classes=len(RESNET_NAMES)).eval(), inplace=True)
    network.to(kind, memory_format=torch.channels_last)

    def load(paths):
        crops = [cv2.resize(decoded(path, "RGB"), (64, 128)) for path in paths]
        return paths, torch.from_numpy(np.stack(crops))

    def tag(paths):
        loader = torch.utils.data.DataLoader(paths, batch, num_workers=workers, collate_fn=load)
        for names, crops in loader:
            logits = network((crops.permute(0, 3, 1, 2).to(kind) - 114) / 58)
            yield json_lines(names, logits.float().sigmoid().numpy(), RESNET_NAMES)

    return tag


PEERS = {
    "crossroad": partial(on_openvino, "453", CROSSROAD_NAMES, ()),
    "age_gender": partial(on_openvino, None, ["age", "female", "male"], (62, 62)),
    "resnet50": resnet50,
}
ON_OPENVINO = [
    {"batch": batch, "feeders": CORES * factor}
    for batch, factor in product((8, 16, 32, 64), (1, 2))
]
SETTINGS = {
    "crossroad": ON_OPENVINO,
    "age_gender": ON_OPENVINO,
    "resnet50": [
        {"batch": 64, "workers": 0, "precision": "float32"},
        *({"batch": batch, "workers": 0, "precision": "bfloat16"} for batch in (32, 64, 128)),
        {"batch": 64, "workers": 1, "precision": "bfloat16"},
    ],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("folder")
    parser.add_argument("output", type=Path)
    parser.add_argument("--xml")
    parser.add_argument("--setting", type=json.loads, action="append")
    options = parser.parse_args()

    paths = sorted(entry.path for entry in os.scandir(options.folder))
    rates = []
    for setting in options.setting or SETTINGS[options.peer]:
        tag = PEERS[options.peer](options, **setting)
        if options.peer == "resnet50" or not options.setting:
            list(tag(paths[: setting["batch"] * CORES]))  # The first calls compile kernels.
        started = time.perf_counter()
        with options.output.open("wb") as output:
            output.writelines(tag(paths))
        rates.append((len(paths) / (time.perf_counter() - started), setting))
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
