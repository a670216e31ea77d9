from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from dropnet.cli.console import console, log, print_json, printable, progress_bar, table
from dropnet.cli.options import AsJson, Device, Model, Precision
from dropnet.errors import DropnetError

if TYPE_CHECKING:
    from dropnet.data import DataSet, LabelledCrops
    from dropnet.model.spec import ModelSpec
    from dropnet.results import Result
    from dropnet.scoring.evaluation import Evaluation


def evaluate(
    model: Model,
    data: Annotated[
        list[Path],
        Option(
            help="A data set's folder (its test part), or a label table. Repeat it to pool several."
        ),
    ],
    attributes: Annotated[
        list[str] | None,
        Option(metavar="NAME,NAME", help="Report only these, and their means. May be repeated."),
    ] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure a model on labelled crops, under every threshold set."""
    from msgspec.structs import replace

    from dropnet.data import read_data_set
    from dropnet.data.fingerprints import fingerprints
    from dropnet.data.labelled import merge
    from dropnet.model.thresholds import parse_attributes, rules_by_set
    from dropnet.scoring import evaluation
    from dropnet.scoring.seen_crops import unseen_rows
    from dropnet.tagger import Tagger

    tagger = Tagger(model, device=device, precision=precision)
    only = parse_attributes(attributes, tagger.attributes) if attributes else None
    sets = [read_data_set(path) for path in data]
    crops = merge([_crops_to_score(each, tagger.model.spec) for each in sets])
    crops = crops.spelled_as(tagger.attributes)
    if not set(crops.vocabulary.attributes) & set(tagger.attributes):
        raise DropnetError(
            f"The data labels {', '.join(crops.vocabulary.attributes)}, and the model has none "
            f"of these. See its attributes with: dropnet info -m {model}"
        )
    if others := [name for name in crops.vocabulary.attributes if name not in tagger.attributes]:
        log(f"The model lacks these labelled attributes: {', '.join(others)}")
    given = len(crops)
    if tagger.model.spec.fingerprints:
        crops = crops.take(unseen_rows(tagger.model, fingerprints(crops.paths), log))
    log(f"{tagger.model.name}: {tagger.precision} on {tagger.device}")
    with progress_bar() as progress:
        task = progress.add_task("Scoring", total=len(crops))

        def show(result: "Result") -> None:
            progress.advance(task)
            if result.error:
                log(f"{result.source}: {result.error.message}")

        labels = crops.labels_in(tagger.model.spec)
        scored = evaluation.score_labelled(tagger, crops.paths, labels, show)
    figures = scored.figures(rules_by_set(tagger.model.spec, tagger.model.spec.thresholds), only)
    labellers = {source.labelled_by for source in crops.sources} - {""}
    figures = replace(figures, trained_on=given - len(crops), labelled_by=tuple(sorted(labellers)))
    if as_json:
        print_json(_as_agreement(figures) if labellers else figures)
    else:
        _print_tables(figures)
    if failed := len(crops) - len(scored) + sum(len(each.missing) for each in sets):
        log(f"{failed:,} images are missing or could not be read, and are not in these figures.")
        raise Exit(1)


def _crops_to_score(data: "DataSet", spec: "ModelSpec") -> "LabelledCrops":
    from dropnet.data import part_to_test
    from dropnet.data.summary import left_out

    seen = {source.name for source in spec.provenance.data}
    unseen = all(source.name not in seen for source in data.train.sources)
    if data.test is not None and not data.test and unseen:
        crops = data.validation or data.train
        which = "crops. It has no test images, but the model's spec does not list this data set"
    else:
        crops = part_to_test(data)
        which = "test crops" if data.test else "validation crops" if data.validation else "crops"
    log("\n".join([f"{data.name}: {len(crops):,} {which}.", *left_out(data)]))
    return crops


def _as_agreement(figures: "Evaluation") -> dict[str, object]:
    """Moves the figures under `agreement`, where no program will take them for accuracy."""
    from msgspec.structs import asdict

    fields = asdict(figures)
    moved = ("means", "by_attribute", "calibration_errors", "mean_calibration_error")
    agreement = {name: fields.pop(name) for name in moved}
    return fields | {"agreement": agreement}


def _print_tables(figures: "Evaluation") -> None:
    from dropnet.scoring.metrics import CALIBRATION_BINS, METRIC_TITLES, percent_text

    shown, titles = console(), tuple(METRIC_TITLES.values())
    if figures.labelled_by:
        titles = ("Balanced agreement", "Agreement", "F1 agreement")
        shown.print(
            f"The labels were model-labelled by {printable(', '.join(figures.labelled_by))}. These "
            "figures are agreement with that model, and not accuracy: both may be wrong together."
        )
    shown.print("Each attribute, with each metric under its own threshold set:")
    attributes = table("Attribute", numbers=("Positives", *titles, "Calibration error"))
    for name, by_set in figures.by_attribute.items():
        own = (percent_text(by_set[metric][metric]) for metric in METRIC_TITLES)
        error = percent_text(figures.calibration_errors[name], decimals=3)
        attributes.add_row(printable(name), f"{figures.positives[name]:,}", *own, error)
    shown.print(attributes)

    judged = len(figures.by_attribute) - len(figures.left_out)
    shown.print(f"Means over {judged} attributes, on {figures.crops:,} crops:")
    means = table("Threshold set", numbers=titles)
    for name, by_metric in figures.means.items():
        means.add_row(name, *map(percent_text, by_metric.values()))
    shown.print(means)
    error = percent_text(figures.mean_calibration_error, decimals=3)
    shown.print(
        f"Mean expected calibration error: {error}, in {CALIBRATION_BINS} equal bins of score."
    )
    counted = " They have no tags, so each counts as a no for every attribute."
    shown.print(
        f"Withheld: {figures.withheld:,} of {figures.crops:,} crops."
        + (counted if figures.withheld else "")
    )
    if figures.unknown:
        shown.print(
            f"Unknown: {sum(figures.unknown.values()):,} labels of {len(figures.unknown)} "
            "attributes are left out, since their crops cannot show them."
        )
    if figures.left_out:
        names = printable(", ".join(figures.left_out))
        shown.print(f"Left out, for lack of positive or negative labels: {names}")
