"""Measures the shipped models on their test sets: the small in INT8, and the large in FP32.

    python benchmarks/accuracy DATA [--write]

DATA holds market1501/, peta-unseen/, celeba-hq/, celeba-aligned/, celeba-64-whole/ and
celeba-64-tight/, lfwa/, and prepared/ from train/prepare_data.py. Nothing is
fitted.
"""

import argparse
from pathlib import Path

import age_gender
import crossroad
from card_part import changes_table, measured_part, summary_table, with_part
from measuring import Measured
from ordinary_faces import ORDINARY_METHOD, sex_and_age_table
from photographs import PHOTOGRAPHS_METHOD, photographs_table
from suites import SUITES

from dropnet import DropnetError
from dropnet.export.card import CARD_FILE
from dropnet.files import write_atomically

ROOT = Path(__file__).resolve().parents[2]


def ordinary_table(measured: Measured, data: Path) -> str:
    if not (data / "prepared").is_dir():
        return ""
    tagger = measured.tagger
    if measured.spec.subject == "face":
        others = photographs_table(tagger, data / "prepared/face")
        return f"{ORDINARY_METHOD}\n\n{sex_and_age_table(tagger, data)}\n\n{others}"
    table = photographs_table(tagger, data / "prepared/pedestrian", measured.suite.photograph_step)
    return f"{PHOTOGRAPHS_METHOD}\n\n{table}"


def run(options: argparse.Namespace) -> None:
    if options.reference:
        crossroad.measure(options.data)
        print(age_gender.table(options.data), end="\n\n")
    for name in [options.only] if options.only else SUITES:
        model = (options.models / name).absolute()  # A bare name would mean the shipped model.
        measured = Measured.of(model, SUITES[name], options.data)
        ordinary = ordinary_table(measured, options.data)
        tables = [summary_table(measured), changes_table(measured), ordinary]
        print(*filter(None, [f"## {name}", *tables]), "", sep="\n\n")
        if options.write:
            from tradeoff import write_chart  # Only this needs Matplotlib.

            part, card = measured_part(measured, *tables[1:]), model / CARD_FILE
            write_atomically(card, with_part(card.read_text(encoding="utf-8"), part).encode())
            if name in ("pedestrian", "face"):  # The chart has one panel for each subject.
                write_chart(options.chart, measured)


def main() -> None:
    parser = argparse.ArgumentParser("python benchmarks/accuracy", description=__doc__)
    add = parser.add_argument
    add("data", type=Path)
    add("--models", type=Path, default=ROOT / "models", help="holds a folder for each model")
    add("--only", choices=SUITES)
    add("--write", action="store_true", help="renew each card's test figures, and the chart")
    add("--chart", type=Path, default=ROOT / "docs/tradeoff.svg")
    add("--reference", action="store_true", help="measure Intel's two models in DATA again")
    try:
        run(parser.parse_args())
    except DropnetError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
