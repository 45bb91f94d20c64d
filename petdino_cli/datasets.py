"""`petdino datasets`"""

import inspect
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from petdino_cli import options
from petdino_cli.console import show_progress, stderr, stdout
from petdino_cli.tables import print_table
from petdino_core import plugins
from petdino_core.errors import PetDinoError, UsageError
lazy from petdino_core.data import Dataset, detect_adapter, open_dataset
lazy from petdino_core.visualization import write_dataset_preview

app = typer.Typer(add_completion=False)

MAX_CLASS_ROWS = 25


@app.command("datasets")
def inspect_datasets(
    location: Annotated[
        str | None, typer.Argument(metavar="[DATASET]", help="A directory, an annotation file or ADAPTER:LOCATION.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="S", help="Default: every split.")] = None,
    preview_path: Annotated[
        Path | None,
        typer.Option("--sheet", metavar="FILE.html", help="Write a page of sample images with their boxes."),
    ] = None,
    seed: options.Seed = 0,
) -> None:
    """List the supported data set layouts, or inspect one data set."""
    if location is None:
        if split or preview_path:
            raise UsageError("--split and --sheet need a DATASET.")
        return _print_adapters()
    if preview_path and preview_path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--sheet {preview_path} must name an HTML file, such as {preview_path.stem}.html.")

    adapter_name, adapter = detect_adapter(location)
    if members := adapter.list_members():
        if preview_path:
            raise UsageError(f"--sheet cannot show a suite; give one data set, such as {next(iter(members.values()))}.")
        stdout.print(f"{location}: {adapter_name}, a suite of {len(members)} sets", style="bold", soft_wrap=True)
        datasets_by_name = {}
        for member_name, member_location in members.items():
            for dataset in _open_splits(f"{adapter_name}:{member_location}", split):
                datasets_by_name[f"{member_name} {dataset.split}"] = dataset
        return _print_split_counts(datasets_by_name)
    datasets = _open_splits(location, split)
    stdout.print(f"{location}: {adapter_name} layout", style="bold", soft_wrap=True)
    _print_split_counts({dataset.split: dataset for dataset in datasets})
    _print_class_counts(datasets)
    if preview_path:
        write_dataset_preview(preview_path, datasets, seed)
        stderr.print(f"Sheet: {preview_path}", soft_wrap=True)


def _print_adapters() -> None:
    rows = []
    for name in plugins.list_names("datasets"):
        try:
            docstring = inspect.getdoc(plugins.load_plugin("datasets", name)) or ""
            rows.append([name, docstring.partition("\n")[0]])
        except PetDinoError as error:
            rows.append([name, str(error)])
    print_table(["Adapter", "Reads"], rows, numbers=False)


def _open_splits(location: str, split: str | None) -> list[Dataset]:
    """Open `split`, or every split. One that fails, for example because it was not downloaded, is skipped."""
    datasets = []
    errors = []
    split_names = [split] if split else list(detect_adapter(location)[1].splits())
    for name in split_names:
        try:
            datasets.append(open_dataset(location, name, quiet=True, progress=show_progress))
        except PetDinoError as error:
            errors.append(error)
    if not datasets:
        raise errors[0]
    for split_error in errors:
        stderr.print(f"Skipped a split: {split_error}", style="yellow", soft_wrap=True)
    return datasets


def _print_split_counts(datasets_by_name: dict[str, Dataset]) -> None:
    rows = []
    for name, dataset in datasets_by_name.items():
        counts = (len(dataset), (dataset.box_counts == 0).sum(), dataset.box_counts.sum(), len(dataset.class_names))
        rows.append([name, *(f"{count:,}" for count in counts)])
    print_table(["Split", "Images", "Without a box", "Boxes", "Classes"], rows)
    if rows := [[name, reason] for name, dataset in datasets_by_name.items() for reason in dataset.left_out]:
        print_table(["Split", "Left out"], rows, numbers=False)


def _print_class_counts(datasets: list[Dataset]) -> None:
    split_counts = []
    totals: Counter[str] = Counter()
    for dataset in datasets:
        counts = dict(zip(dataset.class_names, dataset.count_boxes_by_class().tolist(), strict=True))
        split_counts.append(counts)
        totals.update(counts)
    names = list(totals)
    if len(names) > MAX_CLASS_ROWS:
        names = [name for name, _ in totals.most_common(MAX_CLASS_ROWS)]
    rows = [[name, *(f"{counts.get(name, 0):,}" for counts in split_counts)] for name in names]
    print_table(["Boxes by class", *(dataset.split for dataset in datasets)], rows)
    if len(names) < len(totals):
        empty_count = list(totals.values()).count(0)
        stdout.print(f"The most frequent of {len(totals):,} classes; {empty_count:,} have no box. --sheet lists all.")
