from pathlib import Path
from typing import Annotated

from typer import Option

from dropnet.cli.console import log
from dropnet.cli.options import Model
from dropnet.cli.verified_model import verified_model
from dropnet.errors import DropnetError, needs_extra


def engine(
    model: Model,
    precision: Annotated[
        str, Option(help="auto, fp32, fp16 or int8. auto builds fp16 and int8, and times both.")
    ] = "auto",
    device: Annotated[
        str,
        Option(help="tensorrt, or cuda to check FP16 for ONNX Runtime. Add :N to choose a GPU."),
    ] = "tensorrt",
    crops: Annotated[
        list[Path] | None,
        Option(help="Your own crops, or a folder of them, to check on. Default: the examples."),
    ] = None,
    target: Annotated[
        str | None, Option(help="Build for another GPU, such as sm86, and leave it unverified.")
    ] = None,
    out: Annotated[Path | None, Option(help="Write the engine here, and FILE.json.")] = None,
    verify: Annotated[
        Path | None,
        Option(help="Check and cache this engine instead. It is code: name only one you trust."),
    ] = None,
) -> None:
    """Build a TensorRT engine, and check it on this GPU."""
    if verify and (target or out or precision != "auto"):
        raise DropnetError("--verify builds nothing, so leave out --target, --out and --precision.")
    from dropnet.runners import parse_device
    from dropnet.runners.tensorrt_library import tensorrt_extra

    kind, ordinal = parse_device(device)
    if kind not in ("tensorrt", "cuda"):
        raise DropnetError(f"Engines are for the devices tensorrt and cuda, not for {device}.")
    if kind == "cuda" and (target or out or verify or precision not in ("auto", "fp16")):
        raise DropnetError(
            "--device cuda only checks fp16 on this GPU, so leave out --target, --out, --verify "
            "and --precision."
        )
    with needs_extra("cuda" if kind == "cuda" else "tensorrt-rtx" if target else tensorrt_extra()):
        from dropnet.export.tensorrt.job import EngineJob
    job = EngineJob(verified_model(model), crops or (), log, ordinal)
    if target is not None:
        job.build_for(target, precision, out)
        log(f"It is unverified. On that GPU, run: dropnet engine -m {model} --verify FILE")
        return
    if verify:
        job.verify_file(verify)
    elif kind == "cuda":
        job.build_for_cuda()
    else:
        job.build_here(precision, out)
    log(f"Next: dropnet tag IMAGES -m {model}")
