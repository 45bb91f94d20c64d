"""The routes that Label Studio calls. Their docstrings and descriptions are the text of the OpenAPI document."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, asynccontextmanager, nullcontext
from functools import cache
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from pydantic import BaseModel, Field

from petdino_core import PetDinoError
from petdino_core.errors import UsageError
from petdino_serve.connections import cancel_on_disconnect
from petdino_serve.label_studio.client import LabelStudioClient
from petdino_serve.label_studio.interface import Interface
from petdino_serve.label_studio.predictions import Prediction, ProjectPredictor, Task
from petdino_serve.service import DetectionService

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 16_000_000
_MAX_INTERFACE_LENGTH = 1_000_000


class SetupRequest(BaseModel):
    interface: str = Field(alias="schema", max_length=_MAX_INTERFACE_LENGTH, description="The labelling interface.")


class SetupResponse(BaseModel):
    model_version: str = Field(description="Changes with the weights, the prompts, the thresholds and the labels.")


class Context(BaseModel):
    result: list[dict[str, Any]] = Field([], max_length=5000, description="The regions with the drawn box's label.")


class PredictParameters(BaseModel):
    context: Context | None = Field(None, description="Present in an interactive request.")


class PredictRequest(BaseModel):
    tasks: list[Task] = Field(description="An interactive request has one.")
    label_config: str = Field(max_length=_MAX_INTERFACE_LENGTH, description="The labelling interface.")
    params: PredictParameters | None = None


class PredictResponse(BaseModel):
    results: list[Prediction | list[Prediction]] = Field(description="For each task, a prediction or an empty list.")


def create_backend_router(service: DetectionService, client: LabelStudioClient | None) -> APIRouter:
    """Without a `client`, /setup and /predict fail with a message that names the option."""

    @asynccontextmanager
    async def close_client(_: FastAPI) -> AsyncGenerator[None]:
        async with aclosing(client) if client else nullcontext():
            yield

    async def log_errors() -> AsyncGenerator[None]:
        try:
            yield
        except PetDinoError as error:  # Label Studio shows only the status code.
            logger.warning("Label Studio's request failed: %s", error)
            raise

    @cache
    def warn_once(message: str) -> None:
        logger.warning(message)

    def make_predictor(interface_xml: str) -> ProjectPredictor:
        if client is None:
            raise UsageError("The server was started without --label-studio URL; restart it with that option.")
        return ProjectPredictor(service, client, Interface.parse_xml(interface_xml))

    router = APIRouter(
        lifespan=close_client,
        dependencies=[Depends(log_errors)],
        max_body_size=MAX_BODY_BYTES,
        include_in_schema=client is not None,
    )

    @router.post("/setup")
    async def set_up_project(body: SetupRequest) -> SetupResponse:
        """Label Studio calls this to connect a project, and before each pre-annotation."""
        predictor = make_predictor(body.interface)
        if names := predictor.unmatched_names:
            warn_once(f"The project has no label for, and so gets no predictions of: {', '.join(names)}.")
        return SetupResponse(model_version=predictor.model_version)

    @router.post("/predict")
    async def predict_tasks(body: PredictRequest, request: Request) -> PredictResponse:
        """Label Studio calls this to pre-annotate tasks, and with `params.context` when an annotator draws a box."""
        predictor = make_predictor(body.label_config)
        if body.tasks and body.params and body.params.context:
            suggestion = predictor.suggest_regions(body.tasks[0], body.params.context.result)
            return PredictResponse(results=[await cancel_on_disconnect(request, suggestion)])
        return PredictResponse(results=await cancel_on_disconnect(request, predictor.annotate_tasks(body.tasks)))

    @router.post("/webhook")
    async def ignore_event() -> dict[str, str]:
        """Label Studio reports new annotations here. The server does not learn from them."""
        return {}

    return router
