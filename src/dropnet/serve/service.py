"""The BentoML service, which `dropnet serve` and `bentoml serve` both run."""

# BentoML's service classes and decorators come without types.
# mypy: allow-untyped-decorators, allow-subclassing-any

import os
from functools import partial
from typing import Any, cast

import bentoml
import msgspec
import uvicorn.config
from bentoml._internal.utils.analytics import usage_stats
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Route

from dropnet.serve.access import AccessControl
from dropnet.serve.connection import LimitedConnection
from dropnet.serve.openapi import openapi_document
from dropnet.serve.pages import page_routes
from dropnet.serve.refusal import Refusal
from dropnet.serve.rest import RestInterface
from dropnet.serve.served_models import ServedModels, choose_rule
from dropnet.serve.settings import Settings
from dropnet.serve.uploads import Uploads

# The `bentoml` command has read this switch, and remembered it, before it imports a service.
os.environ["BENTOML_DO_NOT_TRACK"] = "true"
usage_stats.do_not_track.cache_clear()

_PROBES = ("/livez", "/readyz")
_CLIENT_SCHEMA = "/schema.json"


class Tagging:
    """Tells what a face or pedestrian crop shows."""

    settings: Settings
    models: ServedModels

    @bentoml.on_startup
    def start(self) -> None:
        self.models.batcher.start()

    @bentoml.on_shutdown
    def stop(self) -> None:
        self.models.batcher.stop()

    async def __is_alive__(self) -> bool:
        if not self.models.monitor.models_work():
            raise Refusal("model_failing", "A model keeps failing. The log has the cause.")
        return True

    __is_ready__ = __is_alive__

    @bentoml.api
    async def predict(
        self,
        model: str,
        images: list[str],
        thresholds: str = "f1",
        overrides: dict[str, float] | None = None,
        boxes: list[list[list[float]]] | None = None,
    ) -> dict[str, Any]:
        """Tags images, each an encoded file in base64."""
        # Strings, because BentoML's file and image types fetch any URL that a client names.
        tagger = self.models.find(model)
        rule = choose_rule(tagger, thresholds, overrides or {})
        uploads = Uploads(self.models.limits)
        await uploads.add_base64(images)
        uploads.add_boxes(boxes)
        prediction = await self.models.predict(tagger, rule, uploads.images)
        return cast(dict[str, Any], msgspec.to_builtins(prediction))


class TaggingService(bentoml.Service[Tagging]):
    def to_asgi(self, is_main: bool = True) -> Starlette:
        """Loads the models. BentoML keeps the life cycle, the probes and its client's schema."""
        settings = self.inner.settings
        self.inner.models = models = ServedModels(settings)
        refuse = models.monitor.refuse
        # Without `.local`, BentoML would send the call to this same route again.
        rest = RestInterface(
            models, lambda **call: bentoml.get_current_service().predict.local(**call)
        )
        pages = page_routes(openapi_document(models, needs_key=bool(settings.api_key)))
        public = {*_PROBES, *(route.path for route in pages)}

        app = cast(Starlette, super().to_asgi(is_main))
        kept = [
            route
            for route in app.routes
            if isinstance(route, Route) and route.path in (*_PROBES, _CLIENT_SCHEMA)
        ]
        app.router.routes = [*rest.routes(), *kept, *pages]
        app.router.redirect_slashes = False
        app.exception_handlers = dict(rest.error_handlers())
        # BentoML's own middleware makes a metric label of any path, and costs as much as a crop.
        app.user_middleware = [Middleware(AccessControl, settings, public, refuse)]
        # BentoML's worker starts uvicorn itself, and has no option for the protocol.
        connection = partial(LimitedConnection, settings.limits, refuse)
        cast(dict[str, Any], uvicorn.config.HTTP_PROTOCOLS)["auto"] = connection
        return app


def create_service(settings: Settings, image: bentoml.images.Image | None = None) -> TaggingService:
    """`image` says what a bento's container installs."""
    declare = bentoml.service(
        name="dropnet",
        service_class=TaggingService,
        image=image,
        workers=1,  # Its threads use every core, and one queue makes the fullest batches.
        http=cast(Any, {"host": "127.0.0.1"}),
        metrics={"enabled": False},
    )
    inner = type("Tagging", (Tagging,), {"settings": settings, "__doc__": Tagging.__doc__})
    return cast(TaggingService, declare(inner))
