"""The HTTP server: static files, images and the JSON API. It rejects cross-origin requests and incorrect tokens."""

import json
import mimetypes
import secrets
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Body, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from petdino_cli.listener import has_loopback_host, is_cross_origin
from petdino_core.errors import PetDinoError
from petdino_core.files import get_file_signature
from petdino_core.visualization import downscale_image
from petdino_studio.mask_routes import add_mask_routes
from petdino_studio.operations import Operation
from petdino_studio.project_state import compute_key
from petdino_studio.session import Session

MAX_IMAGE_SIDES = {"thumbnail": 320, "full": 6000}
RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
BodyString = Annotated[str, Body(embed=True, min_length=1)]
BodyFlag = Annotated[bool, Body(embed=True)]

type RequestHandler = Callable[[Request], Awaitable[Response]]


class _AsciiJsonResponse(JSONResponse):
    """Escapes non-ASCII characters, because a file name need not be valid Unicode."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


def create_app(session: Session, token: str | None) -> FastAPI:
    """Every API route requires `token` as a query parameter, unless it is None. The static files hold no user data.

    A cookie would not do: browsers send it to every port of the host, including other accounts' servers.
    """

    async def check_token(request: Request) -> None:
        request_token = request.query_params.get("token", "")
        if token is not None and not secrets.compare_digest(request_token.encode(), token.encode()):
            raise HTTPException(403, "The URL's token is missing or incorrect; open the URL that the studio printed.")

    async def check_project_id(request: Request) -> None:
        """Only a GET request may omit the id, which a page learns from the overview."""
        default_id = session.project_id if request.method == "GET" else None
        if request.query_params.get("project", default_id) != session.project_id:
            raise HTTPException(409, "The studio now serves another directory than this page shows.")

    dependencies = [Depends(check_token), Depends(check_project_id)]
    app = FastAPI(openapi_url=None, default_response_class=_AsciiJsonResponse, dependencies=dependencies)
    app.middleware("http")(_reject_cross_origin)
    for error_type in PetDinoError, OSError, RequestValidationError:
        app.exception_handler(error_type)(_make_error_response)
    _add_image_routes(app, session)
    _add_project_routes(app, session)
    if session.segmenter:
        add_mask_routes(app, session, session.segmenter)
    mimetypes.add_type("text/javascript", ".js")  # The Windows registry may hold a type that browsers reject.
    app.mount("/", StaticFiles(packages=[("petdino_studio", "static")], html=True))
    return app


def _add_image_routes(app: FastAPI, session: Session) -> None:
    decoding_semaphore = threading.Semaphore(2)

    def check_image_id(image_id: str) -> None:
        if image_id not in session.image_paths:
            raise HTTPException(404, f"No image has the id {image_id!r}; reload the page.")

    @app.get("/api/images/{image_id}/detections")
    def get_detections(
        image_id: str, neighbours: Annotated[list[str], Query(default_factory=list, max_length=2)]
    ) -> Response:
        check_image_id(image_id)
        return _AsciiJsonResponse(session.detect_image(image_id, neighbours))

    @app.get("/api/images/{image_id}/{variant}")
    def get_image(image_id: str, variant: Literal["thumbnail", "full"], request: Request) -> Response:
        """Serve the decoded, upright pixels that the model receives, and never the file's bytes."""
        check_image_id(image_id)
        path = session.image_paths[image_id]
        etag = f'"{compute_key(get_file_signature(path))}"'
        if request.headers.get("If-None-Match") == etag:
            return Response(status_code=304)
        buffer = BytesIO()
        with decoding_semaphore:
            image = session.detector.open(path).load_pixels()
            downscale_image(image, MAX_IMAGE_SIDES[variant]).save(buffer, "JPEG", quality=90)
        headers = {"ETag": etag, "X-Size": f"{image.width}x{image.height}"}
        return Response(buffer.getvalue(), media_type="image/jpeg", headers=headers)


def _add_project_routes(app: FastAPI, session: Session) -> None:
    @app.get("/api/overview")
    def get_overview() -> Response:
        return _AsciiJsonResponse(session.get_overview())

    @app.post("/api/operations")
    def apply_operations(operations: Annotated[list[Operation], Body()], revision: Annotated[int, Body()]) -> Response:
        """A page also polls for other tabs' edits with no `operations`."""
        return _AsciiJsonResponse(session.apply_operations(operations, revision))

    @app.post("/api/bank")
    def save_bank(path: BodyString, overwrite: BodyFlag = False) -> dict[str, str]:
        return {"command": session.save_bank(_parse_path(path).absolute(), overwrite)}

    @app.post("/api/open")
    def start_open_job(path: BodyString) -> None:
        session.jobs.start(partial(session.open_bank, str(_parse_path(path))))

    @app.post("/api/fit")
    def start_fit_job() -> None:
        session.jobs.start(session.fit_bank)

    @app.post("/api/rank")
    def start_rank_job() -> None:
        session.jobs.start(session.rank_images)

    @app.post("/api/run")
    def start_run_job(path: BodyString, formats: Annotated[list[str], Body()], overwrite: BodyFlag = False) -> None:
        session.jobs.start(partial(session.run_detection, _parse_path(path).absolute(), formats, overwrite))

    @app.get("/api/job")
    def get_job_status() -> Response:
        return _AsciiJsonResponse(session.jobs.status)

    @app.post("/api/cancel")
    def cancel_job() -> None:
        session.jobs.cancel()


async def _reject_cross_origin(request: Request, call_next: RequestHandler) -> Response:
    if not _is_same_origin(request):
        return _AsciiJsonResponse({"detail": "The studio accepts requests only from its own page."}, 403)
    response = await call_next(request)
    response.headers.update(RESPONSE_HEADERS)
    return response


def _is_same_origin(request: Request) -> bool:
    """Guard against cross-site requests and DNS rebinding. Another site may still link to the page."""
    if request.method != "GET" and "Origin" not in request.headers:
        return False
    return has_loopback_host(request.headers) and not is_cross_origin(request.headers, request.scope["path"] == "/")


def _make_error_response(_: Request, error: Exception) -> Response:
    message = error.errors()[0]["msg"] if isinstance(error, RequestValidationError) else str(error)
    return _AsciiJsonResponse({"detail": message}, 400)


def _parse_path(text: str) -> Path:
    return Path(text.strip()).expanduser()
