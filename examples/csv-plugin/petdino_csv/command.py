from collections import defaultdict
from statistics import median

import typer

lazy from petdino_core import open_dataset  # Lazy, so that `petdino --help` does not import NumPy.

app = typer.Typer(add_completion=False)


@app.command("box-sizes")
def print_box_sizes(location: str) -> None:
    """Print each class's median box size in pixels."""
    dataset = open_dataset(location)
    sizes_by_class = defaultdict(list)
    for sample in dataset:
        annotations = sample.annotations()
        for label, (x1, y1, x2, y2) in zip(annotations.labels, annotations.boxes, strict=True):
            sizes_by_class[dataset.class_names[label]].append((x2 - x1, y2 - y1))
    for name, sizes in sizes_by_class.items():
        widths, heights = zip(*sizes, strict=True)
        print(f"{name}: {median(widths):.0f} x {median(heights):.0f}")
