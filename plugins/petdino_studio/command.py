"""`petdino studio`: serves the page for one directory of images."""

from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
lazy import uvicorn

from petdino_cli import options
from petdino_cli.console import stderr, stdout
from petdino_cli.listener import create_listener
from petdino_core.errors import PetDinoError, UsageError
from petdino_studio.listener import DEFAULT_PORT, format_url, load_token
lazy from petdino_core import load
lazy from petdino_core.inference import check_tile_size
lazy from petdino_core.labelling import find_images, load_segmenter
lazy from petdino_studio.project import open_project
lazy from petdino_studio.project_state import get_default_work_directory
lazy from petdino_studio.server import create_app
lazy from petdino_studio.session import Session

app = typer.Typer(add_completion=False)


@app.command("studio")
def run_studio(
    image_directory: Annotated[Path, typer.Argument(metavar="DIR", help="The images, at any depth. It is only read.")],
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help=f"Default: {DEFAULT_PORT}, or a free port if that is in use."),
    ] = None,
    work_directory: Annotated[
        Path | None,
        typer.Option("--work", metavar="DIR", help="Where annotations are saved. Default: in ~/.local/share/petdino."),
    ] = None,
    run_directory: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="DIR", help="The run whose reviewed labels to show and add to. Default: the last."
        ),
    ] = None,
    tile_size: Annotated[
        int | None,
        typer.Option(
            "--tile", min=0, metavar="PIXELS", help="A tile's side, or 0 for none. Default: from the examples' size."
        ),
    ] = None,
    any_account: Annotated[
        bool, typer.Option("--any-account", help="Require no token, so every account on this machine has access.")
    ] = False,
    masks: Annotated[bool, typer.Option("--masks", help="Show a mask in each box, and add masks to runs.")] = False,
    mask_model: options.MaskModel = None,
    model: options.Model = options.DEFAULT_MODEL,
    device: options.Device = None,
    precision: options.Precision = "auto",
) -> None:
    """Draw one box in a local web page, and see every object like it."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise PetDinoError('The studio extra is not installed; in petdino\'s checkout, run: pip install ".[studio]"')
    if not image_directory.is_dir():
        raise UsageError(f"FOLDER {image_directory} is not a directory; give a directory of images.")
    if run_directory and run_directory.resolve() == image_directory.resolve():
        raise UsageError(f"--out {run_directory} is FOLDER, which is only read; give another directory.")
    if mask_model and not masks:
        raise UsageError(f"--mask-model {mask_model} needs --masks.")
    check_tile_size(tile_size)
    inputs = find_images(image_directory)
    work_directory = work_directory or get_default_work_directory(image_directory)

    with create_listener(port, DEFAULT_PORT) as listener, open_project(work_directory) as project:
        segmenter = load_segmenter(mask_model, device, precision) if masks else None
        session = Session(load(model, device, precision), inputs, project, tile_size, segmenter)
        if run_directory:
            session.label_synchronizer.attach_run(run_directory.absolute())
        token = None if any_account else load_token(work_directory)
        stdout.print(f"The studio is at {format_url(listener, token)}", soft_wrap=True)
        stderr.print(f"Every change is saved in {work_directory}. Ctrl+C stops the studio.", soft_wrap=True)
        config = uvicorn.Config(create_app(session, token), log_level="warning", timeout_graceful_shutdown=2)
        with suppress(KeyboardInterrupt), closing(session):
            uvicorn.Server(config).run([listener])
