from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from dropnet.cli import find
from dropnet.cli.console import log, progress_bar
from dropnet.errors import DropnetError, unknown_name

_FORMATS = ("xmp", "coco", "crops")
_FAILURES_SHOWN = 10


def convert(
    results: find.Results,
    to: Annotated[str, Option(help="xmp (sidecars for photo tools), coco or crops.")],
    out: Annotated[
        Path | None,
        Option(help="The file or folder. Sidecars go beside their photographs by default."),
    ] = None,
    subject: Annotated[
        str | None, Option(help="person or face, if the model is not at hand to tell.")
    ] = None,
    start: find.Start = None,
) -> None:
    """Write results as XMP sidecars, as COCO with attributes, or as crops with a label table."""
    from msgspec.structs import replace

    from dropnet.model.spec import SUBJECTS
    from dropnet.results import Result
    from dropnet.search.converting import Coco, Crops, Sidecars, subject_in
    from dropnet.search.reading import Records, grouped, read_blocks
    from dropnet.search.sources import ADVICE, find_start, name_under, path_of
    from dropnet.tagging.journal import read_models
    from dropnet.tagging.storage import is_url

    for kind, name, known in (("format", to, _FORMATS), ("subject", subject, SUBJECTS)):
        if name is not None and name not in known:
            raise unknown_name(kind, name, known)
    find.note_if_unfinished(results)
    records, subjects = Records(read_blocks(results, ())), set[str]()
    subject_of = cache(lambda attributes: subject or subject_in(results, attributes))
    if to == "xmp":  # Also of a model that found nobody, whose earlier entries must go.
        subjects |= {subject_of(model.attributes) for model in read_models(results)}
        writer: Sidecars | Coco | Crops = Sidecars(out, subjects)
    else:
        out = out or Path(results.stem + (".coco.json" if to == "coco" else "-crops"))
        writer = Coco(out) if to == "coco" else Crops(out, read_models(results))

    def with_subjects() -> Iterator[Result]:
        for record in records:
            if record.scores and to != "crops":
                subjects.add(own := subject_of(tuple(record.scores)))
                record = replace(record, model=own)
            yield record

    files = grouped(with_subjects(), lambda record: record.source)
    first = list(islice(files, 200))
    folder = str(start or find_start(results, (group[0].source for group in first)))
    done = failed = 0
    with progress_bar() as progress:
        for group in progress.track(chain(first, files), description="Files"):
            source = path_of(group[0].source, folder)
            photo, scored = Path(source), [record for record in group if record.scores]
            try:
                if scored and is_url(source):
                    raise DropnetError("Only local files can be converted.")
                if scored and not photo.is_file():
                    raise DropnetError(f"There is no such file. {ADVICE}")
                # An error says nothing about the picture, while nobody being found there does.
                is_empty = photo.is_file() and not any(record.error for record in group)
                if scored or is_empty:
                    writer.add(photo, name_under(photo, folder), scored)
                done += bool(scored)
            except (DropnetError, PermissionError) as error:
                if (failed := failed + 1) <= _FAILURES_SHOWN:
                    log(f"{source}: {error}")
    if done and not isinstance(writer, Sidecars):
        writer.write()
    if records.cut_off:
        log(find.CUT_OFF)
    target = f" to {out or 'sidecars beside them'}" if done else ""
    log(
        f"Files converted{target}: {done:,}. Failed: {failed:,}. "
        f"Records that are withheld or errors: {records.unscored:,}."
    )
    if failed:
        raise Exit(1)
