"""`petdino show-bank`: a bank's contents and estimated accuracy."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from petdino_cli.console import stdout
lazy from petdino_core import Bank
lazy from petdino_core.bank import describe_file

app = typer.Typer(add_completion=False)

_MAX_ROWS = 100
_FORMATS = {"images": ",", "boxes": ",", "threshold": ".2f", "precision": ".0f", "recall": ".0f", "AP50": ".0f"}


@app.command()
def show_bank(
    bank: Annotated[Path, typer.Argument(metavar="BANK", help="A file from extract-prompts or the studio.")],
    as_json: Annotated[bool, typer.Option("--json", help="Everything, with each example's image and boxes.")] = False,
) -> None:
    """Show a bank's classes, examples, thresholds and estimated accuracy."""
    if as_json:
        print(json.dumps(describe_file(bank), ensure_ascii=False, indent=2))
    else:
        print_bank(Bank.load(bank))


def print_bank(bank: Bank) -> None:
    article = "An" if bank.kind == "adapted" else "A"
    summary = [f"{article} {bank.kind} bank for {bank.model}", f"example images: {len(bank.origins):,}"]
    if len(bank.negatives):
        summary.append(f'"not this" boxes: {len(bank.negatives):,}')
    if bank.tile:
        summary.append(f"tiles of {bank.tile} pixels")
    stdout.print("; ".join(summary) + ".", soft_wrap=True)
    classes = bank.summarize_classes()
    stdout.print(_make_table(classes[:_MAX_ROWS]))
    if len(classes) > _MAX_ROWS:
        stdout.print(f"and {len(classes) - _MAX_ROWS:,} more classes; show-bank --json lists them all.")
    if estimate := bank.estimate:
        by_kind = ", ".join(f"{ap:.1f} {kind}" for kind, ap in estimate.ap_by_kind.items())
        stdout.print(f"\nExpect on new images, in percent (from {estimate.images} held out, with likely ranges):")
        stdout.print(f"  precision {estimate.precision}, recall {estimate.recall}")
        stdout.print(f"  AP50 {estimate.ap50}, AP {estimate.ap}")
        stdout.print(f"The held-out images alone gave AP {by_kind}.")
    for note in (*bank.notes, *(f"Skipped: {reason}" for reason in bank.skipped)):
        stdout.print(note, style="yellow", soft_wrap=True)


def _make_table(classes: list[dict[str, Any]]) -> Table:
    columns = [column for column in _FORMATS if any(row[column] is not None for row in classes)]
    table = Table("Class", box=None, pad_edge=False)
    for column in columns:
        table.add_column(column[0].upper() + column[1:], justify="right")
    for row in classes:
        table.add_row(row["name"], *("-" if row[key] is None else format(row[key], _FORMATS[key]) for key in columns))
    return table
