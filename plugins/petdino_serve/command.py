"""`petdino serve`: loads a model once, and detects in the images that clients send."""

import os
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import uvicorn

from petdino_cli import options
from petdino_cli.console import stderr, stdout
from petdino_cli.detect_arguments import parse_threshold, read_class_names
from petdino_cli.listener import LOOPBACK_ADDRESS, create_listener
from petdino_cli.prompts import choose_model
from petdino_core.errors import PetDinoError, UsageError
from petdino_serve.limits import Limits
lazy from petdino_core import Bank, load
lazy from petdino_serve.api import create_app
lazy from petdino_serve.label_studio.client import LabelStudioClient
lazy from petdino_serve.service import DetectionService

app = typer.Typer(add_completion=False)

DEFAULT_PORT = 9090
MIN_TOKEN_LENGTH = 16


def _make_limit_option(help_text: str) -> Any:
    return typer.Option(min=1, metavar="N", help=help_text, rich_help_panel="Limits")


@app.command("serve")
def run_server(
    bank_path: Annotated[
        Path | None, typer.Option("--bank", metavar="FILE", help="A bank. Its model is the default --model.")
    ] = None,
    text: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A class, by name. Repeatable.")] = None,
    classes: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A text file with a name on each line.")
    ] = None,
    threshold_arguments: Annotated[
        list[str] | None,
        typer.Option("--threshold", metavar="[NAME=]T", help="The lowest score kept, as in detect. Repeatable."),
    ] = None,
    tile_size: Annotated[
        int | None,
        typer.Option("--tile", min=0, metavar="PIXELS", help="A tile's side, or 0 for none. Default: the bank's."),
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any other address needs a token in the variable PETDINO_TOKEN.")
    ] = LOOPBACK_ADDRESS,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 selects a free port.")] = DEFAULT_PORT,
    label_studio_url: Annotated[
        str | None,
        typer.Option(
            "--label-studio", metavar="URL", help="Be this Label Studio's back end. It needs LABEL_STUDIO_API_KEY."
        ),
    ] = None,
    max_megabytes: Annotated[int, _make_limit_option("The size of an image file.")] = Limits.max_megabytes,
    max_megapixels: Annotated[int, _make_limit_option("The size of an image.")] = Limits.max_megapixels,
    max_tiles: Annotated[int, _make_limit_option("Tiles in one image.")] = Limits.max_tiles,
    max_queue: Annotated[int, _make_limit_option("Images in progress at once.")] = Limits.max_queue,
    model: options.Model = "",
    device: options.Device = None,
    precision: options.Precision = "auto",
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
) -> None:
    """Detect over HTTP, by a bank, names or example boxes. It is also a Label Studio back end."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise PetDinoError('The serve extra is not installed; in petdino\'s checkout, run: pip install ".[serve]"')
    host = LOOPBACK_ADDRESS if host == "localhost" else host
    token = _read_token(host)
    label_studio = LabelStudioClient(label_studio_url, _read_api_key()) if label_studio_url else None
    names = [name.strip() for name in text or []]
    names += [name for path in classes or [] for name in read_class_names(path)]
    if tile_size is not None and not (bank_path or names):
        raise UsageError(f"--tile {tile_size} applies to --bank, --text or --classes; a request can give its own tile.")
    thresholds = dict(map(parse_threshold, threshold_arguments or []))
    limits = Limits(
        max_megabytes=max_megabytes, max_megapixels=max_megapixels, max_tiles=max_tiles, max_queue=max_queue
    )

    with create_listener(port, host=host) as listener:
        bank = Bank.load(bank_path) if bank_path else None
        detector = load(choose_model(model, bank), device, precision, batch_size=batch_size, workers=workers)
        prompts = detector.prepare(names, bank, tile=tile_size) if bank or names else None
        with closing(DetectionService(detector, prompts, thresholds, limits)) as service, suppress(KeyboardInterrupt):
            server_app = create_app(service, token, label_studio)
            url_host = f"[{host}]" if ":" in host else host
            stdout.print(f"The server is at http://{url_host}:{listener.getsockname()[1]}", soft_wrap=True)
            stderr.print("That page documents the API. Ctrl+C stops the server.")
            uvicorn.Server(uvicorn.Config(server_app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])


def _read_token(host: str) -> str | None:
    """Secrets come from the environment, since other accounts can read a command line."""
    token = os.environ.get("PETDINO_TOKEN", "").strip()
    advice = f"set PETDINO_TOKEN to a secret of {MIN_TOKEN_LENGTH} or more ASCII characters"
    if not token and host != LOOPBACK_ADDRESS:
        raise UsageError(f"--host {host} needs a token; {advice}.")
    if token and (len(token) < MIN_TOKEN_LENGTH or not token.isascii()):
        raise UsageError(f"The token is too short or not ASCII; {advice}.")
    return token or None


def _read_api_key() -> str:
    api_key = os.environ.get("LABEL_STUDIO_API_KEY", "").strip()
    if not (api_key and api_key.isascii() and api_key.isprintable()):
        raise UsageError(
            "--label-studio needs a key to download images; set LABEL_STUDIO_API_KEY to a personal access token from "
            "Label Studio's Account & Settings."
        )
    return api_key
