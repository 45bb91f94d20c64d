"""The axis-aligned bounding boxes of annotated shapes."""

import math
from collections.abc import Iterable

type Point = tuple[float, float]
type Corners = tuple[float, float, float, float]
"""x1, y1, x2, y2."""


def bound_points(points: Iterable[Point]) -> Corners:
    x_values, y_values = zip(*points, strict=True)
    return min(x_values), min(y_values), max(x_values), max(y_values)


def bound_boxes(boxes: Iterable[Corners]) -> Corners:
    return bound_points(point for x1, y1, x2, y2 in boxes for point in ((x1, y1), (x2, y2)))


def bound_rotated_box(box: Corners, degrees: float, pivot: Point | None = None) -> Corners:
    """Rotate `box` clockwise about `pivot`, by default its centre."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    pivot_x, pivot_y = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    offsets = [(x - pivot_x, y - pivot_y) for x in (x1, x2) for y in (y1, y2)]
    return bound_points((pivot_x + x * cosine - y * sine, pivot_y + x * sine + y * cosine) for x, y in offsets)


def bound_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Corners:
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cosine, radius_y * sine)
    half_height = math.hypot(radius_x * sine, radius_y * cosine)
    return x - half_width, y - half_height, x + half_width, y + half_height
