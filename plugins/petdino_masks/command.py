"""`petdino segment`: adds a mask to each box of a data set."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from petdino_cli import options
from petdino_cli.console import show_progress, stdout
from petdino_core import labelling
lazy from petdino_core.data import open_dataset
lazy from petdino_masks.conversion import segment_dataset

app = typer.Typer(add_completion=False)


@app.command()
def segment(
    location: Annotated[str, typer.Argument(metavar="DATASET", help="A data set of boxes.")],
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new or empty directory.")],
    format_name: Annotated[
        Literal["coco", "yolo", "labelme", "label-studio"], typer.Option("--format", help="The new data set's layout.")
    ] = "coco",
    split: Annotated[str | None, typer.Option(metavar="S", help="Default: every split.")] = None,
    mask_model: options.MaskModel = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
) -> None:
    """Turn a data set of boxes into a segmentation data set. The same command resumes."""
    output_directory = output_directory.expanduser()
    labelling.check_export_directory(output_directory)
    dataset = open_dataset(location, split, progress=show_progress)
    other_splits = [] if split else [dataset.open_split(name, show_progress) for name in dataset.splits]
    splits = [dataset, *(other for other in other_splits if other is not None)]
    segmenter = labelling.load_segmenter(mask_model, device, precision)
    summary = segment_dataset(splits, output_directory, segmenter, format_name, show_progress)
    stdout.print(
        f"Wrote {output_directory}; images: {summary.image_count:,}, masks: {summary.mask_count:,}.", soft_wrap=True
    )
    if summary.skipped:
        raise typer.Exit(3)
