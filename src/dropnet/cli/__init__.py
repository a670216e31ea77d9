"""The `dropnet` command. Each subcommand imports what is heavy when it runs."""

import atexit
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from dropnet import __version__
from dropnet.cli.audit import audit
from dropnet.cli.bench import bench
from dropnet.cli.calibrate import calibrate
from dropnet.cli.console import log
from dropnet.cli.convert import convert
from dropnet.cli.count import count
from dropnet.cli.deploy import deepstream, triton
from dropnet.cli.engine import engine
from dropnet.cli.evaluate import evaluate
from dropnet.cli.export import export
from dropnet.cli.extend import extend
from dropnet.cli.find import find
from dropnet.cli.info import info
from dropnet.cli.label import label
from dropnet.cli.options import Commands, StrictCommand
from dropnet.cli.serve import serve
from dropnet.cli.tag import tag
from dropnet.cli.train import train
from dropnet.errors import CheckFailed, DropnetError
from dropnet.files import NO_ROOM, PARTIAL_SUFFIX
from dropnet.scenes.addresses import without_passwords

app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Use a model": [tag, find, count, convert, serve, info],
    "Make or adapt a model": [label, extend, calibrate, train, audit, export],
    "Deploy": [engine, triton, deepstream],
    "Measure": [evaluate, bench],
}
for heading, commands in _COMMANDS.items():
    for command in commands:
        name = "eval" if command is evaluate else None
        app.command(name, cls=StrictCommand, rich_help_panel=heading)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dropnet {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Tells what a face or pedestrian crop shows."""


def _start_tagging_quickly() -> None:
    """Imports the tagger out of the garbage collector's sight, which saves a tenth of a start."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads spin as they start.
    gc.disable()
    importlib.import_module("dropnet.tagger")
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)


def main() -> None:
    """Exits with 0 if all is done, 1 if an input or a check failed, 2 if it cannot go on."""
    # What matters about a damaged or huge image is in its error record.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit its encoding.
    if sys.argv[1:2] == ["tag"]:
        _start_tagging_quickly()
    try:
        app(prog_name="dropnet")
    except DropnetError as error:
        _stop(str(error), 1 if isinstance(error, CheckFailed) else 2)
    except OSError as error:
        _stop(_explained(error), 2)
    except ModuleNotFoundError as error:
        if error.name != "pyarrow":
            raise
        _stop("This needs pyarrow. Install it, or build the image with --build-arg PARQUET=1.", 2)


def _explained(error: OSError) -> str:
    cause, disks = error.strerror or str(error), "for the output and in the temporary folder"
    if error.filename:
        path = Path(os.fsdecode(error.filename).replace(PARTIAL_SUFFIX, ""))
        cause, disks = f"{path}: {cause}", "on its disk"
    advice = f". Make room {disks}, and repeat the command." if error.errno in NO_ROOM else ""
    return cause + advice


def _stop(message: str, status: int) -> NoReturn:
    """Keeps its status also if the log or the results go to a full disk."""
    with suppress(OSError):
        log(f"Error: {without_passwords(message, sys.argv[1:])}")
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError):
                stream.close()  # Python would try again as it exits, and change the status.
    sys.exit(status)
