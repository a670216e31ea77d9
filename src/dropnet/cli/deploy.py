from pathlib import Path
from typing import Annotated

from typer import Option

from dropnet.cli.console import log
from dropnet.cli.options import Model, Overrides, ThresholdSet
from dropnet.cli.verified_model import verified_model


def triton(
    model: Model,
    out: Annotated[Path, Option(help="The model repository to make, or to add the model to.")],
    engine: Annotated[
        Path | None, Option(help="From dropnet engine --out. Default: serve the ONNX file.")
    ] = None,
) -> None:
    """Write a model for NVIDIA's Triton Inference Server."""
    from dropnet.export.deploy.triton import write_triton_models

    folders = write_triton_models(verified_model(model), out, engine)
    log(f"Wrote {', '.join(map(str, folders))}.")
    log(f"Next: tritonserver --model-repository {out.resolve()}")


def deepstream(
    model: Model,
    engine: Annotated[Path, Option(help="From dropnet engine --out.")],
    class_id: Annotated[int, Option(min=0, help="Your detector's class for people, or for faces.")],
    out: Annotated[Path, Option(help="The folder to make. It must be new or empty.")],
    thresholds: ThresholdSet = "f1",
    threshold: Overrides = None,
    all_tags: Annotated[
        bool, Option("--all-tags", help="Also tag the subjective and unusable attributes.")
    ] = False,
    unknown: Annotated[
        bool, Option("--unknown", help="Also label the attributes that a box cannot show.")
    ] = False,
    unique_id: Annotated[int, Option(min=2, help="Its gie-unique-id. The detector's is 1.")] = 2,
) -> None:
    """Write a secondary classifier for NVIDIA's DeepStream."""
    from dropnet.export.deploy.deepstream import write_deepstream_classifier
    from dropnet.model.thresholds import DecisionRule, parse_overrides

    folder = verified_model(model)
    rule = DecisionRule.choose(
        folder.spec, thresholds, parse_overrides(threshold or ()), all_tags=all_tags
    )
    write_deepstream_classifier(
        folder, out, engine, rule, class_id=class_id, unique_id=unique_id, unknown=unknown
    )
    log(f"Next: make -C {out}, and give nvinfer the config {out / 'nvinfer.txt'}")
