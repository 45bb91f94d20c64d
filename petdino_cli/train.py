"""`petdino train`."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from petdino_cli import options
from petdino_cli.console import show_training_progress, stderr, stdout
from petdino_cli.ranks import report_on_main_process
lazy from petdino_core.training import Trainer

app = typer.Typer(add_completion=False)


@app.command()
def train(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="finetune, small, one of the paper's, or a TOML file.")
    ],
    data: Annotated[list[str], typer.Option(metavar="DATASET", help="A labelled dataset. Repeat it to mix several.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory, which --model accepts afterwards.")],
    model: Annotated[str | None, typer.Option(metavar="M", help="Start from these weights, not the recipe's.")] = None,
    val: Annotated[
        str | None, typer.Option(metavar="DATASET", help="Validate on this dataset, not on the first --data's.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a field of the recipe.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and train nothing.")] = False,
    device: options.Device = None,
    precision: options.Precision = "auto",
    workers: options.Workers = None,
) -> None:
    """Train or fine-tune a model. The same command resumes a run that was stopped."""
    with report_on_main_process(logging.WARNING) as progress:
        trainer = Trainer(
            recipe,
            data,
            out,
            model=model,
            val=val,
            settings=overrides or (),
            device=device,
            precision=precision,
            workers=workers,
            progress=progress,
        )
        is_main_process = trainer.accelerator.is_main_process
        if is_main_process:
            (stdout if dry_run else stderr).print(_format_plan(trainer))
        if dry_run:
            return
        with show_training_progress(trainer.schedule.step_count) if is_main_process else nullcontext() as on_step:
            result = trainer.run(on_step)
        trainer.accelerator.state.destroy_process_group()
    if not result.finished:
        stderr.print(f"Stopped after step {result.steps_done}, at a checkpoint. The same command resumes.")
        raise typer.Exit(1)
    if result.selected_step == 0:
        stderr.print("No step validated better, so the model has the starting weights.")
    elif result.selected_step:
        stderr.print(f"Kept the weights of step {result.selected_step} of {result.steps_done}, which validated best.")
    for name, value in result.metrics.items():
        stdout.print(f"{name:16}{value:5.1f}")
    stderr.print(f"Trained. Use it with --model {out}", soft_wrap=True)
    if result.skipped:
        stderr.print(f"Images skipped as unreadable: {len(result.skipped)}.", style="yellow")
        raise typer.Exit(3)


def _format_plan(trainer: Trainer) -> Table:
    plan = Table.grid(padding=(0, 2))
    plan.add_column(style="bold")
    plan.add_column(overflow="fold")

    splits = trainer.splits
    for dataset, excluded_count in zip(splits.train, splits.excluded_counts, strict=True):
        summary = f"{len(dataset):,} images, {dataset.box_counts.sum():,} boxes, {len(dataset.class_names):,} classes"
        if excluded_count:
            summary += f"; {excluded_count:,} without a box excluded (--set background=true keeps them)"
        if dataset.missing:
            summary += f"; {len(dataset.missing):,} missing from disk"
        plan.add_row("Data", f"{dataset.name} ({dataset.split}): {summary}")
    split_name = "held out" if splits.is_held_out else splits.validation.split
    plan.add_row("Validation", f"{splits.validation.name} ({split_name}): {len(splits.validation):,} images")

    parameters = list(trainer.initial_model.network.parameters())
    trainable_count = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    total_count = sum(parameter.numel() for parameter in parameters)
    plan.add_row("Starts from", trainer.initial_model.inherited.origin)
    plan.add_row("Trains", f"{trainable_count / 1e6:.1f} of {total_count / 1e6:.1f} million parameters")

    schedule = trainer.schedule
    cycle = f"{trainer.recipe.visual_steps} visual to {trainer.recipe.text_steps} text"
    epoch_count = schedule.step_count / schedule.steps_per_epoch
    steps = f"{schedule.step_count:,} of {trainer.recipe.batch} images ({epoch_count:.1f} epochs), {cycle}"
    plan.add_row("Steps", f"At most {steps}" if trainer.recipe.selects_weights else steps)
    plan.add_row("Learning rate", f"{trainer.recipe.rate:.2g}")
    plan.add_row("Runs on", f"{schedule.world_size} x {trainer.runtime.device.type}, {trainer.runtime.precision}")
    return plan
