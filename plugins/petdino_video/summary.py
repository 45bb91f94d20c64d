"""The totals of each video, and the counts.csv that lists them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from petdino_core.labelling import format_csv_row


@dataclass(frozen=True)
class VideoSummary:
    name: str
    """Relative to the inputs' common directory."""
    frame_count: int = 0
    """The frames that have results, which is 0 if the file could not be read."""
    reused_count: int = 0
    """The frames on which the model did not have to run."""
    thresholds: dict[str, float] = field(default_factory=dict)
    """By class name, in the prompts' order."""
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """By quantity and class name. The quantities are "objects", "detections", and "line 1 left" and the like."""
    problem: str = ""
    """Why the file could not be read, or not all of it."""


def format_counts_csv(summaries: Sequence[VideoSummary]) -> Iterator[str]:
    """A row for each video and class. A quantity that was not measured is an empty cell, since 0 would be a result."""
    quantities = list(dict.fromkeys(quantity for summary in summaries for quantity in summary.counts))
    yield format_csv_row(["video", "class", *quantities, "problem"])
    for summary in summaries:
        for name in summary.thresholds or [""]:
            counts = (str(summary.counts.get(quantity, {}).get(name, "")) for quantity in quantities)
            yield format_csv_row([summary.name, name, *counts, summary.problem])
