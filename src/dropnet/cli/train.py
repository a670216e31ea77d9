from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dropnet.cli.console import log, progress_bar
from dropnet.cli.verified_model import verified_model
from dropnet.errors import DropnetError, needs_extra


def train(
    out: Annotated[Path, Option(help="The run folder. A killed run in it is resumed.")],
    recipe: Annotated[Path | None, Argument(help="A TOML recipe.")] = None,
    data: Annotated[
        list[Path] | None,
        Option(help="A data set's folder, or a label table. May be repeated."),
    ] = None,
    epochs: Annotated[int | None, Option(min=1, help="Instead of the recipe's.")] = None,
    loss: Annotated[
        str | None,
        Option(help="robust, drop, ce, moon, cost, downsample, oversample, ghm, gce or scn."),
    ] = None,
    backbone: Annotated[str | None, Option(help="A model name from timm.")] = None,
    start_from: Annotated[
        str | None, Option("--from", help="A model to fine-tune. Its weights' terms carry over.")
    ] = None,
    drop_attributes: Annotated[
        bool,
        Option(
            "--drop-attributes", help="With --from: keep only the attributes that the data labels."
        ),
    ] = False,
    teacher: Annotated[str | None, Option(help="A model or a run folder to distil from.")] = None,
    unlabelled: Annotated[
        list[Path] | None,
        Option(help="A folder of crops for the teacher to label. May be repeated."),
    ] = None,
    others: Annotated[
        list[Path] | None,
        Option(help="A folder of negative pictures, which are no crop. May be repeated."),
    ] = None,
) -> None:
    """Train a network, calibrate its scores and fit its thresholds."""
    from rich.console import Console
    from rich.progress import Progress

    from dropnet.data import read_data_set
    from dropnet.data.summary import describe
    from dropnet.train.recipe import read_recipe

    if not data and not unlabelled:
        raise DropnetError("Give labels with --data, or --teacher MODEL and --unlabelled CROPS.")
    chosen = read_recipe(
        recipe,
        epochs=epochs,
        loss=loss,
        backbone=backbone,
        start_from=start_from,
        teacher_run=teacher,
        drop_attributes=drop_attributes,
    )
    for learner in (chosen, chosen.teacher):
        if learner and learner.start_from:
            verified_model(learner.start_from)  # Now, and not after a teacher's hours.
    with needs_extra("train"):
        from dropnet.reports.run_report import write_report
        from dropnet.runs.inputs import choose_inputs
        from dropnet.runs.pseudo_labels import pseudo_labelled
        from dropnet.runs.training import Trainer, process_group
        from dropnet.train.cpu import keep_freed_memory
    keep_freed_memory()
    if not data:
        with progress_bar() as progress:
            chosen, table = pseudo_labelled(chosen, unlabelled or (), out, progress)
        data, unlabelled = [table], None
    sets = [read_data_set(path) for path in data]
    inputs = choose_inputs(chosen, sets, unlabelled or (), others or ())
    with process_group() as group:
        if not group.is_main:
            Trainer(group, Progress(console=Console(quiet=True))).train(chosen, inputs, out)
            return
        log("\n".join(describe(sets, inputs.training, inputs.validation)))
        with progress_bar() as progress:
            show = partial(progress.console.print, markup=False, highlight=False, soft_wrap=True)
            trainer = Trainer(group, progress, lambda folder, run: show(write_report(folder, run)))
            trainer.train(chosen, inputs, out)
    log(f"Next: dropnet audit {out}, or dropnet export {out} --out MODEL_DIR")
