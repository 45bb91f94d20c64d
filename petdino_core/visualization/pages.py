"""Static HTML pages, from the templates in `templates/`. Every value is escaped, so users' names stay text."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from petdino_core.files import write_atomically
from petdino_core.structures.drawing import get_label_color, make_data_url


def write_page(path: Path, template: str, **values: Any) -> None:
    """Stream a template that extends `page.html` to a file. Values may be generators."""
    with write_atomically(path) as temporary_path:
        _get_environment().get_template(template).stream(values).dump(str(temporary_path), "utf-8", errors="replace")


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("petdino_core.visualization"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(data_url=make_data_url, colour=get_label_color, thousands="{:,}".format)
    return environment
