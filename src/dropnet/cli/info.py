from typing import Annotated

from typer import Argument, Option

from dropnet.cli.console import console, print_json, printable, table
from dropnet.cli.options import AsJson
from dropnet.cli.verified_model import verify


def info(
    models: Annotated[
        list[str] | None, Argument(help="Shipped names or model folders. Default: all shipped.")
    ] = None,
    model: Annotated[list[str] | None, Option("--model", "-m", help="The same.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's attributes, thresholds, marks, files and terms."""
    from dropnet.model.shipped_files import shipped_models
    from dropnet.model.spec import MARK_MEANINGS, THRESHOLD_SETS
    from dropnet.model_folder import ModelFolder

    for name in [*(models or ()), *(model or ())] or shipped_models(large=True):
        if not (folder := ModelFolder.open(name)).lacks_tower:
            verify(folder)
        spec = folder.spec
        if as_json:
            print_json(spec)
            continue
        shown, trained = console(), spec.provenance
        lines = [
            f"{folder.name} ({folder.path})",
            spec.terms_in_brief(),
            *(["Its first use downloads SigLIP 2, which is 1.5 GB."] if folder.lacks_tower else []),
            f"Hash: {folder.model_hash}",
            f"Input: {spec.input_size.height} high, {spec.input_size.width} wide"
            + (", with padding cut off" if spec.trim_padding else ""),
            f"Subject: {spec.subject or 'not stated'}",
            f"Other pictures: {spec.on_other_pictures()}",
            f"Network: {trained.backbone}, {trained.loss} loss"
            + (f", {trained.epochs} epochs" if trained.epochs else ""),
            *([f"Fine-tuned from {trained.started_from}"] if trained.started_from else []),
            *([f"Distilled from {trained.teacher}"] if trained.teacher else []),
            *(f"Recalibrated {step.summary()}" for step in spec.recalibrations),
            *(f"Extended {step.summary()}" for step in spec.extensions),
            *(f"Target of {key} under f1: {aim.summary()}" for key, aim in spec.targets.items()),
            *(
                f"Data: {source.name} ({source.credit})"
                + (f", model-labelled by {source.labelled_by}" if source.labelled_by else "")
                for source in trained.data
            ),
            f"Terms: {spec.terms}",
            *(f"Parity of {key}: {parity.summary()}" for key, parity in spec.parity.items()),
        ]
        shown.print(printable("\n".join(lines)))
        groups = {member: group for group, members in spec.groups.items() for member in members}
        attributes = table("Attribute", "Group", "Marks", numbers=THRESHOLD_SETS)
        for attribute in spec.attributes:
            values = (f"{spec.thresholds[key][attribute]:.3f}" for key in THRESHOLD_SETS)
            group, marks = groups.get(attribute, ""), ", ".join(spec.marks.get(attribute, ()))
            attributes.add_row(printable(attribute), printable(group), marks, *values)
        shown.print(attributes)
        for mark, meaning in MARK_MEANINGS.items():
            if spec.marked(mark):
                shown.print(f"{mark}: {meaning}.")
        if spec.marked("subjective") or spec.marked("unusable"):
            shown.print(
                "Tags leave out subjective and unusable attributes, unless you give --all-tags."
            )
        for when, names in spec.when_unknown().items():
            shown.print(printable(f"{when}, these are unknown: {', '.join(names)}."))
