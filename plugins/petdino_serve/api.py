"""The HTTP API. Its docstrings and descriptions are the text of the OpenAPI document."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import asdict
from http import HTTPStatus
from importlib.metadata import version
from typing import Annotated, Any

import fastapi
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import ClientDisconnect

from petdino_cli.detect_arguments import parse_boxes, parse_corners, parse_threshold
from petdino_core import PetDinoError
from petdino_core.labelling import make_records
from petdino_serve.access import AccessMiddleware
from petdino_serve.connections import BodyDrainingMiddleware, cancel_on_disconnect
from petdino_serve.image_files import FORMAT_NAMES, check_content_length
from petdino_serve.label_studio.backend import create_backend_router
from petdino_serve.label_studio.client import LabelStudioClient
from petdino_serve.limits import RequestError
from petdino_serve.reference_page import add_reference_page
from petdino_serve.service import DetectionService, Query

_ERROR_DESCRIPTIONS = {
    400: "A parameter is invalid, or the image is damaged.",
    401: "The token is missing or incorrect.",
    403: "The request came from another origin's page.",
    408: "The image was not received in time.",
    413: "The request exceeds a limit. `GET /model` lists the limits.",
    415: "The body is not an image file.",
    503: "The queue is full. Retry after the seconds in `Retry-After`.",
}
_IMAGE_BODY = {
    "description": f"The bytes of a {FORMAT_NAMES} file.",
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}


class DetectParameters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    text: list[str] = Field([], description="A class, by name. Repeatable.")
    box: list[str] = Field([], description="An example box on this image: `NAME=x1,y1,x2,y2`, in pixels. Repeatable.")
    negatives: list[str] = Field([], alias="not", description="A negative example box: `x1,y1,x2,y2`. Repeatable.")
    threshold: list[str] = Field(
        [], description="The lowest score kept: `0.3` for all classes, or `NAME=0.3` for one. Repeatable."
    )
    tile: int | None = Field(None, ge=0, le=1_000_000, description="A tile's side in pixels, or 0 for no tiles.")

    def make_query(self) -> Query:
        return Query(
            names=[name.strip() for name in self.text],
            boxes=parse_boxes(self.box),
            negatives=[parse_corners(argument, argument) for argument in self.negatives],
            tile_size=self.tile,
            thresholds=dict(map(parse_threshold, self.threshold)),
        )


class Detection(BaseModel):
    label: str = Field(description="The class name.")
    score: float = Field(description="From 0 to 1.")
    box: list[float] = Field(description="x1, y1, x2, y2 in pixels of the upright image.")


class ImageDetections(BaseModel):
    width: int = Field(description="In pixels, after the EXIF orientation is applied.")
    height: int = Field(description="Likewise.")
    detections: list[Detection] = Field(description="Best first.")


class ModelDescription(BaseModel):
    fingerprint: str = Field(description="A hash of the weights.")
    prompt_kinds: list[str] = Field(description="`text` if the model takes names, and `visual` if it takes boxes.")
    thresholds: dict[str, float] = Field(description="The server's classes, each with the lowest score kept.")
    limits: dict[str, int | float] = Field(description="The limits on a request.")


class Health(BaseModel):
    status: str = Field(description="Always `UP`.")
    queue_length: int = Field(description="The number of images being received, waiting or being processed.")


class Error(BaseModel):
    detail: str = Field(description="The cause and the fix.")


_DEFAULT_RESPONSE: Any = {"default": {"description": "Any other status is an error.", "model": Error}}
"""It replaces FastAPI's entry for 422, which this API does not return."""


def create_app(service: DetectionService, token: str | None, label_studio: LabelStudioClient | None = None) -> FastAPI:
    description = "Detect objects by a bank, by names or by example boxes."
    app = FastAPI(title="petdino", version=version("petdino"), description=description, docs_url=None, redoc_url=None)
    app.add_middleware(AccessMiddleware, token=token)
    app.add_middleware(BodyDrainingMiddleware)
    for error_type in PetDinoError, RequestValidationError, ClientDisconnect:
        app.exception_handler(error_type)(_make_error_response)
    # This only documents the scheme. `AccessMiddleware` enforces it.
    security = [fastapi.Depends(HTTPBearer(auto_error=False))] if token else []
    for router in _create_detection_router(service), create_backend_router(service, label_studio):
        app.include_router(router, dependencies=security, responses=_DEFAULT_RESPONSE)

    @app.get("/health")
    async def get_health() -> Health:
        """Answers while the model runs, and needs no token."""
        return Health(status="UP", queue_length=service.queue_length)

    add_reference_page(app)
    return app


def _create_detection_router(service: DetectionService) -> APIRouter:
    router = APIRouter()
    errors: Any = {status: {"description": text, "model": Error} for status, text in _ERROR_DESCRIPTIONS.items()}

    @router.post(
        "/detect", responses=errors, response_description="The detections.", openapi_extra={"requestBody": _IMAGE_BODY}
    )
    async def detect_objects(
        request: Request, parameters: Annotated[DetectParameters, fastapi.Query()]
    ) -> ImageDetections:
        """Detect the server's classes in one image. `text` and `box` replace them for this request."""
        body_received = asyncio.Event()

        async def read_body() -> AsyncIterator[bytes]:
            async for chunk in request.stream():
                yield chunk
            body_received.set()

        check_content_length(request.headers, service.limits)
        detection = service.detect_image(read_body(), parameters.make_query())
        result = await cancel_on_disconnect(request, detection, body_received)
        detections = [Detection(**record) for record in make_records(result.detections)]
        return ImageDetections(width=result.size[0], height=result.size[1], detections=detections)

    @router.get("/model")
    async def describe_model() -> ModelDescription:
        """List the server's classes and limits."""
        thresholds = {}
        if prompts := service.prompts:
            thresholds = dict(zip(prompts.class_names, service.compute_thresholds(prompts, {}), strict=True))
        return ModelDescription(
            fingerprint=service.detector.fingerprint,
            prompt_kinds=sorted(service.detector.prompt_kinds),
            thresholds=thresholds,
            limits=asdict(service.limits),
        )

    return router


async def _make_error_response(_: Request, error: Exception) -> Response:
    message = str(error)
    if isinstance(error, RequestValidationError):
        cause = error.errors()[0]
        message = f"{'.'.join(map(str, cause['loc']))} is {cause['input']!r:.60}: {cause['msg']}."
    status = error.status if isinstance(error, RequestError) else HTTPStatus.BAD_REQUEST
    headers = {"Retry-After": "1"} if status == HTTPStatus.SERVICE_UNAVAILABLE else None
    return JSONResponse({"detail": message}, status, headers)
