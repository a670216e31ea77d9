from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dropnet.cli.console import console, log, printable, progress_bar, table


def audit(
    run: Annotated[Path, Argument(help="A run folder from dropnet train.")],
    out: Annotated[
        Path | None, Option(help="The folder for the list and the page.", show_default="RUN/audit")
    ] = None,
    limit: Annotated[int, Option(min=1, help="The most labels that the page shows.")] = 5000,
    data: Annotated[
        list[Path] | None,
        Option(help="The data's folder or label table, if it has moved. May be repeated."),
    ] = None,
) -> None:
    """Find the labels that are probably wrong, and write a page on which to correct them."""
    from dropnet.reports.audit import listing
    from dropnet.reports.audit.estimates import NOISE_TITLES

    out = out or run / "audit"
    with progress_bar() as progress:
        found = listing.audit(run, out, data or [], limit, progress)
    noise = table("Attribute", numbers=NOISE_TITLES)
    for name, estimate in found.by_attribute.items():
        noise.add_row(printable(name), *estimate.cells())
    noise.add_section()
    noise.add_row("All", *found.overall.cells())
    console().print(noise)

    listed, likely = found.disputed, found.overall.suspects
    others = "that it cannot judge yet" if found.too_early else "that are probably right"
    log(found.summary)
    log(
        f"{out / listing.SUSPECTS_FILE} lists the suspects, which are more likely wrong than "
        f"right: {likely:,}. After them come labels that the network contradicts but {others}: "
        f"{listed - likely:,}."
    )
    if not found.whole_table:
        log(
            "The run's label table was not found, so the page's table lacks its test part and its "
            "unused columns. To keep them, give that table with --data."
        )
    if listed > limit:
        log(f"The page holds the first {limit:,}. For all of them, add --limit {listed}.")
    if listed:
        log(f"Next: open {out / listing.REVIEW_FILE} in a browser.")
    if found.missing:
        log(
            f"Missing images: {len(found.missing):,}, such as {found.missing[0]}. They have no "
            f"thumbnail, and stay in the saved table. {listing.MOVED_ADVICE}"
        )
        raise Exit(1)
