"""The HTTP endpoints."""

import time

from keyfold import __version__
from keyfold.models.protocol import METADATA, PIXELS, PREDICT, Metadata, Predictions, Problem, checked_token
from keyfold.serving.access import MAKE_A_TOKEN, admit
from keyfold.serving.limits import Limits, Refusal
from keyfold.support.errors import needs_extra, require
from keyfold.training import Classifier

with needs_extra("serve"):
    from fastapi import Depends, FastAPI, Request, Response, Security
    from fastapi.responses import PlainTextResponse
    from fastapi.security import HTTPBearer
    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

    from keyfold.serving.service import Service

_MIN_TOKEN = 16  # A token of fewer characters could be guessed.
_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "required": ["files"], "properties": {"files": {"type": "array", "items": _FILE}}}
_BODY = {
    "required": True,
    "content": {"multipart/form-data": {"schema": _FORM}, "image/*": {"schema": _FILE}, PIXELS: {"schema": _FILE}},
}
_REFUSALS = {
    400: "The body is malformed, or a file is not an image.",
    401: "The bearer token is missing or wrong.",
    403: "The server has no token, and was not called by a loopback name.",
    408: "The body arrived too slowly.",
    413: "There are too many images, bytes or pixels.",
    415: "The model takes pixels that no image file can hold.",
    429: "The client is over its rate limit. See Retry-After.",
    503: "The server is full. See Retry-After.",
}


def create_app(
    model: Classifier, limits: Limits | None = None, *, scores: bool = False, token: str | None = None
) -> FastAPI:
    """Return an ASGI application that shows the decisions of `model`, and with `scores` its aggregated logits.

    With a `token` (by default `$KEYFOLD_TOKEN`), every endpoint needs it but `/health` and the API's documentation.
    """
    token = checked_token(token)
    require(not token or len(token) >= _MIN_TOKEN, f"a token needs {_MIN_TOKEN} characters or more: {MAKE_A_TOKEN}")
    service = Service(model, limits or Limits(), scores=scores)
    app = FastAPI(title="keyfold", version=__version__, summary="An image classifier.", redoc_url=None)
    # This only describes the token in the API's documentation; `guard` checks it.
    secured = [Security(HTTPBearer(auto_error=False))] if token else []

    async def guard(request: Request) -> None:
        admit(token, request.headers.get("authorization", ""), request.headers.get("host", ""))

    @app.post(
        PREDICT,
        response_model=Predictions,
        responses={status: {"model": Problem, "description": text} for status, text in _REFUSALS.items()},
        dependencies=secured,
        openapi_extra={"requestBody": _BODY},
    )
    async def predict(request: Request) -> Response:
        """Classify image files: a form of one or more, or a single one as the body. One bad file fails them all."""
        start = time.perf_counter()
        try:
            await guard(request)
            predictions = await service.predict(request)
        except Refusal as refusal:
            service.metrics.requests.labels(refusal.status_code).inc()
            raise
        service.metrics.requests.labels(200).inc()
        service.metrics.seconds.observe(time.perf_counter() - start)
        return Response(predictions.model_dump_json(exclude_unset=True), media_type="application/json")

    @app.get(METADATA, dependencies=[*secured, Depends(guard)])
    async def metadata() -> Metadata:
        """Describe the classes, the input and the limits."""
        return service.metadata

    @app.get("/metrics", response_class=PlainTextResponse, dependencies=[*secured, Depends(guard)])
    async def metrics() -> Response:
        """Report the work done, for Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        """Tell that the model is loaded and the server answers."""
        return {"status": "ok"}

    return app
