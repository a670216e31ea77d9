from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from dropnet.cli.console import console, log, printable, progress_bar, table
from dropnet.cli.options import AsJson, Device, Model, Precision
from dropnet.errors import DropnetError

if TYPE_CHECKING:
    from dropnet.evaluation import Evaluation
    from dropnet.results import Result


def evaluate(
    model: Model,
    data: Annotated[
        list[Path],
        Option(help="A data set's folder (its test part), or a label table. May be repeated."),
    ],
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure a model on labelled crops, under every threshold set."""
    import msgspec
    import numpy as np

    from dropnet import evaluation
    from dropnet.tagger import Tagger
    from dropnet.thresholds import rules_by_set
    from dropnet.train.datasets import read_test_crops

    tagger = Tagger(model, device=device, precision=precision)
    crops = read_test_crops(data)
    if not set(crops.vocabulary.attributes) & set(tagger.attributes):
        raise DropnetError(
            f"The data labels {', '.join(crops.vocabulary.attributes)}, and the model has none "
            f"of these. See its attributes with: dropnet info -m {model}"
        )
    if others := [name for name in crops.vocabulary.attributes if name not in tagger.attributes]:
        log(f"The model lacks these labelled attributes: {', '.join(others)}")
    log(f"{tagger.model.name}: {tagger.precision} on {tagger.device}")
    with progress_bar() as progress:
        task = progress.add_task("Scoring", total=len(crops))

        def show(result: "Result") -> None:
            progress.advance(task)
            if result.error:
                log(f"{result.source}: {result.error.message}")

        scores = evaluation.score_files(tagger, crops.paths, show)
    read = ~np.isnan(scores[:, 0])
    rules = rules_by_set(tagger.model.spec, tagger.model.spec.thresholds)
    figures = evaluation.evaluate(scores[read], crops.labels_for(tagger.attributes)[read], rules)
    if as_json:
        print(msgspec.json.encode(figures).decode())
    else:
        _print_tables(figures)
    if not read.all():
        log(f"{(~read).sum():,} images could not be read, and are not in these figures.")
        raise Exit(1)


def _print_tables(figures: "Evaluation") -> None:
    from dropnet.metrics import METRIC_TITLES, percent_text

    shown, titles = console(), tuple(METRIC_TITLES.values())
    shown.print("Each attribute, with each metric under its own threshold set:")
    attributes = table("Attribute", numbers=("Positives", *titles))
    for name, by_set in figures.by_attribute.items():
        own = (percent_text(by_set[metric][metric]) for metric in METRIC_TITLES)
        attributes.add_row(printable(name), f"{figures.positives[name]:,}", *own)
    shown.print(attributes)

    judged = len(figures.by_attribute) - len(figures.left_out)
    shown.print(f"Means over {judged} attributes, on {figures.crops:,} crops:")
    means = table("Threshold set", numbers=titles)
    for name, by_metric in figures.means.items():
        means.add_row(name, *map(percent_text, by_metric.values()))
    shown.print(means)
    if figures.left_out:
        names = printable(", ".join(figures.left_out))
        shown.print(f"Left out, for lack of positive or negative labels: {names}")
