"""CPU time of `dropnet tag --ray` beside `dropnet tag`: for starting, and for each further crop.

    python benchmarks/ray_overhead.py CROPS_FOLDER...

It starts a cluster of two CPUs on this machine, and counts every process of it.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pyarrow.parquet as pq

FEW = 500


def cpu_seconds() -> dict[int, float]:
    seconds = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


def measure(paths: list[str], output: Path, options: list[str]) -> float:
    before, latest = cpu_seconds(), {}
    command = ["-m", "dropnet", "tag", *paths, "-m", "pedestrian", "-o", str(output), *options]
    with subprocess.Popen([sys.executable, *command]) as job:
        while job.poll() is None:  # Ray's workers leave no account of their time when they end.
            latest |= cpu_seconds()
            time.sleep(0.25)
    if job.returncode:
        sys.exit("The job failed.")
    return sum(seconds - before.get(pid, 0) for pid, seconds in latest.items())


def main(folders: list[str], scratch: Path) -> None:
    # Without this file, Ray's head asks the clouds' metadata servers, even with statistics off.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(scratch),
        RAY_TMPDIR=str(scratch),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system: take 127.0.0.1 unasked.
        RAY_worker_niceness="0",
    )
    import ray

    cluster = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False)
    few = [str(path) for path in sorted(Path(folders[0]).glob("*.jpg"))[:FEW]]
    on_ray = ["--ray", cluster.address_info["gcs_address"]]
    measure(few, scratch / "first.parquet", on_ray)  # Ray Data starts actors that then stay.
    tables = []
    for name, options in {"one": ["--threads", "2"], "ray": on_ray}.items():
        small = measure(few, scratch / f"{name}-few.parquet", options)
        large = measure(folders, scratch / f"{name}.parquet", options)
        tables.append(pq.read_table(scratch / f"{name}.parquet").sort_by("source"))
        each = (large - small) / (len(tables[-1]) - len(few))
        print(
            f"{name}: {small:.1f} CPU-s for {len(few)} crops, {large:.1f} for "
            f"{len(tables[-1]):,}: {1000 * each:.2f} ms for each further crop",
            flush=True,
        )
    print("Equal rows:", tables[0].equals(tables[1]))
    ray.shutdown(wait_for_processes=True)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(sys.argv[1:], Path(folder))
