"""`petdino extract-prompts`: from labelled images to a class bank."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from petdino_cli import options
from petdino_cli.console import stderr
from petdino_cli.ranks import join_ranks
from petdino_cli.show_bank import print_bank
lazy from petdino_core import Bank, load, open_dataset
lazy from petdino_core.bank import check_destination
lazy from petdino_core.distributed import run_on_main_process

app = typer.Typer(add_completion=False)


@app.command()
def extract_prompts(
    dataset: Annotated[
        str, typer.Argument(metavar="DATASET", help="A labelled directory, an annotation file, or ADAPTER:LOCATION.")
    ],
    out: Annotated[Path, typer.Option(metavar="BANK.safetensors", help="The bank to write.")],
    split: Annotated[str | None, typer.Option(metavar="S", help="Default: the training split.")] = None,
    shots: Annotated[int, typer.Option(min=1, metavar="N", help="Example images for each class.")] = 16,
    seed: options.Seed = 0,
    plain: Annotated[
        bool, typer.Option("--plain", help="The paper's mean: no fitting, thresholds, estimate or tiles.")
    ] = False,
    no_adapt: Annotated[
        bool, typer.Option("--no-adapt", help="Fit only the prompts: faster to make and to run, and less accurate.")
    ] = False,
    tile: Annotated[
        int | None,
        typer.Option(min=0, metavar="PIXELS", help="A tile's side, or 0 for none. Default: from the examples' size."),
    ] = None,
    negative: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help='A class of DATASET whose boxes mean "not this".')
    ] = None,
    background: Annotated[
        bool, typer.Option("--background", help="Images without a box hold no object. Default: they are left out.")
    ] = False,
    add_to: Annotated[
        Path | None, typer.Option(metavar="BANK", help="Start from this bank. Its model is the default --model.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file at --out.")] = False,
    model: options.Model = "",
    device: options.Device = None,
    precision: options.Precision = "auto",
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
) -> None:
    """Make a class bank from labelled images, with a threshold for each class and an estimate of its accuracy."""
    out = out.expanduser()
    with join_ranks(device, logging.WARNING) as (rank_device, progress):
        run_on_main_process(lambda: check_destination(out, overwrite))
        base = Bank.load(add_to) if add_to else None
        labelled_set = open_dataset(dataset, split, progress=progress)
        model = model or (base.model if base else options.DEFAULT_MODEL)
        detector = load(model, rank_device, precision, batch_size=batch_size, workers=workers)
        bank = detector.require_promptable().extract_prompts(
            labelled_set,
            shots,
            seed,
            fit=not plain,
            adapt=not no_adapt,
            tile=tile,
            base=base,
            negative_classes=negative or (),
            background=background,
            share_ranks=True,
            progress=progress,
        )
    bank.save(out, overwrite)
    print_bank(bank)
    stderr.print(f"Wrote {out}", soft_wrap=True)
    if bank.skipped:
        raise typer.Exit(3)
