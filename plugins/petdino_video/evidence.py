"""The evidence that a track is a real object: the sum over its frames of the log odds ratio to the threshold."""

import math
from dataclasses import dataclass

from petdino_video.settings import TrackerSettings

_MAX_LOG_ODDS_RATIO = 3
"""Limits what one frame can outweigh."""
_MAX_FRAME_SECONDS = 0.1
"""However far apart the frames are, a sustained interval needs several."""


@dataclass(eq=False, slots=True)
class Evidence:
    """A frame in which the object is in view but undetected counts as one with the weakest usable candidate."""

    settings: TrackerSettings
    leading_miss_count: int
    """The recent frames, before the first detection, that had its position in view."""
    trailing_miss_count: int = 0
    total: float = 0
    """From the first detection to the latest."""
    interval_total: float = 0
    """The largest sum, weighted by seconds, over an interval that ends at the current frame."""
    is_sustained: bool = False

    def add_detection(self, odds_ratio: float, elapsed_seconds: float) -> None:
        value = min(math.log(odds_ratio), _MAX_LOG_ODDS_RATIO)
        self.total += value + self.trailing_miss_count * math.log(self.settings.min_odds_ratio)
        self.trailing_miss_count = 0
        self._extend_interval(value, elapsed_seconds)

    def add_miss(self, elapsed_seconds: float) -> None:
        self.trailing_miss_count += 1
        self._extend_interval(math.log(self.settings.min_odds_ratio), elapsed_seconds)

    def is_sufficient(self, has_moved: bool) -> bool:
        """An object that has moved may have been elsewhere before and after its detections."""
        miss_count = 0 if has_moved else self.leading_miss_count + self.trailing_miss_count
        total = self.total + miss_count * math.log(self.settings.min_odds_ratio)
        return self.is_sustained or total > self.settings.min_evidence

    def _extend_interval(self, value: float, elapsed_seconds: float) -> None:
        self.interval_total = max(0, self.interval_total + value * min(elapsed_seconds, _MAX_FRAME_SECONDS))
        self.is_sustained |= self.interval_total >= self.settings.min_sustained_evidence
