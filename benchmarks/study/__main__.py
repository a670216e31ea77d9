"""Runs the study of label noise, and rewrites its tables in docs/study.md.

    python benchmarks/study DATA

DATA holds market1501/ and lfwa/. Runs in results.json are skipped, and a killed one resumes.
"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from plan import all_trials
from tables import PAGE, RESULTS, with_tables
from trial import run_trial

from dropnet.files import write_atomically


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=Path, default=Path("runs/study"))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    options = parser.parse_args()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    threads = max(os.cpu_count() // options.jobs, 1)
    pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"))
    try:
        names = {
            pool.submit(run_trial, trial, options.data, options.runs, threads): trial.name
            for trial in all_trials()
            if trial.name not in results
        }
        for done in as_completed(names):
            results[names[done]] = done.result()
            print(names[done], done.result(), flush=True)
            rows = (f"{json.dumps(name)}: {json.dumps(results[name])}" for name in sorted(results))
            write_atomically(RESULTS, ("{\n" + ",\n".join(rows) + "\n}\n").encode())
    finally:
        pool.shutdown(cancel_futures=True)
    write_atomically(PAGE, with_tables(PAGE.read_text(encoding="utf-8"), results).encode())


if __name__ == "__main__":
    main()
