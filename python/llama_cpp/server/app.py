"""The routes."""

import hmac
import re
import time
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from .. import arguments
from ..errors import ArgumentError
from ..model import Model
from ..protocol import ENDPOINTS, MAX_BODY_BYTES, MAX_QUEUE, Failure, Json
from .driver import Driver
from .exchange import Exchange, Refusal, Service, failure_response
from .metrics import Metrics


def create_app(
    model: Model,
    *,
    name: str | None = None,
    api_key: str | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    max_queue: int = MAX_QUEUE,
) -> FastAPI:
    """An ASGI app that serves `model` under `name`, which is by default that of its file."""
    if not isinstance(model, Model):
        raise arguments.wrong_type("model", model, "a Model")
    state = model._loaded()
    schedulers = state.schedulers()
    metrics = Metrics(schedulers, lambda: service.n_open)
    service: Service = Service(
        state,
        state.file.path.stem if name is None else arguments.text("name", name),
        arguments.integer("max_body_bytes", max_body_bytes, 1),
        arguments.integer("max_queue", max_queue, 1),
        {scheduler: Driver(scheduler) for scheduler in schedulers},
        metrics,
    )
    # The pages of FastAPI's docs would make a browser fetch scripts from another host.
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_route, Refusal: _refused},
    )

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if model.empty:
            return failure_response(Failure(503, "The model is closed."))
        return JSONResponse({"status": "ok"})

    router = APIRouter(dependencies=[] if api_key is None else [Depends(_key_check(api_key))])
    for path in ENDPOINTS:
        router.add_api_route(path, _endpoint(service, path), methods=["POST"])
    _add_facts(router, service, schedulers[0].limit.n_tokens)
    app.include_router(router)
    return app


def _endpoint(service: Service, path: str) -> Callable[[], Awaitable[Response]]:
    async def exchange() -> Response:
        return Exchange(service, path)

    return exchange


def _add_facts(router: APIRouter, service: Service, n_tokens: int) -> None:
    card: Json = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "llama_cpp"}
    card["max_model_len"] = n_tokens

    @router.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != service.name:
            message = f"This server has the model {service.name!r}, not {name!r:.200}."
            raise Refusal(Failure(404, message, "model_not_found"))
        return JSONResponse(card)

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)


def _key_check(api_key: str) -> Callable[[Request], Awaitable[None]]:
    if not isinstance(api_key, str) or not re.fullmatch("[!-~]+", api_key):
        raise ArgumentError("api_key must be printable ASCII without spaces, and cannot be empty.")

    async def check(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), api_key.encode()):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise Refusal(Failure(401, message, "invalid_api_key"))

    return check


async def _refused(request: Request, refusal: Refusal) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if refusal.failure.status == 401 else None
    return failure_response(refusal.failure, headers)


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = (
        f"{request.method} {request.scope['path']:.200}: {error.detail}. "
        f"The server takes POST at {', '.join(ENDPOINTS)}, and GET at /v1/models, /health and /metrics."
    )
    return failure_response(Failure(error.status_code, message), error.headers)
