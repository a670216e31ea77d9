from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dropnet.cli import find
from dropnet.cli.console import console, log, printable, table
from dropnet.errors import DropnetError

if TYPE_CHECKING:
    from dropnet.search.counting import Counts


def count(
    results: find.Results,
    attributes: find.Attributes = None,
    without: find.Without = None,
    every: Annotated[
        str | None, Option(metavar="DURATION", help="Also count each interval: 30s, 15m, 1h, 1d.")
    ] = None,
    min_score: find.MinScore = None,
    after: find.After = None,
    before: find.Before = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a .csv file, or an .html page.")
    ] = None,
) -> None:
    """Count people by attribute: in all, and for each interval, line and direction.

    Example: dropnet count tracks.jsonl backpack --every 15m -o counts.html
    """
    from dropnet.search.converting import write_new
    from dropnet.search.counting import Counts, parse_duration
    from dropnet.search.people import people_in
    from dropnet.search.query import Query, parse_time
    from dropnet.search.ranking import Ranking, matches_of
    from dropnet.search.reading import Records, read_blocks
    from dropnet.tagging.journal import read_lines

    suffix = output and output.suffix.lower()
    if suffix not in (None, ".csv", ".html"):
        raise DropnetError(f"{output} must end in .csv or .html.")
    conditions = find.read_conditions(results, attributes, without)
    query = Query(conditions, min_score, parse_time(after), parse_time(before))
    counts = Counts(query, None if every is None else parse_duration(every), read_lines(results))
    find.note_if_unfinished(results)
    records, found = Records(read_blocks(results, list(query.asked))), Ranking[None]()
    for block in people_in(records, list(query.asked)):
        for person in block.records(matches_of(block, query, found)[0]):
            counts.add(person)
    if every and found.matches and not any(group.interval for group in counts.rows()):
        raise DropnetError(f"--every needs times, and {results} has no records of a video.")
    notes = find.summary(found, query, "people", counts.attributes())
    if records.unscored:
        notes.append(f"Withheld or failed records, which are not counted: {records.unscored:,}.")
    log("\n".join(notes))
    if output:
        write_new(output, counts.csv() if suffix == ".csv" else counts.page(results.name, notes))
        log(f"Wrote {output}.")
    elif found.matches:
        _print_tables(counts)


def _print_tables(counts: "Counts") -> None:
    names, rows = counts.attributes(), counts.rows()
    shown = table("Attribute", numbers=("Yes", "No", "Unknown"))
    for name in names:
        shown.add_row(printable(name), *(f"{number:,}" for number in counts.total.of(name)))
    console().print(shown)
    if len(rows) > 1:
        shown = table("Source", "Line", "From", "Attributes", numbers=("People", "Crossings"))
        for (source, line, direction, interval), row in list(rows.items())[1:]:
            each = ((name, *row.of(name)) for name in names)
            has = (f"{n} {yes}" + f" ({u} unknown)" * bool(u) for n, yes, _, u in each if yes)
            texts = map(printable, (source, f"{line} {direction}", interval, ", ".join(has)))
            shown.add_row(*texts, f"{row.people:,}", f"{row.crossings:,}" if line else "")
        console().print(shown)
