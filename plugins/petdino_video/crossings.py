"""Crossings of a line segment by the centres of a track's boxes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass

from petdino_core.errors import UsageError

_HYSTERESIS = 0.2
"""A centre changes sides once it is past the line by this fraction of its box, so that jitter is not a crossing."""


@dataclass(frozen=True)
class Line:
    """A segment in pixels of the upright frame."""

    x1: float
    y1: float
    x2: float
    y2: float

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, astuple(self))) or math.hypot(self.x2 - self.x1, self.y2 - self.y1) < 2:
            raise UsageError(f"--line {self} needs two distinct points, x1,y1,x2,y2, in pixels.")

    def __str__(self) -> str:
        return ",".join(f"{value:g}" for value in astuple(self))

    @property
    def is_vertical(self) -> bool:
        return abs(self.y2 - self.y1) >= abs(self.x2 - self.x1)

    @property
    def directions(self) -> tuple[str, str]:
        """The names of the two directions in which it is crossed, on the screen."""
        return ("left", "right") if self.is_vertical else ("up", "down")

    def intersects_frame(self, size: tuple[int, int]) -> bool:
        """Whether the segment's bounding box overlaps a frame of this size."""
        is_beside = min(self.x1, self.x2) >= size[0] or min(self.y1, self.y2) >= size[1]
        return not is_beside and max(self.x1, self.x2) > 0 and max(self.y1, self.y2) > 0

    def find_crossings(self, boxes: Iterable[Sequence[float]]) -> Iterator[tuple[int, str]]:
        """For each crossing by one track, yield the index of its first box beyond the line, and the direction."""
        length = math.hypot(self.x2 - self.x1, self.y2 - self.y1)
        tangent_x = (self.x2 - self.x1) / length
        tangent_y = (self.y2 - self.y1) / length
        sign = math.copysign(1, tangent_y if self.is_vertical else -tangent_x)  # Right and down are positive.
        side = None
        crossing_index = None
        previous_distance = previous_position = 0.0
        for index, (left, top, right, bottom) in enumerate(boxes):
            x = (left + right) / 2 - self.x1
            y = (top + bottom) / 2 - self.y1
            distance = sign * (x * tangent_y - y * tangent_x)
            position = x * tangent_x + y * tangent_y
            if index and (distance > 0) != (previous_distance > 0):
                fraction = previous_distance / (previous_distance - distance)
                intersection = previous_position + fraction * (position - previous_position)
                crossing_index = index if 0 <= intersection <= length else None
            if abs(distance) > _HYSTERESIS * (abs(tangent_y) * (right - left) + abs(tangent_x) * (bottom - top)):
                if side not in (None, distance > 0) and crossing_index is not None:
                    yield crossing_index, self.directions[distance > 0]
                side = distance > 0
            previous_distance = distance
            previous_position = position
