"""Progress reporting without printing: long loops iterate through the caller's `ProgressTracker`."""

from collections.abc import Iterable
from typing import Protocol


class ProgressTracker(Protocol):
    def __call__[T](self, items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]: ...


def no_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    return items
