"""`petdino eval`"""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import petdino_core
from petdino_cli import options
from petdino_cli.console import stderr, stdout
from petdino_cli.ranks import join_ranks
from petdino_cli.tables import print_table
from petdino_core import evaluation

app = typer.Typer(add_completion=False)

_MAX_PRINTED_CLASSES = 20
"""With more classes, per-class AP is only in the output files."""


@app.command()
def evaluate(
    dataset: Annotated[
        str, typer.Argument(metavar="DATASET", help="A directory, an annotation file or ADAPTER:LOCATION.")
    ],
    protocol: Annotated[
        Literal["visual-g", "visual-i", "text"],
        typer.Option(help="Prompts: the mean of training examples, one box in each image itself, or class names."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the metrics and the report. A rerun resumes.")],
    split: Annotated[str | None, typer.Option(metavar="S", help="Default: the validation split.")] = None,
    bank: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="visual-g: use this bank unchanged, by default with its own model."),
    ] = None,
    prompts_from: Annotated[
        str | None, typer.Option(metavar="DATASET", help="visual-g: take the examples from this dataset.")
    ] = None,
    shots: Annotated[int, typer.Option(min=1, metavar="N", help="visual-g: example images per class.")] = 16,
    max_detections: Annotated[
        int, typer.Option(min=1, metavar="N", help="COCO's cap on detections of one class in one image.")
    ] = 100,
    seed: options.Seed = 0,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace another evaluation's results, or edited files, in --out.")
    ] = False,
    model: options.Model = "",
    device: options.Device = None,
    precision: options.Precision = "fp32",
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
) -> None:
    """Measure a model's AP on a labelled dataset, by one of the paper's protocols."""
    with join_ranks(device, logging.ERROR) as (rank_device, progress):
        plan = evaluation.make_plan(
            dataset,
            protocol,
            split=split,
            bank=bank,
            prompts_from=prompts_from,
            seed=seed,
            shots=shots,
            max_detections=max_detections,
            progress=progress,
        )
        loaded_bank = next(iter(plan.jobs.values())).bank
        default_model = loaded_bank.model if loaded_bank else options.DEFAULT_MODEL
        detector = petdino_core.load(
            model or default_model, rank_device, precision, batch_size=batch_size, workers=workers
        )
        metrics = evaluation.run_plan(plan, detector, out, progress, overwrite).metrics
    _print_metrics(metrics)
    stderr.print(f"Report: {out / 'evaluation.html'}", soft_wrap=True)
    if metrics["images_missing"] or metrics["images_unreadable"]:
        raise typer.Exit(3)


def _print_metrics(metrics: dict[str, Any]) -> None:
    stdout.print(evaluation.format_title(metrics), style="bold", soft_wrap=True)
    if "sets" in metrics:
        _print_ap_table("Dataset", "images", metrics["sets"])
    else:
        per_class = {name: row for name, row in metrics["per_class"].items() if row["boxes"]}
        if len(per_class) <= _MAX_PRINTED_CLASSES:
            _print_ap_table("Class", "boxes", per_class)
    header, *rows = evaluation.format_summary_table(metrics)
    print_table(header, rows)
    stdout.print()
    for sentence in evaluation.describe_conditions(metrics):
        stdout.print(sentence, soft_wrap=True)


def _print_ap_table(title: str, count_key: str, metrics_by_name: dict[str, Any]) -> None:
    rows = [
        [name, f"{row[count_key]:,}", evaluation.format_ap(row["AP"]), evaluation.format_ap(row["AP50"])]
        for name, row in metrics_by_name.items()
    ]
    print_table([title, count_key.title(), "AP", "AP50"], rows)
