"""Prints the totals of `petdino detect`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from petdino_core import labelling

_MAX_CLASS_ROWS = 30
"""With more classes than this, the table omits those with no detections."""


def print_image_summary(summary: labelling.Summary, console: Console) -> None:
    table = _make_table(["Detections", "Images", "Threshold"])
    for name, count in summary.counts.items():
        if count or len(summary.counts) <= _MAX_CLASS_ROWS:
            threshold = f"{summary.thresholds[name]:.2g}" if name in summary.thresholds else ""
            table.add_row(name, f"{count:,}", f"{summary.image_counts[name]:,}", threshold)
    console.print(table)
    clauses = [f"{summary.counts.total():,} found in {_format_count(summary.image_count, 'image')}"]
    if omitted_count := len(summary.counts) - table.row_count:
        clauses.append(f"none of the other {omitted_count:,} classes")
    if summary.reviewed_count:
        clauses.append(f"{summary.reviewed_count:,} reviewed")
    if summary.reused_count:
        clauses.append(f"{summary.reused_count:,} already done")
    if summary.skipped:
        clauses.append(f"{len(summary.skipped):,} not read")
    console.print("; ".join(clauses) + ".", soft_wrap=True)


def print_video_summary(summaries: Sequence[Any], console: Console) -> None:
    """Print the sums of the video plugin's summaries."""
    read_summaries = [summary for summary in summaries if summary.frame_count]
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for summary in read_summaries:
        for quantity, counts in summary.counts.items():
            totals[quantity].update(counts)
    thresholds = read_summaries[0].thresholds
    table = _make_table([*map(str.capitalize, totals), "Threshold"])
    for name, threshold in thresholds.items():
        if totals["detections"][name] or len(thresholds) <= _MAX_CLASS_ROWS:
            table.add_row(name, *(f"{counts[name]:,}" for counts in totals.values()), f"{threshold:.2g}")
    console.print(table)
    noun = "object" if "objects" in totals else "detection"
    frames = _format_count(sum(summary.frame_count for summary in summaries), "frame")
    found = _format_count(totals[f"{noun}s"].total(), noun)
    clauses = [f"{found} in {frames} of {_format_count(len(read_summaries), 'video')}"]
    if reused_count := sum(summary.reused_count for summary in summaries):
        clauses.append(f"{_format_count(reused_count, 'frame')} already done")
    if problem_count := sum(bool(summary.problem) for summary in summaries):
        clauses.append(f"{_format_count(problem_count, 'video')} not read in full")
    console.print("; ".join(clauses) + ".", soft_wrap=True)


def _make_table(headings: Sequence[str]) -> Table:
    return Table("Class", *(Column(heading, justify="right") for heading in headings), box=None, pad_edge=False)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
