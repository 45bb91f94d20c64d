"""The boxes that a user draws on an example image."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from petdino_core.errors import UsageError

type BoxesByName = Mapping[str, Any]
"""One box or several for each class: `{"jar": [(x1, y1, x2, y2), ...]}`."""


@dataclass(frozen=True)
class Mark:
    """One box on an example image. Its `repr` enters `Prompts.fingerprint`, so stored runs depend on these names."""

    name: str | None
    """The class, or None for a negative ("not this")."""
    box: tuple[float, float, float, float]
    """x1, y1, x2, y2 in pixels of the upright image."""
    crowd: bool = False
    """The box encloses a group. It contributes to the class's mean, but is ignored in fitting and scoring."""


def make_marks(boxes: BoxesByName, negatives: Any = ()) -> list[Mark]:
    marks = []
    for name, values in [*boxes.items(), (None, negatives)]:
        message = f"The boxes of {_describe_class(name)} must each be four numbers: x1,y1,x2,y2 in pixels."
        try:
            rows = np.atleast_2d(np.asarray(values, dtype=float))
        except (TypeError, ValueError) as error:
            raise UsageError(message) from error
        if rows.size == 0 and name is not None:
            raise UsageError(f"The class {name!r} has no example box.")
        if rows.size and rows.shape[1:] != (4,):
            raise UsageError(message)
        marks += [Mark(name, tuple(row)) for row in rows.reshape(-1, 4).tolist()]
    return marks


def validate_mark(mark: Mark, size_wh: tuple[int, int]) -> Mark:
    """Clip a box that extends beyond the image, and reject an invalid one."""
    x1, y1, x2, y2 = map(float, mark.box)
    width, height = size_wh
    box = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
    if mark.name is not None and not (isinstance(mark.name, str) and mark.name.strip()):
        reason = "needs a class name"
    elif not all(map(math.isfinite, mark.box)):
        reason = "holds something other than a number"
    elif x2 <= x1 or y2 <= y1:
        reason = "needs x1 < x2 and y1 < y2; boxes are corners, x1,y1,x2,y2, not a corner and a size"
    elif x2 - x1 < 1 and y2 - y1 < 1:
        reason = "is under a pixel in size; boxes are in pixels, not fractions of the image"
    elif max(box[2] - box[0], 0) * max(box[3] - box[1], 0) < (x2 - x1) * (y2 - y1) / 2:
        reason = f"lies mostly outside its image, which is {width}x{height} when upright"
    else:
        return Mark(mark.name, box, mark.crowd)
    raise UsageError(f"The box {x1:g},{y1:g},{x2:g},{y2:g} of {_describe_class(mark.name)} {reason}.")


def stack_boxes(marks: Sequence[Mark]) -> Tensor:
    return torch.tensor([mark.box for mark in marks], dtype=torch.float32).view(-1, 4)


def _describe_class(name: str | None) -> str:
    return '"not this"' if name is None else repr(name)
