"""`petdino select`: exports the images that are most worth labelling next."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import petdino_core
from petdino_cli import options
from petdino_cli.console import show_progress, stderr, stdout
from petdino_cli.detect import Format, ListOptions
from petdino_core import labelling
from petdino_core.errors import PetDinoError, UsageError
lazy from petdino_select.selection import select_images

app = typer.Typer(add_completion=False)


@app.command(cls=ListOptions)
def select(
    path: Annotated[
        Path, typer.Argument(metavar="RUN", help="The --out of `petdino detect`, or a directory of unlabelled images.")
    ],
    count: Annotated[int, typer.Option(min=1, metavar="N", help="The number of images to choose.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty directory for the images and predictions.")],
    formats: Annotated[
        list[Format] | None,
        typer.Option("--format", metavar="F ...", help=f"Any of {', '.join(Format)}. Default: coco."),
    ] = None,
    model: options.Model = "",
    device: options.Device = None,
    precision: options.Precision = "auto",
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    seed: options.Seed = 0,
) -> None:
    """Choose the images most worth labelling next: uncertain, and unlike each other and those already reviewed."""
    path = path.expanduser()
    out = out.expanduser()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"--out {out} is not empty, and may hold corrections; choose a new directory.")
    run = labelling.read_run(path) if labelling.is_run_directory(path) else None
    source = run or labelling.find_images(path)
    if run and run.reviewed_names.issuperset(run.inputs.names):
        raise PetDinoError(f"Every image of {path} has been reviewed, so there is none to select.")
    if run and not model:
        model = run.model_name
        stderr.print(f"Using the run's model, {model}.", soft_wrap=True)

    model = model or options.DEFAULT_MODEL
    detector = petdino_core.load(model, device, precision, batch_size=batch_size, workers=workers)
    selection = select_images(detector, source, count, seed, show_progress)
    if not selection.names:
        raise PetDinoError(f"No unreviewed image of {path} could be used.")
    if len(selection.names) < count:
        stderr.print(f"--count is {count:,}, but the usable unreviewed images number {len(selection.names):,}.")

    format_names = list(dict.fromkeys(formats or [Format.COCO]))
    for format_name in format_names:
        directory = out / format_name if len(format_names) > 1 else out
        stderr.print(f"Wrote {_export_images(source, selection.names, directory, format_name)}", soft_wrap=True)
    for name, uncertainty in zip(selection.names, selection.uncertainties, strict=True):
        printable_name = name.encode(errors="backslashreplace").decode()
        stdout.print(f"{uncertainty:.3f}  {printable_name}" if run else printable_name, soft_wrap=True)
    raise typer.Exit(3 if selection.skipped else 0)


def _export_images(
    source: labelling.FinishedRun | labelling.Inputs, names: Sequence[str], directory: Path, format_name: str
) -> Path:
    if isinstance(source, labelling.FinishedRun):
        return source.export_images(names, directory, format_name)
    return labelling.export_images(source.root, {name: [] for name in names}, directory, format_name)
