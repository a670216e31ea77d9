from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from dropnet.cli.console import console, log, printable, progress_bar, table
from dropnet.cli.options import Model
from dropnet.cli.verified_model import verified_model
from dropnet.errors import needs_extra

if TYPE_CHECKING:
    from dropnet.export.recalibrate.job import Recalibrated

_TARGET = "[NAME=]VALUE"
_NEAR_CHANCE = 60  # balanced accuracy


def calibrate(
    model: Model,
    data: Annotated[
        list[Path], Option(help="A label table, or a data set's folder. May be repeated.")
    ],
    out: Annotated[Path, Option(help="The model folder to make. It must be new or empty.")],
    precision_target: Annotated[
        list[str] | None,
        Option(
            metavar=_TARGET,
            help="The least share of tags that should be right, like 0.9 or hat=0.9. "
            "May be repeated.",
        ),
    ] = None,
    recall_target: Annotated[
        list[str] | None,
        Option(
            metavar=_TARGET,
            help="The least share of true cases that should be tagged. May be repeated.",
        ),
    ] = None,
) -> None:
    """Refit a model's scores and thresholds on your own labelled crops."""
    with needs_extra("calibrate"):
        from dropnet.export.recalibrate.job import calibrate_model
    from dropnet.export.recalibrate.targets import parse_targets

    folder = verified_model(model)
    targets = parse_targets(precision_target or (), recall_target or (), folder.spec.attributes)
    with progress_bar() as progress:
        outcome = calibrate_model(folder, data, targets, out, progress, log)
    _print_figures(outcome)
    balanced = zip(
        folder.spec.attributes, outcome.after["balanced"].metric("balanced"), strict=True
    )
    if weak := [name for name, figure in balanced if figure < _NEAR_CHANCE]:
        log(
            "The model is near chance on these, so their best F1 may come from tagging most "
            f"crops: {', '.join(weak)}. No threshold mends that. Try: dropnet train --from {model}"
        )
    for name, why in outcome.missed.items():
        log(f"{name}: {outcome.spec.targets[name].summary()}: {why}.")
    if outcome.missed:
        log("Those have their threshold for the best F1. Lower their targets, or label more crops.")
    log(f"Next: dropnet tag IMAGES -m {out}")
    if outcome.missed or outcome.missing_images:
        raise Exit(1)


def _print_figures(outcome: "Recalibrated") -> None:
    from dropnet.scoring.metrics import METRIC_TITLES, percent_text

    def change(before: float, after: float) -> str:
        return f"{percent_text(before, decimals=1)} > {percent_text(after, decimals=1):>5}"

    spec, before, after = outcome.spec, outcome.before, outcome.after
    titles = (*METRIC_TITLES.values(), "Precision", "Recall")
    figures = table("Attribute", numbers=("Positives", *titles))
    for name in spec.recalibrations[-1].attributes:
        at = spec.attributes.index(name)
        pairs = [(before[key].metric(key)[at], after[key].metric(key)[at]) for key in METRIC_TITLES]
        pairs += [
            (before["f1"].metric(key)[at], after["f1"].metric(key)[at])
            for key in ("precision", "recall")
        ]
        positives = after["f1"].positives[at]
        figures.add_row(printable(name), f"{positives:,.0f}", *(change(*pair) for pair in pairs))
    means = (change(before[key].mean(key), after[key].mean(key)) for key in METRIC_TITLES)
    figures.add_row("Mean", "", *means)
    shown = console()
    shown.print(
        "Before > after. Each crop is judged by a fit without its person. Each metric is under its "
        "own threshold set, and precision and recall are under the default, f1."
    )
    shown.print(figures)
