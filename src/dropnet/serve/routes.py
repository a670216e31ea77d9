"""The REST interface and the page, as the ASGI app that the BentoML service mounts."""

import asyncio
from collections.abc import Callable, Coroutine
from importlib.resources import files
from pathlib import PurePosixPath
from typing import Any, TypeVar

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders, QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dropnet.errors import DropnetError, unknown_name
from dropnet.model.shipped_files import EXAMPLES
from dropnet.model.thresholds import parse_attributes, parse_overrides
from dropnet.serve.models import ServedModels
from dropnet.serve.openapi import openapi_document
from dropnet.serve.request_log import CLIENT_GONE, current_request, error_response
from dropnet.serve.schemas import ApiError, ClientCall, JsonResponse, Models, internal_error
from dropnet.serve.settings import Limits

Answer = TypeVar("Answer")

CLIENT_ROUTE = "/predict"
# BentoML serves these for its own page, and /docs uses them too.
SWAGGER_PATHS = ("/static_content/swagger-ui.css", "/static_content/swagger-ui-bundle.js")
_OPTIONS = (
    *("thresholds", "threshold", "all_tags", "attributes"),
    *("detect", "min_confidence", "box", "box_id"),
)
_EXAMPLE_FOLDERS = {"person": "people", "face": "faces"}
_MEDIA_TYPES = {
    "": "text/html",
    ".css": "text/css",
    ".jpg": "image/jpeg",
    ".js": "text/javascript",
    ".json": "application/json",
}
_PAGE_HEADERS = {
    # Swagger UI sets styles on its elements.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; style-src 'self' 'unsafe-inline'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}


def create_app(models: Callable[[], ServedModels], needs_key: bool) -> tuple[Starlette, set[str]]:
    """Returns the app, and those of its paths that need no key."""

    async def predict(request: Request) -> Response:
        served, query = models(), request.query_params
        try:
            for name in query:
                if name not in _OPTIONS:
                    raise unknown_name("option", name, _OPTIONS)
            detect, all_tags = (_single(query, n, bool, False) for n in ("detect", "all_tags"))
            model = served.find(request.path_params["name"])
            scenes = model.scenes_for(detect, _single(query, "min_confidence", float, None))
            overrides = parse_overrides(query.getlist("threshold"))
            named = query.getlist("attributes")
            chosen = parse_attributes(named, model.info.attributes) if named else None
            rule = model.rule(_single(query, "thresholds", str, "f1"), overrides, all_tags, chosen)
        except DropnetError as error:
            raise ApiError("invalid_option", str(error)) from None
        boxes = list(map(_corners, query.getlist("box")))
        served.batcher.check_capacity()
        with served.bodies.body_of(request) as body:
            uploads = await body.images(boxes, query.getlist("box_id"))
            work = served.predict(model, rule, uploads, scenes)
            return JsonResponse(await while_wanted(request, work, served.limits))

    async def preview(request: Request) -> Response:
        served = models()
        served.batcher.check_capacity()
        with served.bodies.body_of(request) as body:
            work = served.preview(await body.images([], []))
            return JsonResponse(await while_wanted(request, work, served.limits))

    async def one_model(request: Request) -> Response:
        return JsonResponse(models().find(request.path_params["name"]).info)

    async def all_models(_: Request) -> Response:
        return JsonResponse(Models([model.info for model in models().by_name.values()]))

    def metrics(_: Request) -> Response:
        return Response(models().metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def openapi(_: Request) -> Response:
        return JsonResponse(openapi_document(list(models().by_name), models().limits, needs_key))

    public = [Route("/openapi.json", openapi), *_page_routes()]
    guarded = [
        Route("/v1/models/{name}/predict", predict, methods=["POST"]),
        Route("/v1/models/{name}", one_model),
        Route("/v1/models", all_models),
        Route("/v1/preview", preview, methods=["POST"]),
        Route("/metrics", metrics),
    ]
    handlers: dict[Any, Any] = {
        ApiError: _answer_error,
        ClientDisconnect: _answer_nobody,
        Exception: _answer_fault,
    }
    app = Starlette(routes=[*guarded, *public], exception_handlers=handlers)
    return app, {*SWAGGER_PATHS, *(route.path for route in public)}


class ClientCallLimits:
    """ASGI middleware that holds the route of BentoML's client to the service's limits.

    BentoML's own reader has no limits, writes uploads to files, and logs the values that it
    rejects. So it gets a body only once that is known to be sound JSON of a bounded size.
    """

    def __init__(self, app: ASGIApp, models: Callable[[], ServedModels]) -> None:
        self._app = app
        self._models = models

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope.get("method"), scope.get("path")) != ("POST", CLIENT_ROUTE):
            return await self._app(scope, receive, send)
        served, request = self._models(), Request(scope, receive)
        if request.query_params:
            raise ApiError("invalid_option", "This route takes its options in the JSON body.")
        served.batcher.check_capacity()
        # Each attribute may be named twice: in `overrides`, and in `attributes`.
        names = 2 * max(len(model.info.attributes) for model in served.by_name.values())
        with served.bodies.body_of(request) as body:
            unread = [msgspec.json.encode(await body.json(ClientCall, other_strings=names))]

            async def replay() -> Message:
                return {"type": "http.request", "body": unread.pop()} if unread else await receive()

            MutableHeaders(scope=scope)["Content-Type"] = "application/json"
            await self._app(scope, replay, send)


async def while_wanted(
    request: Request, work: Coroutine[Any, Any, Answer], limits: Limits
) -> Answer:
    """Awaits the work, and stops it if its client hangs up or the request's time runs out."""
    working = asyncio.create_task(work)

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    watching = asyncio.create_task(wait_for_disconnect())
    left = limits.deadline - current_request.get().age()
    try:
        await asyncio.wait([working, watching], timeout=left, return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        if watching.done():
            raise ClientDisconnect
        message = f"The results were not ready in {limits.deadline:g} seconds. Try again, or split"
        raise ApiError("busy", f"{message} the request.")
    finally:
        watching.cancel()
        working.cancel()


async def _answer_error(_: Request, error: Any) -> Response:
    return error_response(error)


async def _answer_nobody(_: Request, error: Exception) -> Response:
    error.__traceback__ = None  # Its frames hold the request's images.
    return Response(status_code=CLIENT_GONE)


async def _answer_fault(*_: object) -> Response:
    return error_response(internal_error())


def _single(query: QueryParams, name: str, kind: type, default: object) -> Any:
    if len(set(query.getlist(name))) > 1:
        raise DropnetError(f"The option {name} is given twice, with different values.")
    try:
        return msgspec.convert(query[name], kind, strict=False) if name in query else default
    except msgspec.ValidationError:
        expected = "true or false" if kind is bool else "a number like 0.3"
        raise DropnetError(f"The option {name} is {expected}, not {query[name]!r}.") from None


def _corners(text: str) -> list[float]:
    try:
        x1, y1, x2, y2 = map(float, text.split(","))
    except ValueError:
        message = f"Write a box as x1,y1,x2,y2, like 10,20,74,148, not {text!r}."
        raise ApiError("invalid_boxes", message) from None
    return [x1, y1, x2, y2]


def _page_routes() -> list[Route]:
    """A route for each file of the page. They are listed and read once, at the start."""
    static = files("dropnet.serve") / "static"
    examples = {
        subject: {f"examples/{f.name}": f for f in sorted(EXAMPLES.glob(f"{folder}/*.jpg"))}
        for subject, folder in _EXAMPLE_FOLDERS.items()
    }
    sources = {
        "": static / "index.html",
        "docs": static / "docs.html",
        **{f"static/{f.name}": f for f in static.iterdir() if f.name.endswith((".css", ".js"))},
        **{path: file for group in examples.values() for path, file in group.items()},
    }
    contents = {path: file.read_bytes() for path, file in sources.items()}
    contents["examples.json"] = msgspec.json.encode({s: list(g) for s, g in examples.items()})

    def route(path: str) -> Route:
        async def serve_file(_: Request) -> Response:
            media_type = _MEDIA_TYPES[PurePosixPath(path).suffix]
            return Response(contents[path], 200, _PAGE_HEADERS, media_type)

        return Route(f"/{path}", serve_file)

    return list(map(route, contents))
