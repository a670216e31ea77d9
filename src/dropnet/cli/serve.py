import os
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

from dropnet.cli.console import log
from dropnet.errors import DropnetError, needs_extra


def serve(
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            "-m",
            help="A shipped model or a folder. May be repeated. Default: the small shipped ones.",
        ),
    ] = None,
    host: Annotated[
        str, Option(help="Beyond loopback, the service needs a key in DROPNET_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 3000,
    device: Annotated[str | None, Option(help="auto (the default), cpu, cuda or tensorrt.")] = None,
    precision: Annotated[str | None, Option(help="auto (the default), fp32, fp16 or int8.")] = None,
    threads: Annotated[
        int | None, Option(min=1, help="Default: one more than the cores, up to 9.")
    ] = None,
    detect: Annotated[
        bool, Option("--detect", help="Load detectors, so that requests can ask for ?detect=true.")
    ] = False,
    detector: Annotated[
        list[str] | None,
        Option(
            help="An ONNX detector in place of a default one. Implies --detect. May be repeated."
        ),
    ] = None,
    subject: Annotated[
        str | None, Option(help="What to detect, person or face, if a model does not say.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        Option(help="Let pages of this origin call, like https://shop.example. May be repeated."),
    ] = None,
    no_request_log: Annotated[
        bool, Option("--no-request-log", help="Write no line of JSON for each request.")
    ] = False,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Answer anyone who can reach the address.")
    ] = False,
) -> None:
    """Serve models over REST, with a page to try them."""
    with needs_extra("serve"):
        from dropnet.serve.server import run_server
        from dropnet.serve.settings import Settings

    settings = Settings.read(
        os.environ,
        models=tuple(model) if model else None,
        device=device,
        precision=precision,
        threads=threads,
        detect=detect or None,
        detectors=tuple(detector) if detector else None,
        subject=subject,
        cors_origins=tuple(cors_origin) if cors_origin else None,
        request_log=False if no_request_log else None,
        no_api_key=no_api_key or None,
    )
    _check_temporary_folder()
    run_server(settings, host, port, log)


def _check_temporary_folder() -> None:
    """Fails early without a temporary folder: BentoML makes one after the port is open."""
    try:
        TemporaryDirectory().cleanup()
    except OSError as error:
        raise DropnetError(
            f"The service needs a temporary folder to start: {error.strerror}. Make room there "
            "or set TMPDIR, and repeat the command."
        ) from error
