"""Holds the graphs that TensorRT builds from to the parity check, under ONNX Runtime on the CPU.

    python benchmarks/gpu_graphs.py MODEL [FOLDER_OF_CROPS]

The graphs are derived on the shipped examples, as `dropnet engine` does by default. A folder adds
a second check on crops that had no part in that. Prints rows of a Markdown table.
"""

import sys
from pathlib import Path

from dropnet.cli.console import log
from dropnet.export.tensorrt.gate import Gate
from dropnet.export.tensorrt.graphs import derive_graph, on_cpu
from dropnet.export.tensorrt.views import VIEWS, crop_views
from dropnet.model_folder import ModelFolder
from dropnet.runners.engine_cache import PRECISIONS
from dropnet.scoring.parity import BATCH_SIZES


def main(name: str, *folders: str) -> bool:
    model = ModelFolder.open(name)
    size = model.spec.input_size
    # A large model has no INT8 engine, and a core scores only a few of its crops a second.
    own, others = (64, 64) if model.lacks_tower else (VIEWS, 2000)
    precisions, sizes = (["fp16"], [7]) if model.lacks_tower else (PRECISIONS, BATCH_SIZES)
    gates = [Gate(model, crop_views([], size, own))]
    gates += [Gate(model, crop_views([Path(folder)], size, others)) for folder in folders]
    passed = True
    for precision in precisions:
        runner = on_cpu(derive_graph(model, precision, gates[0], log), precision)
        results = [gate.check(runner, precision, sizes) for gate in gates]
        passed &= all(parity.passed for parity in results)
        cells = [model.name, precision, *(parity.summary() for parity in results)]
        print(f"| {' | '.join(cells)} |", flush=True)
    return passed


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
