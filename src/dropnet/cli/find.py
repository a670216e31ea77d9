import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from dropnet.cli.console import console, log, print_bytes, printable, progress_bar, table
from dropnet.errors import DropnetError
from dropnet.files import unfinished_mark, writing

if TYPE_CHECKING:
    from dropnet.arrays import Indices
    from dropnet.results import Result
    from dropnet.search.block import Block
    from dropnet.search.ranking import Query, Ranking

_TABLE_ROWS = 20
_GALLERY_CARDS = 1000


def find(
    results: Annotated[Path, Argument(help="A result file from dropnet tag.")],
    attributes: Annotated[
        list[str] | None, Argument(help="The tags that a match has. With none, all match.")
    ] = None,
    without: Annotated[
        list[str] | None, Option("--not", help="A tag that a match lacks. May be repeated.")
    ] = None,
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
    start: Annotated[
        Path | None,
        Option("--from", exists=True, file_okay=False, help="The folder in which tag ran."),
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print whole records, with their boxes and tracks.")
    ] = False,
    null: Annotated[
        bool, Option("--null", "-0", help="End each path with a zero byte, for xargs -0.")
    ] = False,
) -> None:
    """Search a result file: the surest matches first, as paths or as a gallery page."""
    from dropnet.search.ranking import query_of, rank
    from dropnet.search.reading import read_blocks
    from dropnet.search.sources import find_start, path_of

    if bool(output) + as_json + null > 1:
        raise DropnetError("Choose one of --output, --json and --null.")
    if output:
        from dropnet.search.gallery import check_replaceable

        check_replaceable(output)
    query = query_of(attributes or (), without or ())
    if unfinished_mark(results).exists():
        log(f"{results} is not finished. Wait for dropnet tag, or repeat its command.")
    blocks = read_blocks(results, list(query))

    def start_of(sources: Iterable[str]) -> str:
        return str(start) if start else find_start(results, sources)

    if as_json:
        _print_records(blocks, query, limit)
    elif output or (sys.stdout.isatty() and not null):
        limit = limit or (_GALLERY_CARDS if output else _TABLE_ROWS)
        found = rank(blocks, query, lambda block, rows: block.records(rows), limit)
        folder = start_of(result.source for result in found.best)
        _log_summary(found, query)
        if output:
            _write_gallery(output, results.name, query, found, folder)
        elif found.best:
            _print_table(found, folder)
    else:
        named = rank(blocks, query, lambda block, rows: block.sources(rows), limit)
        sources = dict.fromkeys(named.best)
        folder = start_of(sources)
        _log_summary(named, query)
        if len(sources) < len(named.best):
            log("Each file is named once. For its boxes or tracks, add --json or -o FILE.html.")
        _print_paths([path_of(source, folder) for source in sources], "\0" if null else "\n")


def _log_summary(found: "Ranking[Any]", query: "Query") -> None:
    from dropnet.search.ranking import conditions

    if found.cut_off:
        log("The last record is cut off and left out. To finish the job, repeat its dropnet tag.")
    asked = f" for {', '.join(conditions(query))}" if query else ""
    summary = f"Matches{asked}: {found.matches:,} of {found.judged:,} judged records."
    if len(found.best) < found.matches:
        summary += f" These are the first {len(found.best):,}; --limit sets how many."
    if not found.judged:
        summary += " A record that is withheld or has an error never matches."
    if found.judged and not found.matches and len(query) > 1:
        alone = ", ".join(f"{name} {count:,}" for name, count in found.meeting.items())
        summary += f" Each alone: {alone}."
    log(summary)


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


def _print_table(found: "Ranking[Result]", folder: str) -> None:
    from dropnet.search.gallery import place_of
    from dropnet.search.sources import path_of

    shown = table("Image", "Tags", numbers=("Score",))
    for result, score in zip(found.best, found.scores, strict=True):
        name = f"{path_of(result.source, folder)} {place_of(result)}"
        shown.add_row(printable(name), printable(result.summary()), f"{score:.2f}")
    console().print(shown)


def _write_gallery(
    page: Path, name: str, query: "Query", found: "Ranking[Result]", folder: str
) -> None:
    from dropnet.search.gallery import write_gallery
    from dropnet.search.sources import ADVICE

    with progress_bar() as progress:
        failures = write_gallery(page, name, query, found, folder, progress)
    log(f"Next: open {page} in a browser.")
    if failures:
        log(f"Matches without a picture: {len(failures):,}, such as {failures[0]} {ADVICE}")
        raise Exit(1)
