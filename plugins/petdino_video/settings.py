"""The options of a run over videos."""

from collections.abc import Sequence
from dataclasses import dataclass

from petdino_core.errors import UsageError
from petdino_video.crossings import Line

FORMAT_FILES = {"mot": "mot.txt", "cvat-video": "cvat.xml"}


@dataclass(frozen=True, kw_only=True)
class TrackerSettings:
    """An odds ratio is a score's odds divided by those of its class's threshold, so 1 is at the threshold.

    `tests/benchmarks/video.py fit` compares values on training photos.
    """

    min_odds_ratio: float = 1 / 3
    """A weaker candidate is ignored. One from here to the threshold can continue a track, but not start one."""
    min_weighted_iou: float = 0.15
    """For a detection to continue a track: its IoU with the predicted box, times its confidence from 0.5 to 1."""
    min_weak_iou: float = 0.3
    """The same for a candidate under the threshold, without the weight."""
    min_stationary_iou: float = 0.25
    """For a box to be at the position of a stationary object."""
    moving_timeout_seconds: float = 1
    """A track ends after this long without a detection. An object that stays in place this long is stationary."""
    stationary_timeout_seconds: float = 5
    """A stationary object is forgotten after this long in view without a detection."""
    min_evidence: float = 1
    """An object is counted if the sum of its frames' log odds ratios exceeds this."""
    min_sustained_evidence: float = 1.5
    """It is also counted if, over some interval, their integral in seconds reaches this, however long it is weak."""


@dataclass(frozen=True, kw_only=True)
class VideoSettings:
    stride: int = 1
    """The model runs on the frames whose index is a multiple of this."""
    track: bool = True
    lines: Sequence[Line] = ()
    """Segments whose crossings are counted."""
    formats: Sequence[str] = ()
    """Exports to add, from `FORMAT_FILES`."""
    draw: bool = True
    """Whether to write an annotated video."""
    tracker: TrackerSettings = TrackerSettings()

    def __post_init__(self) -> None:
        if not isinstance(self.stride, int) or self.stride < 1:
            raise UsageError(f"stride must be an integer from 1, not {self.stride!r}.")
        if unknown_formats := set(self.formats) - FORMAT_FILES.keys():
            raise UsageError(f"Videos have no format {min(unknown_formats)!r}; choose from {', '.join(FORMAT_FILES)}.")
        if not self.track and (self.lines or self.formats):
            option = "--line" if self.lines else f"--format {self.formats[0]}"
            raise UsageError(f"{option} needs tracks; remove --no-track.")
