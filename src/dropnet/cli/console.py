"""What the commands show. Results go to standard output, and all else to standard error."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from dropnet.files import writing

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress
    from rich.table import Table


def printable(text: str) -> str:
    """Escapes control characters, so that a file's name cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def log(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_bytes(pieces: Iterable[bytes]) -> None:
    with writing("Standard output"):
        sys.stdout.buffer.writelines(pieces)
        sys.stdout.flush()


def print_json(document: object) -> None:
    """In UTF-8, whatever the locale's encoding is."""
    import msgspec

    print_bytes([msgspec.json.encode(document), b"\n"])


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    shown = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not shown.is_terminal:
        shown.width = 200
    return shown


def progress_bar() -> "Progress":
    from rich import progress

    shown = console(stderr=True)
    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=shown,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=120,
        disable=not shown.is_terminal,
    )


def table(*headers: str, numbers: tuple[str, ...] = ()) -> "Table":
    """Columns of text, then columns of numbers. Long cells wrap, and are never cut."""
    from rich import box
    from rich.table import Column, Table

    columns = [Column(header, overflow="fold") for header in headers]
    columns += [Column(header, justify="right", overflow="fold") for header in numbers]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
