"""A bank's accuracy, estimated by cross-validation on its example images. Values are in percent."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Interval:
    """A point estimate and its uncertainty interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_fractions(cls, value: float, low: float, high: float) -> Interval:
        return cls(*(round(100 * float(min(max(x, 0), 1)), 1) for x in (value, min(low, value), max(high, value))))

    def __str__(self) -> str:
        return f"{self.value:.0f} ({self.low:.0f} to {self.high:.0f})"


@dataclass(frozen=True)
class ClassEstimate:
    precision: float
    recall: float
    ap50: float


@dataclass(frozen=True)
class Estimate:
    images: int
    precision: Interval
    """Over all boxes, at the bank's thresholds."""
    recall: Interval
    ap50: Interval
    """The mean over classes."""
    ap: Interval
    ap_by_kind: dict[str, float]
    """The held-out AP of each `Bank.kind` that was tried, which decided between them."""
    classes: dict[str, ClassEstimate]
    """The classes with examples in at least two images."""
