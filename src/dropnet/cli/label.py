from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from dropnet.cli import scene_options
from dropnet.cli.console import console, log, printable, progress_bar, table
from dropnet.errors import DropnetError, needs_extra

if TYPE_CHECKING:
    from dropnet.images.walk import ImageWalk
    from dropnet.labelling.job import Labelling
    from dropnet.results import Result

_FAILURES_SHOWN = 10


def label(
    paths: Annotated[list[Path], Argument(help="Images, videos, and folders to search.")],
    out: Annotated[Path, Option("--out", "-o", help="The label table to write, a CSV file.")],
    attribute: Annotated[
        list[str] | None,
        Option(metavar="NAME=WORDS", help="An attribute, described in words. May be repeated."),
    ] = None,
    group: Annotated[
        list[str] | None,
        Option(metavar="NAME=A,B,...", help="Attributes of which at most one is true."),
    ] = None,
    one_of: Annotated[
        list[str] | None,
        Option(metavar="NAME=A,B,...", help="Attributes of which exactly one is true."),
    ] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="A prompts file, or the shipped one: pedestrian.")
    ] = None,
    corrections: Annotated[
        list[Path] | None,
        Option(help="A file that the review page saved, or any label table. May be repeated."),
    ] = None,
    questions: Annotated[
        int, Option(min=1, max=500, help="How many crops the page asks about, for each attribute.")
    ] = 50,
    terms: Annotated[
        str, Option(help="The terms of use of the crops, for the card of a model trained on them.")
    ] = "",
    encoder: Annotated[
        Path | None, Option(help="A folder with SigLIP 2's files, instead of the download.")
    ] = None,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    crops: Annotated[
        bool, Option("--crops", help="Take the images for crops, even if they look like scenes.")
    ] = False,
    boxes: scene_options.Boxes = None,
    classes: scene_options.Classes = None,
    detect: scene_options.Detect = False,
    subject: scene_options.Subject = None,
    detector: scene_options.Detector = None,
    min_confidence: scene_options.MinConfidence = None,
    margin: scene_options.Margin = None,
    tiles: scene_options.Tiles = None,
    pool: scene_options.Pool = True,
) -> None:
    """Model-label crops from descriptions in words, and write a page on which to correct them."""
    with needs_extra("label"):
        from dropnet.labelling import job
        from dropnet.labelling.prompts import read_prompts

    wanted = read_prompts(prompts, attribute or [], group or [], one_of or [])
    outputs = job.Outputs(out)
    scenes = scene_options.SceneOptions(
        boxes, classes, detect, subject, detector, min_confidence, margin, pool=pool, tiles=tiles
    )
    if crops and (boxes or detect):
        raise DropnetError("--crops takes whole images, so leave out --boxes and --detect.")
    find = _finder(scenes) if boxes or detect else None
    settings = job.Settings(corrections or [], questions, terms, encoder, device, find, crops)
    with progress_bar() as progress:
        done = job.label(paths, wanted, outputs, settings, progress)
    _print_counts(done)
    for note in done.notes:
        log(note)
    log(
        f"Wrote {out}, with {len(done.crops):,} model-labelled crops. Some labels are wrong, and "
        f"some descriptions fail altogether.\nNext: open {outputs.page} in a browser, and look."
    )
    if done.failed:
        log(f"Images that are left out: {len(done.failed):,}.")
        for path in sorted(done.failed)[:_FAILURES_SHOWN]:
            log(f"  {path}: {done.failed[path]}")
        raise Exit(1)


def _finder(scenes: scene_options.SceneOptions) -> Callable[["ImageWalk"], Iterable["Result"]]:
    from dropnet.labelling.cutting import cutting_pipeline, detected
    from dropnet.results import results_of

    pipelines = [cutting_pipeline(scenes.subject or "person")]
    if scenes.detect:
        return partial(detected, scenes.models(pipelines))

    def given(files: "ImageWalk") -> Iterable["Result"]:
        job = scenes.job(pipelines, files)
        return (each for part in job.run(pipelines, job.files) for each in results_of(part.batches))

    return given


def _print_counts(done: "Labelling") -> None:
    counts = table("Attribute", "Part", numbers=("Positive", "Negative", "Unknown", "Corrections"))
    one_sided = []
    for column, name in enumerate(done.crops.vocabulary.attributes):
        labels = done.crops.labels[:, column]
        positive, negative = (labels == 1).sum(), (labels == 0).sum()
        corrected = (done.corrections[:, column] >= 0).sum()
        numbers = (positive, negative, len(labels) - positive - negative, corrected)
        counts.add_row(printable(name), done.parts[column], *(f"{each:,}" for each in numbers))
        if not (positive and negative):
            one_sided.append(name)
    console().print(counts)
    if one_sided:
        log(
            "These lack positives or negatives, so a model cannot learn them yet: "
            f"{', '.join(one_sided)}. Answer their questions, reword them, or add crops."
        )
