"""`dropnet tag`."""

import sys
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from dropnet.cli.console import console, log, print_bytes, printable, progress_bar, table
from dropnet.cli.options import (
    MODEL_HELP,
    Cores,
    Device,
    Overrides,
    Precision,
    ThresholdSet,
    with_option_groups,
)
from dropnet.cli.scene_options import SceneOptions
from dropnet.errors import DropnetError, no_images, unknown_name

if TYPE_CHECKING:
    from dropnet.images.walk import ImageWalk
    from dropnet.pipeline import Pipeline
    from dropnet.results import Result
    from dropnet.tagging.folder_tagging import FileCounts
    from dropnet.tagging.jobs import Job


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        list[str],
        Option(
            "--model",
            "-m",
            metavar="MODEL",
            help=f"{MODEL_HELP} --detect takes several.",
        ),
    ]
    thresholds: ThresholdSet = "f1"
    threshold: Overrides = None
    attributes: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Keep only these attributes in records.")
    ] = None
    all_tags: Annotated[
        bool, Option("--all-tags", help="Also list subjective and unusable attributes as tags.")
    ] = False
    device: Device = "auto"
    precision: Precision = "auto"
    threads: Cores = None

    def arguments(self) -> list[dict[str, Any]]:
        """`Tagger`'s keyword arguments for each model, with the names that this model has."""
        from dropnet.model.thresholds import parse_attributes, parse_overrides
        from dropnet.model_folder import ModelFolder

        overrides = parse_overrides(self.threshold or ())
        folders = list(map(ModelFolder.open, self.model))
        known = dict.fromkeys(name for folder in folders for name in folder.spec.attributes)
        chosen = parse_attributes(self.attributes, known) if self.attributes else []
        for name in overrides:
            if name not in known:
                raise unknown_name("attribute", name, known)
        each = []
        for folder in folders:
            own = folder.spec.attributes
            kept = [name for name in own if name in chosen]
            if chosen and not kept:
                raise DropnetError(f"--attributes names no attribute of {folder.name}.")
            each.append(
                {
                    "thresholds": self.thresholds,
                    "overrides": {name: overrides[name] for name in own if name in overrides},
                    "attributes": kept or None,
                    "all_tags": self.all_tags,
                }
            )
        return each

    def pipelines(self) -> list["Pipeline"]:
        from dropnet.tagger import Tagger

        back_end = {name: getattr(self, name) for name in ("device", "precision", "threads")}
        pairs = zip(self.model, self.arguments(), strict=True)
        return [Tagger(model, **(own | back_end)).pipeline for model, own in pairs]


@with_option_groups
def tag(
    paths: Annotated[list[str], Argument(help="Images, videos, and folders to search.")],
    *,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .jsonl, .csv or .parquet file. A killed job resumes.",
        ),
    ] = None,
    models: ModelOptions,
    embeddings: Annotated[
        bool, Option("--embeddings", help="Add each crop's features to Parquet, for find --like.")
    ] = False,
    restart: Annotated[
        bool, Option("--restart", help="Replace the results that dropnet wrote to the output.")
    ] = False,
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Run on this Ray cluster: auto or HOST:PORT. Paths may then start with s3://.",
        ),
    ] = None,
    scenes: SceneOptions,
) -> None:
    """Tag people or faces: in crops, in given boxes, or wherever a detector finds them."""
    has_boxes = bool(scenes.boxes or scenes.detect)
    if len(models.model) > 1 and not scenes.detect:
        raise DropnetError(
            "Several -m need --detect, which finds each model's subject in whole pictures. "
            "For crops or --boxes, run one command for each model."
        )
    if embeddings and Path(output or "").suffix.lower() != ".parquet":
        raise DropnetError("--embeddings needs a Parquet file. Name it: -o NAME.parquet")
    if embeddings and len(models.model) > 1:
        raise DropnetError("--embeddings takes one -m, since two models' features do not compare.")
    if ray is not None:
        if has_boxes:
            raise DropnetError("--ray tags crops only. Leave out --ray, or --boxes and --detect.")
        if restart:
            raise DropnetError("--ray replaces nothing. Delete the output in place of --restart.")
        _on_cluster(ray, paths, output, models, embeddings)
    elif scenes.is_live(paths):
        scenes.tag_live(_announced(models.pipelines()), paths, output, _Printer().show)
    else:
        _on_this_machine(paths, output, models, scenes, embeddings, restart)


def _on_this_machine(
    paths: list[str],
    output: str | None,
    models: ModelOptions,
    scenes: SceneOptions,
    embeddings: bool,
    restart: bool,
) -> None:
    from dropnet.images import is_video
    from dropnet.images.walk import ImageWalk
    from dropnet.runners.batching import usable_cores
    from dropnet.tagging.storage import is_url

    if any(map(is_url, [*paths, output or ""])):
        raise DropnetError("Paths must be local, or with --ray they may start with s3://.")
    has_boxes = bool(scenes.boxes or scenes.detect)
    images = ImageWalk(list(map(Path, paths)), videos=has_boxes)
    if not has_boxes and any(map(is_video, paths)):
        log("A video needs --detect or --boxes.")
    pipelines, cores = models.pipelines(), models.threads or usable_cores()
    if images.is_empty():
        raise no_images(images.paths, images.skipped)
    job = scenes.job(pipelines, images)
    if embeddings:
        pipelines = [pipelines[0].with_embeddings()]
    _announced(pipelines)
    started = time.monotonic()
    if output:
        counts = _into_file(pipelines, images, job, Path(output), restart, cores)
    else:
        counts = _to_stdout(pipelines, job, cores)
    _finish(counts, "file" if has_boxes else "image", images.skipped, started)


def _on_cluster(
    address: str, paths: list[str], output: str | None, models: ModelOptions, embeddings: bool
) -> None:
    from dropnet.errors import needs_extra
    from dropnet.model_folder import ModelFolder
    from dropnet.tagging.parquet_folder import ParquetFolder
    from dropnet.tagging.storage import open_store

    if not output or Path(output).suffix.lower() != ".parquet":
        raise DropnetError("--ray writes a folder of Parquet files. Name it: -o NAME.parquet")
    with needs_extra("ray"):
        from dropnet.cluster.driver import ClusterJob
        from dropnet.cluster.inputs import Inputs

    started = time.monotonic()
    folder, inputs = ParquetFolder(open_store(output)), Inputs(paths)
    model, (decisions,) = ModelFolder.open(models.model[0]), models.arguments()
    job = ClusterJob(
        inputs,
        folder,
        model,
        decisions,
        models.device,
        models.precision,
        models.threads,
        embeddings,
    )
    with progress_bar() as progress:
        task = progress.add_task("Tagging", total=None)
        counts = job.run(
            address, log, lambda done, total: progress.update(task, completed=done, total=total)
        )
    _finish(counts, "image", inputs.skipped, started)


def _announced(pipelines: list["Pipeline"]) -> list["Pipeline"]:
    for each in pipelines:
        runner = f"{each.runner.precision} on {each.runner.device}"
        log(f"{each.model.name}: {runner}, {each.rule.threshold_set} thresholds")
    return pipelines


def _into_file(
    pipelines: list["Pipeline"],
    images: "ImageWalk",
    job: "Job",
    out: Path,
    restart: bool,
    cores: int,
) -> "FileCounts":
    from dropnet.tagging.folder_tagging import tag_into_file

    run = partial(tag_into_file, pipelines, images, out, job=job, restart=restart, cores=cores)
    if not sys.stderr.isatty():
        return run()
    with progress_bar() as progress:
        task = progress.add_task("Tagging", total=sum(1 for _ in job.files))
        return run(on_progress=lambda files: progress.update(task, completed=files))


def _to_stdout(pipelines: list["Pipeline"], job: "Job", cores: int) -> "FileCounts":
    from dropnet.tagging.folder_tagging import FileCounts, run_job
    from dropnet.tagging.text_files import encode_json_lines

    printer, files, failed = _Printer(), 0, 0
    with closing(run_job(pipelines, job, job.files, encode_json_lines, cores)) as chunks:
        for chunk in chunks:
            printer.show_lines(chunk.rows)
            files, failed = files + chunk.finished, failed + chunk.failed
    return FileCounts(files, failed)


class _Printer:
    """Prints records as they come: a table on a terminal, and JSON Lines into a pipe."""

    def __init__(self) -> None:
        self._has_begun = False

    def show(self, results: list["Result"]) -> None:
        from dropnet.results import json_lines

        self.show_lines(json_lines(results))

    def show_lines(self, lines: bytes) -> None:
        import msgspec

        from dropnet.results import Result

        if not sys.stdout.isatty():
            print_bytes([lines])
        elif results := msgspec.json.Decoder(Result).decode_lines(lines):
            # Fixed fractions of the width keep the batches of a long job in line.
            shown = table("Image", "Tags")
            shown.show_header, shown.show_edge, shown.expand = not self._has_begun, False, True
            shown.columns[0].ratio, shown.columns[1].ratio = 2, 3
            for result in results:
                style = "red" if result.error or result.withheld else None
                shown.add_row(printable(_name(result)), printable(result.summary()), style=style)
            console().print(shown)
            self._has_begun = True


def _name(result: "Result") -> str:
    """What the table calls a record: its file, and its place there."""
    track = result.track
    whole_track = track and f"track {track.id}, {track.start:.1f} to {track.end:.1f} s"
    parts = [
        result.source,
        result.model,
        result.person and f"person {result.person}",
        whole_track,
        result.frame and f"frame {result.frame}",
        None if track else result.box,
    ]
    return " ".join(str(part) for part in parts if part)


def _finish(counts: "FileCounts", noun: str, skipped: int, started: float) -> None:
    """Logs the summary, and exits with 1 if a file failed."""
    new, seconds = counts.done - counts.earlier, time.monotonic() - started
    rate = f" ({new / seconds:,.0f} a second)" if 1 <= seconds <= new else ""
    parts = [f"{new:,} {noun}{'s' * (new != 1)} in {seconds:.1f} s{rate}"]
    others = f"other file{'s' * (skipped != 1)} skipped"
    notes = {"done before": counts.earlier, "failed": counts.failed, others: skipped}
    parts += [f"{count:,} {what}" for what, count in notes.items() if count]
    log(", ".join(parts) + ".")
    if counts.failed:
        raise Exit(1)
