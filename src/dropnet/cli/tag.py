import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from dropnet.cli.console import console, log, printable, progress_bar, table
from dropnet.cli.options import Device, Model, Overrides, Precision, ThresholdSet
from dropnet.errors import DropnetError

if TYPE_CHECKING:
    from dropnet.folder_tagging import Tally
    from dropnet.results import Result
    from dropnet.tagger import Tagger
    from dropnet.walk import ImageWalk


def tag(
    paths: Annotated[list[Path], Argument(help="Images, and folders to search.")],
    model: Model,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A .jsonl, .csv or .parquet file. A killed job resumes."),
    ] = None,
    thresholds: ThresholdSet = "f1",
    threshold: Overrides = None,
    device: Device = "auto",
    precision: Precision = "auto",
    threads: Annotated[int | None, Option(help="Default: one for each core, up to 8.")] = None,
    restart: Annotated[
        bool, Option("--restart", help="Replace the results that dropnet wrote to the output.")
    ] = False,
) -> None:
    """Tag crops of people or faces."""
    from dropnet.tagger import Tagger
    from dropnet.thresholds import parse_overrides
    from dropnet.walk import ImageWalk

    images = ImageWalk(paths)
    tagger = Tagger(
        model,
        thresholds=thresholds,
        overrides=parse_overrides(threshold or ()),
        device=device,
        precision=precision,
        threads=threads,
    )
    if next(iter(images), None) is None:
        raise DropnetError(f"There are no images there (other files: {images.skipped:,}).")
    log(f"{tagger.model.name}: {tagger.precision} on {tagger.device}, {thresholds} thresholds")
    started = time.monotonic()
    tally = _into_file(tagger, images, output, restart) if output else _to_stdout(tagger, images)
    log(_summary(tally, images.skipped, time.monotonic() - started))
    if tally.failed:
        raise Exit(1)


def _into_file(tagger: "Tagger", images: "ImageWalk", output: Path, restart: bool) -> "Tally":
    from dropnet.folder_tagging import tag_into_file

    if not sys.stderr.isatty():
        return tag_into_file(tagger, images, output, restart=restart)
    with progress_bar() as progress:
        task = progress.add_task("Tagging", total=sum(1 for _ in images))

        def show(rows: int) -> None:
            progress.update(task, completed=rows)

        return tag_into_file(tagger, images, output, restart=restart, on_progress=show)


def _to_stdout(tagger: "Tagger", images: "ImageWalk") -> "Tally":
    from dropnet.folder_tagging import Tally, chunks
    from dropnet.results import json_lines

    rows = failed = 0
    for results in chunks(tagger.stream(images)):
        if sys.stdout.isatty():
            _print_table(results, with_header=rows == 0)
        else:
            sys.stdout.buffer.write(json_lines(results))
            sys.stdout.flush()
        rows += len(results)
        failed += sum(result.error is not None for result in results)
    return Tally(rows, failed)


def _print_table(results: list["Result"], with_header: bool) -> None:
    # Fixed shares of the width keep the chunks of a long job in line.
    shown = table("Image", "Tags")
    shown.show_header, shown.show_edge, shown.expand = with_header, False, True
    shown.columns[0].ratio, shown.columns[1].ratio = 2, 3
    for result in results:
        reason = result.error or result.withheld
        text = f"{reason.code}: {reason.message}" if reason else ", ".join(result.tags or "-")
        shown.add_row(printable(result.source), printable(text), style="red" if reason else None)
    console().print(shown)


def _summary(tally: "Tally", skipped: int, seconds: float) -> str:
    new = tally.rows - tally.earlier
    rate = f" ({new / seconds:,.0f} a second)" if seconds >= 1 else ""
    parts = [f"{new:,} image{'s' * (new != 1)} in {seconds:.1f} s{rate}"]
    others = f"other file{'s' * (skipped != 1)} skipped"
    counts = {"done before": tally.earlier, "failed": tally.failed, others: skipped}
    parts += [f"{count:,} {what}" for what, count in counts.items() if count]
    return ", ".join(parts) + "."
