"""`petdino accept`: records that a person has checked an export, so that its boxes count as labels."""

from pathlib import Path
from typing import Annotated

import typer

from petdino_cli.console import stdout
lazy from petdino_core.labelling import accept_labels

app = typer.Typer(add_completion=False)


@app.command()
def accept(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="An export that you have checked or corrected.")],
    image_names: Annotated[
        list[str] | None, typer.Argument(metavar="[IMAGE]...", help="Its images that you checked. Default: all.")
    ] = None,
    run: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run to add the labels to. Default: the one that holds it.")
    ] = None,
) -> None:
    """Mark the images of an export as reviewed, and add their labels to a run. One without a box holds no object."""
    acceptance = accept_labels(dataset, image_names or (), run.expanduser() if run else None)
    noun = "image" if acceptance.image_count == 1 else "images"
    stdout.print(f"Marked {acceptance.image_count:,} {noun} as reviewed.", soft_wrap=True)
    if acceptance.run_directory:
        stdout.print(
            f"The next `petdino detect` into {run or acceptance.run_directory} updates its outputs.", soft_wrap=True
        )
    if acceptance.unmatched:
        raise typer.Exit(3)
