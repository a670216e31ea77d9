"""Measures `dropnet find`: its precision on Market-1501, and its cost on a million records.

python benchmarks/search.py MARKET1501 [--model pedestrian] [--records 1000000] [--only PART]

The large files repeat the test crops' records under new names. They take up to 3 GB in the
folder for temporary files.
"""

import argparse
import subprocess
import sys
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dropnet import Tagger
from dropnet.data import LabelledCrops, read_data_set
from dropnet.results import Batch
from dropnet.search.query import Query, parse_conditions
from dropnet.search.ranking import cosine_similarity, rank
from dropnet.search.reading import read_blocks
from dropnet.tagging.layout import ResultLayout
from dropnet.tagging.resuming import open_result_file

TOP = 10
FORMATS = ("jsonl", "csv", "parquet")
SEARCHES = ("upper_red backpack --not hat", "short_sleeves --limit 100", "short_sleeves")
# A child's ru_maxrss starts at its parent's, so the command reports its own peak.
MEASURED_COMMAND = """
import atexit, re, sys, time
from dropnet.cli import main
peak = lambda: re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(time.process_time(), peak(), file=sys.stderr))
main()
"""


def print_precision(path: Path, crops: LabelledCrops, names: tuple[str, ...]) -> None:
    labels = dict(zip(names, crops.labels_for(names).T == 1, strict=True))
    row_of = {f"crops/{crop.name}": row for row, crop in enumerate(crops.paths)}
    blocks, measured = list(read_blocks(path, names)), {}
    for pair in combinations(names, 2):
        is_true = labels[pair[0]] & labels[pair[1]]
        if is_true.sum() >= TOP:
            query = Query(parse_conditions(pair))
            found = rank(blocks, query, lambda block, rows: block.sources(rows), TOP)
            right = sum(is_true[row_of[source]] for source in found.best)
            people = len({crops.identities[row] for row in np.flatnonzero(is_true)})
            measured[frozenset(pair)] = right / TOP, is_true.mean(), len(found.best) < TOP, people
    kinds = {
        "All": list(measured.values()),
        "True of 10 people or more": [row for row in measured.values() if row[3] >= 10],
        "True of fewer": [row for row in measured.values() if row[3] < 10],
        "`upper_red backpack`": [measured[frozenset({"backpack", "upper_red"})]],
    }
    print(
        f"| Queries on {len(crops):,} crops | Count | Precision at 10 | By chance | Short lists |"
    )
    print("|---|--:|--:|--:|--:|")
    for kind, rows in kinds.items():
        precision, chance, short, _ = np.array(rows).T
        shares = f"{precision.mean():.1%} | {chance.mean():.1%}"
        print(f"| {kind} | {len(rows)} | {shares} | {short.sum():.0f} |")


def print_similarity(tagger: Tagger, crops: LabelledCrops) -> None:
    """Takes the first crop of each person as the example of `--like`."""
    embeddings, people = tagger.embed(crops.paths), crops.people()
    cameras = np.array([path.name.split("_")[1][:2] for path in crops.paths])
    first_right, same_labels, by_chance = [], [], []
    for example in np.unique(people, return_index=True)[1]:
        order = np.argsort(-cosine_similarity(embeddings, embeddings[example]))
        order = order[cameras[order] != cameras[example]]
        first_right.append(people[order[:TOP]] == people[example])
        agreement = (crops.labels == crops.labels[example]).mean(axis=1)
        same_labels.append(agreement[order[:TOP]].mean())
        by_chance.append(agreement[order].mean())
    hits = np.array(first_right)
    print(f"\n| --like, {len(hits)} examples, among crops from other cameras | |\n|---|--:|")
    print(f"| The first match is the same person | {hits[:, 0].mean():.1%} |")
    print(f"| One of the first ten is | {hits.any(axis=1).mean():.1%} |")
    print(f"| Labels that the first ten share with it | {np.mean(same_labels):.1%} |")
    print(f"| The same by chance | {np.mean(by_chance):.1%} |")


def write_results(path: Path, batches: list[Batch], names: tuple[str, ...]) -> Path:
    with open_result_file(path, ResultLayout(names), {"benchmark": True}) as file:
        file.add(file.encode(batches))
    return path


def repeated(path: Path, records: int) -> Path:
    large = path.with_stem("large")
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        with pq.ParquetWriter(large, table.schema, compression="zstd") as writer:
            for start in range(0, records, len(table)):
                sources = pc.replace_substring(table["source"], "crops/", f"{start}/")
                writer.write_table(table.set_column(0, "source", sources)[: records - start], 8192)
        return large
    lines = path.read_bytes().splitlines(keepends=True)
    with large.open("wb") as file:
        file.write(lines.pop(0) if path.suffix == ".csv" else b"")
        for start in range(0, records, len(lines)):
            file.write(b"".join(lines[: records - start]).replace(b"crops/", b"%d/" % start))
    return large


def cost(path: Path, search: str) -> tuple[str, int]:
    command = [sys.executable, "-c", MEASURED_COMMAND, "find", str(path), *search.split()]
    done = subprocess.run(command, capture_output=True, check=True)
    seconds, kibibytes = map(float, done.stderr.split()[-2:])
    return f"{seconds:.1f} s, {kibibytes * 1024 / 1e6:.0f} MB", done.stdout.count(b"\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="pedestrian")
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--only", choices=("precision", "cost"))
    options = parser.parse_args()

    tagger, crops = Tagger(options.model), read_data_set(options.data).test
    names = tuple(tagger.attributes)
    batches = list(tagger.pipeline.tag_all((f"crops/{Path(p).name}", p) for p in crops.paths))
    with TemporaryDirectory() as folder:
        files = [write_results(Path(folder, f"test.{kind}"), batches, names) for kind in FORMATS]
        if options.only != "cost":
            labelled = tuple(name for name in names if name in crops.vocabulary.attributes)
            print_precision(files[0], crops, labelled)
            print_similarity(tagger, crops)
        if options.only == "precision":
            return
        files = [repeated(path, options.records) for path in files]
        titles = [f"{path.suffix}, {path.stat().st_size / 1e6:.0f} MB" for path in files]
        print(
            f"\n| CPU time and peak memory | Paths | {' | '.join(titles)} |\n|---|--:|--:|--:|--:|"
        )
        for search in SEARCHES:
            costs, counts = zip(*(cost(path, search) for path in files), strict=True)
            (paths,) = set(counts)  # The formats must agree.
            print(f"| `{search}` | {paths:,} | {' | '.join(costs)} |")


if __name__ == "__main__":
    main()
