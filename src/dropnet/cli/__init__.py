"""The `dropnet` command. Each subcommand imports what is heavy when it runs."""

import atexit
import gc
import importlib
import os
import sys
import warnings
from typing import Annotated

import typer

from dropnet import __version__
from dropnet.cli.audit import audit
from dropnet.cli.bench import bench
from dropnet.cli.calibrate import calibrate
from dropnet.cli.console import log
from dropnet.cli.deploy import deepstream, triton
from dropnet.cli.engine import engine
from dropnet.cli.evaluate import evaluate
from dropnet.cli.export import export
from dropnet.cli.find import find
from dropnet.cli.info import info
from dropnet.cli.serve import serve
from dropnet.cli.tag import tag
from dropnet.cli.train import train
from dropnet.errors import CheckFailed, DropnetError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(tag)
app.command()(find)
app.command()(serve)
app.command()(train)
app.command()(audit)
app.command()(export)
app.command()(calibrate)
app.command()(engine)
app.command()(triton)
app.command()(deepstream)
app.command("eval")(evaluate)
app.command()(bench)
app.command()(info)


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
    """Keeps the garbage collector from going over the libraries, which stay until the end."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads spin as they start.
    gc.disable()
    importlib.import_module("dropnet.tagger")
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)


def main() -> None:
    """Exits with 0 if all is done, 1 if an input or a check failed, 2 if it could not start."""
    # What matters about a damaged or huge image is in its error record.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    if sys.argv[1:2] == ["tag"]:
        _start_tagging_quickly()
    try:
        app(prog_name="dropnet")
    except DropnetError as error:
        log(f"Error: {error}")
        sys.exit(1 if isinstance(error, CheckFailed) else 2)
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        log(f"Error: {where}{error.strerror or error}")
        sys.exit(2)
