"""The page at /docs, rendered from the OpenAPI document. It loads nothing from another host."""

import re
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape

from petdino_serve.access import PAGE_PATHS

_CONTENT_SECURITY_POLICY = "default-src 'self'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"


def add_reference_page(app: FastAPI) -> None:
    environment = Environment(loader=PackageLoader("petdino_serve"), autoescape=True)
    environment.filters.update(code_spans=_format_code_spans, type_name=_format_type)

    def get_page() -> Response:
        page = environment.get_template("docs.html").render(app.openapi())
        return HTMLResponse(page, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY})

    for path in PAGE_PATHS:
        app.get(path, include_in_schema=False)(get_page)

    @app.get("/docs.js", include_in_schema=False)
    def get_script() -> Response:
        return Response(files("petdino_serve").joinpath("static/docs.js").read_bytes(), media_type="text/javascript")


def _format_code_spans(text: str) -> Markup:
    return Markup(re.sub("`(.+?)`", r"<code>\1</code>", escape(text)))


def _format_type(schema: dict[str, Any]) -> str:
    """Return a short name for a JSON schema."""
    if "$ref" in schema:
        return str(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        return " or ".join(map(_format_type, schema["anyOf"]))
    if "items" in schema:
        return f"list of {_format_type(schema['items'])}"
    return str(schema.get("type", "any"))
