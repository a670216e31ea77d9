from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dropnet.cli.console import log
from dropnet.errors import needs_extra


def export(
    run: Annotated[Path, Argument(help="A run folder from dropnet train.")],
    out: Annotated[Path, Option(help="The model folder to make. It must be new or empty.")],
) -> None:
    """Turn a run into a model folder, with each precision that passes parity."""
    with needs_extra("export"):
        from dropnet.export.job import export_run
    export_run(run, out, log)
    log(f"Next: dropnet tag IMAGES -m {out}")
