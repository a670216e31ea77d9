"""The REST interface."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from dropnet.errors import DropnetError, unknown_name
from dropnet.serve.body import BodyRoom
from dropnet.serve.documents import ClientCall, DocumentResponse, Models
from dropnet.serve.refusal import Refusal
from dropnet.serve.served_models import ServedModels, choose_rule, describe
from dropnet.tagger import Tagger
from dropnet.thresholds import DecisionRule, parse_overrides

Answer = TypeVar("Answer")
ClientMethod = Callable[..., Coroutine[Any, Any, dict[str, Any]]]

_OPTIONS = ("thresholds", "threshold", "box")


class RestInterface:
    """`client_method` is the service's `predict`, which BentoML's Python client calls."""

    def __init__(self, models: ServedModels, client_method: ClientMethod) -> None:
        self._models = models
        self._client_method = client_method
        self._room = BodyRoom(models.limits)

    def routes(self) -> list[Route]:
        return [
            Route("/v1/models/{name}/predict", self._predict, methods=["POST"]),
            Route("/v1/models/{name}", self._one_model),
            Route("/v1/models", self._all_models),
            Route("/predict", self._client_call, methods=["POST"]),
            Route("/metrics", self._metrics),
        ]

    def error_handlers(self) -> dict[Any, Callable[[Request, Any], Awaitable[Response]]]:
        return {
            Refusal: self._refuse,
            HTTPException: self._refuse_for_router,
            ClientDisconnect: self._answer_nobody,
            Exception: self._admit_fault,
        }

    async def _predict(self, request: Request) -> Response:
        started = time.perf_counter()
        tagger = self._models.find(request.path_params["name"])
        rule = _rule_of(request.query_params, tagger)
        boxes = list(map(_corners, request.query_params.getlist("box")))
        self._models.batcher.check_room()
        with self._room.body_of(request) as body:
            work = self._models.predict(tagger, rule, await body.images(boxes))
            prediction = await _unless_abandoned(request, work)
        self._models.monitor.latency.labels(prediction.model).observe(time.perf_counter() - started)
        return DocumentResponse(prediction)

    async def _client_call(self, request: Request) -> Response:
        """Stands in for BentoML's reader of this route, which has no limits and writes files."""
        started = time.perf_counter()
        if request.query_params:
            raise Refusal("invalid_option", "This route takes its options in the JSON body.")
        self._models.batcher.check_room()
        most_overrides = max(len(tagger.attributes) for tagger in self._models.taggers.values())
        with self._room.body_of(request) as body:
            call = await body.json(ClientCall, other_strings=most_overrides)
            work = self._client_method(**msgspec.structs.asdict(call))
            prediction = await _unless_abandoned(request, work)
        self._models.monitor.latency.labels(call.model).observe(time.perf_counter() - started)
        return DocumentResponse(prediction)

    async def _one_model(self, request: Request) -> Response:
        return DocumentResponse(describe(self._models.find(request.path_params["name"])))

    async def _all_models(self, _: Request) -> Response:
        return DocumentResponse(Models(list(map(describe, self._models.taggers.values()))))

    async def _metrics(self, _: Request) -> Response:
        return Response(self._models.monitor.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def _refuse(self, _: Request, refusal: Refusal) -> Response:
        # Its frames hold the request's images, in a cycle that only a collection would free.
        refusal.__traceback__ = refusal.__context__ = None
        return self._models.monitor.refuse(refusal)

    async def _refuse_for_router(self, request: Request, error: HTTPException) -> Response:
        if error.status_code == 405:
            refusal = Refusal("method_not_allowed", f"This path does not take {request.method}.")
        else:
            refusal = Refusal("not_found", "There is no such path. /docs lists them.")
        response = self._models.monitor.refuse(refusal)
        response.headers.update(error.headers or {})
        return response

    async def _answer_nobody(self, _: Request, error: ClientDisconnect) -> Response:
        error.__traceback__ = None
        return Response(status_code=400)

    async def _admit_fault(self, *_: object) -> Response:
        message = "The service failed. Its log has the cause."
        return self._models.monitor.refuse(Refusal("internal_error", message))


def _rule_of(query: QueryParams, tagger: Tagger) -> DecisionRule:
    try:
        for name in query:
            if name not in _OPTIONS:
                raise unknown_name("option", name, _OPTIONS)
        if len(set(query.getlist("thresholds"))) > 1:
            raise DropnetError("The option thresholds is given twice, with different values.")
        overrides = parse_overrides(query.getlist("threshold"))
    except DropnetError as error:
        raise Refusal("invalid_option", str(error)) from None
    return choose_rule(tagger, query.get("thresholds", tagger.rule.threshold_set), overrides)


def _corners(text: str) -> list[float]:
    try:
        x1, y1, x2, y2 = map(float, text.split(","))
    except ValueError:
        message = f"Write a box as x1,y1,x2,y2, like 10,20,74,148, not {text!r}."
        raise Refusal("invalid_boxes", message) from None
    return [x1, y1, x2, y2]


async def _unless_abandoned(request: Request, work: Coroutine[Any, Any, Answer]) -> Answer:
    """Stops the work when its client hangs up."""
    working = asyncio.create_task(work)

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    watching = asyncio.create_task(watch())
    try:
        return await working
    except asyncio.CancelledError:
        if watching.done():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()
