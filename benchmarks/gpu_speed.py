"""The speed of each back end that works here, in crops a second.

    python benchmarks/gpu_speed.py [MODEL]...

Crops are already decoded, and copies to and from the GPU count. FP16 and TensorRT's engines must
be in the cache (`dropnet engine`). The ratio is to the first figure: FP32 on one CPU thread.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from dropnet import DropnetError
from dropnet.export.tensorrt.views import crop_views
from dropnet.model.shipped_files import shipped_models
from dropnet.model_folder import ModelFolder
from dropnet.runners import open_runner, set_up_back_ends

SETTINGS = [(32, 1), (256, 1), (256, 4)]  # crops in a batch, and threads
SECONDS = 0.7


def crops_per_second(runner, batch, threads):
    def work(until):
        crops = 0
        while time.perf_counter() < until:
            crops += len(runner(batch))
        return crops

    with ThreadPoolExecutor(threads) as pool:
        for _ in range(3):  # The first rounds open a session for each thread, and warm it up.
            start = time.perf_counter()
            crops = sum(pool.map(work, [start + SECONDS] * threads))
    return crops / (time.perf_counter() - start)


def speeds(model):
    crops = crop_views([], model.spec.input_size, 256)
    for device, precision in set_up_back_ends(model):
        try:
            runner = open_runner(model, device, precision)
        except DropnetError as error:
            print(f"Skipped {precision} on {device}: {error}", file=sys.stderr)
            continue
        for size, threads in SETTINGS[:1] if device == "cpu" else SETTINGS:
            yield device, precision, size, threads, crops_per_second(runner, crops[:size], threads)


def main(names):
    print("| Model | Device | Precision | Batch | Threads | Crops a second | Ratio |")
    print("|---|---|---|--:|--:|--:|--:|")
    for model in map(ModelFolder.open, names or shipped_models()):
        rows = list(speeds(model))
        for *setting, speed in rows:
            cells = [model.name, *map(str, setting), f"{speed:,.0f}", f"{speed / rows[0][-1]:.1f}"]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
