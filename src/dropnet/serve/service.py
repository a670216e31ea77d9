"""The BentoML service, which `dropnet serve` and `bentoml serve` both run."""

# BentoML's service classes and decorators come without types.
# mypy: allow-untyped-decorators, allow-subclassing-any

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, cast

import bentoml
import msgspec
from starlette.requests import ClientDisconnect
from uvicorn.config import HTTP_PROTOCOLS

from dropnet.serve.access import PROBES, AccessControl, ErrorResponses
from dropnet.serve.connection import DecliningConnection
from dropnet.serve.log_stream import queue_the_logs
from dropnet.serve.models import ServedModels, loading_problem
from dropnet.serve.request_log import CLIENT_GONE, REQUEST_ID, RequestLog, note_error
from dropnet.serve.routes import ClientCallLimits, create_app, while_wanted
from dropnet.serve.schemas import ApiError
from dropnet.serve.settings import Settings
from dropnet.serve.uploads import Uploads

_BENTOML_TIMEOUT = 60  # seconds, its default
_USAGE_REPORTS_WERE_ON = "BENTOML_DO_NOT_TRACK" not in os.environ
os.environ.setdefault("BENTOML_DO_NOT_TRACK", "true")


class _UnreportedService(bentoml.Service[Any]):
    """Starts `bentoml build` or `serve` again, since it read its switch before it imported us."""

    def inject_config(self) -> None:
        # Both commands call this right after the import, back in the folder where they began.
        program = Path(sys.argv[0])
        if _USAGE_REPORTS_WERE_ON and "bentoml" in (program.stem, program.parent.name):
            command = [sys.executable, *sys.orig_argv[1:]]
            if os.name == "posix":
                os.execv(sys.executable, command)
            os._exit(subprocess.call(command))  # An ordinary exit would be reported.
        super().inject_config()


class Tagging:
    """Tells what a face or pedestrian crop shows."""

    def __init__(self, models: ServedModels) -> None:
        self.models = models

    @bentoml.on_startup
    def start(self) -> None:
        self.models.batcher.start()

    @bentoml.on_shutdown
    def stop(self) -> None:
        self.models.batcher.stop()

    async def __is_alive__(self) -> bool:
        return self.models.healthy()

    __is_ready__ = __is_alive__

    @bentoml.api
    async def predict(
        self,
        ctx: bentoml.Context,
        model: str,
        images: list[str],
        thresholds: str = "f1",
        overrides: dict[str, float] | None = None,
        boxes: list[list[list[float]]] | None = None,
        box_ids: list[list[Any]] | None = None,
        all_tags: bool = False,
        attributes: list[str] | None = None,
        detect: bool = False,
        min_confidence: float | None = None,
    ) -> dict[str, Any]:
        """Tags images, each an encoded file in base64."""
        # Strings, because BentoML's file and image types fetch any URL that a client names.
        try:
            chosen = self.models.find(model)
            scenes = chosen.scenes_for(detect, min_confidence)
            rule = chosen.rule(thresholds, overrides or {}, all_tags, attributes)
            uploads = Uploads(self.models.limits)
            await uploads.add_base64(images)
            uploads.add_boxes(boxes, box_ids)
            work = self.models.predict(chosen, rule, uploads.images, scenes)
            answer: object = await while_wanted(ctx.request, work, self.models.limits)
        except ApiError as error:
            note_error(error)
            ctx.response.status_code, answer = error.status, error.body
            ctx.response.headers.update(error.headers)
        except ClientDisconnect:
            ctx.response.status_code, answer = CLIENT_GONE, {}
        return cast(dict[str, Any], msgspec.to_builtins(answer))


def create_service(
    settings: Settings,
    base: type[Tagging] = Tagging,
    *,
    models: ServedModels | None = None,
    **options: Any,
) -> bentoml.Service[Tagging]:
    """Declares the service. Each worker loads its own `models`, unless they are given.

    `base` may be a subclass with more `@bentoml.api` methods. `options` go to `@bentoml.service`,
    and each replaces our default of the same name.
    """
    app, public_paths = create_app(_running_models, needs_key=bool(settings.api_keys))
    folder = Path.cwd()  # BentoML imports a service in the folder in which its workers will run.
    if bentoml.server_context.worker_index:  # BentoML is about to start uvicorn in this process.
        HTTP_PROTOCOLS["auto"] = f"{DecliningConnection.__module__}:DecliningConnection"
        queue_the_logs()

    @bentoml.service(**_default_options(settings) | options)
    @bentoml.asgi_app(app, path="/")
    class Dropnet(base):  # type: ignore[misc, valid-type]
        __doc__ = base.__doc__ or Tagging.__doc__

        def __init__(self) -> None:
            super().__init__(models or ServedModels(settings))

        @bentoml.on_deployment
        def before_workers() -> None:
            _exit_unless_models_load(settings, folder)

    service = cast(bentoml.Service[Tagging], Dropnet)
    add = service.add_asgi_middleware  # The first is the outermost.
    add(RequestLog, metrics=lambda: _running_models().metrics, log=settings.request_log)
    add(ErrorResponses)
    add(AccessControl, settings=settings, public_paths={*PROBES, *public_paths})
    add(ClientCallLimits, models=_running_models)
    return service


def _running_models() -> ServedModels:
    return cast(Tagging, bentoml.get_current_service()).models


def _default_options(settings: Settings) -> dict[str, Any]:
    """Our settings in BentoML's terms. What they leave open, BentoML's own settings decide."""
    options: dict[str, Any] = {
        "name": "dropnet",
        "service_class": _UnreportedService,
        "http": {},
        "metrics": {"enabled": False},  # It would make a label of every path that is asked for.
        "logging": {"access": {"enabled": False}},  # RequestLog writes JSON in its place.
    }
    if "BENTOML_CONTAINERIZED" not in os.environ:
        options["http"]["host"] = "127.0.0.1"
    if settings.cors_origins:
        options["http"]["cors"] = {
            "enabled": True,
            "access_control_allow_origins": list(settings.cors_origins),
            "access_control_allow_methods": ["GET", "POST"],
            "access_control_allow_headers": ["Authorization", REQUEST_ID, "traceparent"],
            "access_control_expose_headers": [REQUEST_ID, "Retry-After"],
        }
    if settings.limits.deadline >= _BENTOML_TIMEOUT:  # Ours comes first, and has our error body.
        options["traffic"] = {"timeout": settings.limits.deadline + 5}
    if settings.trace_rate is not None:
        options["tracing"] = {
            "exporter_type": "otlp",
            "otlp": {"protocol": "http"},  # The exporter reads OpenTelemetry's variables itself.
            "sample_rate": settings.trace_rate,
            "excluded_urls": [f"{path}$" for path in (*PROBES, "/metrics")],
        }
    elif not any(name.startswith("BENTOML_CONFIG") for name in os.environ):
        # BentoML records spans even if nothing exports them, which costs as much as a crop.
        options["tracing"] = {"excluded_urls": ["."]}
    return {name: value for name, value in options.items() if value}


def _exit_unless_models_load(settings: Settings, folder: Path) -> None:
    """Stops `bentoml serve`, which would start a failing worker again for ever."""
    # In a process of its own, so that this one keeps no model and no GPU memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.chdir, (folder,)) as pool:
        problem = pool.submit(loading_problem, settings).result()
    if problem:
        print(f"dropnet cannot serve: {problem}", file=sys.stderr)
        sys.exit(2)
