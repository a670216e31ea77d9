"""Times `dropnet tag` on a folder at each precision, from files on disk to a file on disk.

python benchmarks/tagging.py FOLDER [--model pedestrian] [--rounds 3]
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

PRECISIONS = ("int8", "fp32")


def run_once(folder: Path, model: str, precision: str) -> tuple[int, float, float]:
    """Rows, rows a second with start-up included, and peak memory in MB."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "results.jsonl")
        command = [sys.executable, "-m", "dropnet", "tag", str(folder), "-m", model]
        command += ["--device", "cpu", "--precision", precision, "-o", str(output)]
        started = time.perf_counter()
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        seconds = time.perf_counter() - started
        if status:
            sys.exit(f"This failed: {' '.join(command)}")
        with output.open("rb") as lines:
            rows = sum(1 for _ in lines)
    return rows, rows / seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="pedestrian")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    runs: dict[str, list[tuple[int, float, float]]] = {name: [] for name in PRECISIONS}
    for _ in range(options.rounds):
        for precision in PRECISIONS:
            runs[precision].append(run_once(options.folder, options.model, precision))

    fp32_rate = statistics.median(rate for _, rate, _ in runs["fp32"])
    print("| Precision | Crops | Crops a second: median (range) | Against FP32 | Peak memory |")
    print("|---|---|---|---|---|")
    for precision, measured in runs.items():
        rows, rates, memory = zip(*measured, strict=True)
        rate = statistics.median(rates)
        print(
            f"| {precision.upper()} | {rows[0]:,} | {rate:,.0f} ({min(rates):,.0f} to "
            f"{max(rates):,.0f}) | {rate / fp32_rate:.2f} | {max(memory):.0f} MB |"
        )


if __name__ == "__main__":
    main()
