import os
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import tee
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from dropnet.cli.console import console, log, print_bytes, printable, progress_bar, table
from dropnet.errors import DropnetError
from dropnet.files import unfinished_mark, writing

if TYPE_CHECKING:
    from dropnet.arrays import Indices
    from dropnet.search.block import Block
    from dropnet.search.gallery import Match
    from dropnet.search.query import Condition, Query
    from dropnet.search.ranking import Ranking

CUT_OFF = "The last record is cut off and left out. To finish the job, repeat its dropnet tag."
_TABLE_ROWS = 20
_GALLERY_CARDS = 100_000

Results = Annotated[Path, Argument(help="A result file from dropnet tag.")]
Attributes = Annotated[
    list[str] | None,
    Argument(help="The attributes that a match has. Join alternatives with 'or'."),
]
Without = Annotated[
    list[str] | None, Option("--not", help="An attribute that a match lacks. May be repeated.")
]
MinScore = Annotated[
    float | None, Option(min=0, max=1, help="Leave out the matches that score less.")
]
After = Annotated[
    str | None, Option(metavar="TIME", help="Seen from this time on: 1:30, or a date if live.")
]
Before = Annotated[str | None, Option(metavar="TIME", help="Seen up to this time.")]
Start = Annotated[
    Path | None,
    Option("--from", exists=True, file_okay=False, help="The folder in which tag ran."),
]


def find(
    results: Results,
    attributes: Attributes = None,
    without: Without = None,
    like: Annotated[
        Path | None,
        Option(metavar="IMAGE", help="Rank by similarity to this crop. Needs tag --embeddings."),
    ] = None,
    model: Annotated[
        str | None, Option("--model", "-m", help="For --like: the file's model, if it has moved.")
    ] = None,
    min_score: MinScore = None,
    after: After = None,
    before: Before = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a gallery to this .html file.")
    ] = None,
    limit: Annotated[
        int | None,
        Option(
            min=1,
            help="The most matches to give.",
            show_default=f"all in a pipe, {_TABLE_ROWS} in a table, {_GALLERY_CARDS} in a gallery",
        ),
    ] = None,
    start: Start = None,
    as_json: Annotated[
        bool, Option("--json", help="Print whole records, with their boxes and tracks.")
    ] = False,
    null: Annotated[
        bool, Option("--null", "-0", help="End each path with a zero byte, for xargs -0.")
    ] = False,
) -> None:
    """Search a result file: the best matches first, as paths or as a gallery page.

    Example: dropnet find tags.csv upper_red or upper_blue backpack --not hat -o gallery.html
    """
    from dropnet.search.people import people_in, spans_models
    from dropnet.search.query import Example, Query, parse_time
    from dropnet.search.ranking import rank, sources_and_times
    from dropnet.search.reading import Records, read_blocks
    from dropnet.search.sources import find_start, path_of

    if bool(output) + as_json + null > 1:
        raise DropnetError("Choose one of --output, --json and --null.")
    if model and not like:
        raise DropnetError("--model is for --like. A search by attributes needs no model.")
    if output:
        from dropnet.search.gallery import check_replaceable

        check_replaceable(output)
    conditions = read_conditions(results, attributes, without)
    example = Example.of(like, results, model) if like else None
    query = Query(conditions, min_score, parse_time(after), parse_time(before), example)
    note_if_unfinished(results)
    names = list(query.asked)
    blocks = read_blocks(results, names, embeddings=bool(example))
    if len(conditions) > 1:
        # A pipe cannot be read twice.
        blocks, ahead = tee(blocks) if results.is_fifo() else (blocks, read_blocks(results, names))
        if spans_models(ahead):
            blocks = people_in(Records(blocks), names)
        del ahead

    def start_of(sources: Iterable[str]) -> str:
        return str(start) if start else find_start(results, sources)

    if as_json:
        _print_records(blocks, query, limit)
    elif output or (sys.stdout.isatty() and not null):
        from dropnet.search.gallery import matches_in

        limit = limit or (_GALLERY_CARDS if output else _TABLE_ROWS)
        found = rank(blocks, query, matches_in, limit)
        folder = start_of(match.result.source for match in found.best)
        _log_summary(found, query)
        if output:
            _write_gallery(output, results.name, query, found, folder)
        elif found.best:
            _print_table(found, folder)
    else:
        named = rank(blocks, query, sources_and_times, limit)
        sources = dict.fromkeys(source for source, _ in named.best)
        folder = start_of(sources)
        _log_summary(named, query)
        for source, when in named.best[:_TABLE_ROWS]:
            if when:
                log(f"{path_of(source, folder)}: {when}")
        if len(sources) < len(named.best):
            log("Each file is named once. For its boxes or tracks, add --json or -o FILE.html.")
        _print_paths([path_of(source, folder) for source in sources], "\0" if null else "\n")


def read_conditions(
    results: Path, attributes: list[str] | None, without: list[str] | None
) -> "tuple[Condition, ...]":
    from dropnet.search.query import parse_conditions
    from dropnet.search.reading import has_attribute

    # `bag --not hat or cap` would reach us as `bag or cap --not hat`.
    words = [part for word in sys.argv for part in word.split("=", 1)]
    for option, name, word in zip(words, words[1:], words[2:], strict=False):
        if option == "--not" and word.lower() == "or":
            raise DropnetError(f"--not takes one attribute. Write: --not {name} --not OTHER")
    return parse_conditions(attributes or (), without or (), partial(has_attribute, results))


def note_if_unfinished(results: Path) -> None:
    if unfinished_mark(results).exists():
        log(f"{results} is not finished. Wait for dropnet tag, or repeat its command.")


def summary(found: "Ranking[Any]", query: "Query", unit: str, names: Iterable[str]) -> list[str]:
    """What was found and what was left out, and which of `names` are unreliable."""
    asked = f" for {query}" if str(query) else ""
    text = f"Matches{asked}: {found.matches:,} of {found.comparable:,} {unit}."
    if 0 < len(found.best) < found.matches:
        text += f" These are the first {len(found.best):,}; --limit sets how many."
    if not found.scored:
        text += " A record that is withheld or has an error never matches."
    if others := found.scored - found.comparable:
        text += (
            f" Left out: {others:,} for which an attribute of the search is unknown, "
            "or whose model lacks it."
        )
    if found.timeless:
        text += f" Left out: {found.timeless:,} that are not from a video, and have no time."
    if found.below_min_score:
        text += f" Left out: {found.below_min_score:,} with a lower score."
    if found.scored and not found.matches and len(query.conditions) > 1:
        alone = ", ".join(f"{name} {count:,}" for name, count in found.meeting.items())
        text += f" Each alone: {alone}."
    lines = [CUT_OFF, text] if found.cut_off else [text]
    if marked := ", ".join(name for name in names if name in (found.unreliable or ())):
        lines.append(f"The model marks {marked} as unreliable, so check the matches by eye.")
    return lines


def _log_summary(found: "Ranking[Any]", query: "Query") -> None:
    log("\n".join(summary(found, query, "scored records", query.asked)))
    for score, (source, when) in () if found.matches else found.nearest:
        log(f"Nearest, with a score of {score:.2f}: {source} {when}".rstrip())


def _print_paths(paths: list[str], end: str) -> None:
    from dropnet.search.sources import ADVICE, first_missing

    if split := next((path for path in paths if end in path), None):
        raise DropnetError(f"A pipe would take {split!r} for two paths. Add --null or --json.")
    if missing := first_missing(paths):
        log(f"Some files are not there, such as {missing}. {ADVICE}")
    print_bytes(os.fsencode(path + end) for path in paths)


def _print_records(blocks: "Iterable[Block]", query: "Query", limit: int | None) -> None:
    from dropnet.results import json_lines
    from dropnet.search.ranking import rank

    # A million records would fill the memory.
    with writing(gettempdir()), TemporaryFile() as waiting:

        def put_aside(block: "Block", rows: "Indices") -> Iterator[int]:
            for result in block.records(rows):
                yield waiting.tell()
                waiting.write(json_lines([result]))

        def line_at(offset: int) -> bytes:
            waiting.seek(offset)
            return waiting.readline()

        found = rank(blocks, query, put_aside, limit)
        waiting.flush()
        _log_summary(found, query)
        print_bytes(map(line_at, found.best))


def _print_table(found: "Ranking[Match]", folder: str) -> None:
    from dropnet.search.gallery import place_of
    from dropnet.search.sources import path_of

    shown = table("Image", "Tags", numbers=("Score",))
    for (result, *_), score in zip(found.best, found.scores, strict=True):
        name = f"{path_of(result.source, folder)} {place_of(result)}"
        shown.add_row(printable(name), printable(result.summary()), f"{score:.2f}")
    console().print(shown)


def _write_gallery(
    page: Path, name: str, query: "Query", found: "Ranking[Match]", folder: str
) -> None:
    from dropnet.search.gallery import write_gallery
    from dropnet.search.sources import ADVICE
    from dropnet.tagging.storage import is_url

    with progress_bar() as progress:
        failures = write_gallery(page, name, query, found, folder, progress)
    log(f"Next: open {page} in a browser.")
    if failures:
        advice = "" if is_url(failures[0]) else ADVICE
        log(f"Matches without a picture: {len(failures):,}, such as {failures[0]} {advice}")
        raise Exit(1)
