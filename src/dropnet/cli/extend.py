from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from dropnet.cli.console import console, log, printable, progress_bar
from dropnet.cli.options import Model
from dropnet.cli.verified_model import verified_model
from dropnet.errors import needs_extra


def extend(
    model: Model,
    data: Annotated[
        list[Path], Option(help="A label table with the new attributes. May be repeated.")
    ],
    out: Annotated[Path, Option(help="The model folder to make. It must be new or empty.")],
    prior: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]VALUE",
            help="How common a new attribute really is, like hi_vis=2%. Give it if you searched "
            "for examples. Default: as common as in the table. May be repeated.",
        ),
    ] = None,
) -> None:
    """Add your own attributes to a model, in seconds. Its old scores stay as they are."""
    with needs_extra("extend"):
        from dropnet.export.extend.job import extend_model
    from dropnet.scoring.verdicts import verdict_lines

    with progress_bar() as progress:
        extended = extend_model(verified_model(model), data, out, progress, log, prior or ())
    lines = verdict_lines(extended.verdicts)
    if extended.model_labelled:
        lines.append("The labels are model-labelled, so this is agreement with them, not accuracy.")
    console().print(printable("\n".join(lines)), soft_wrap=True)
    if hidden := [verdict.attribute for verdict in extended.verdicts if verdict.unusable]:
        log(f"Tags leave these out, unless --all-tags asks for them: {', '.join(hidden)}")
    if extended.assumed_priors:
        shares = ", ".join(f"{name}={share:.1%}" for name, share in extended.assumed_priors.items())
        log(f"The scores assume the table's shares: {shares}. If yours differ, give --prior.")
    if any(verdict.kind != "usable" for verdict in extended.verdicts):
        log(
            "More positive labels help most. If you search for them, give their real share with "
            "--prior."
        )
        if extended.spec.weights:
            log(f"With thousands, try: dropnet train --from {model}")
    log(f"Next: dropnet tag IMAGES -m {out}")
    if extended.missing_images:
        raise Exit(1)
