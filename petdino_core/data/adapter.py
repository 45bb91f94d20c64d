"""The interface of a `petdino.datasets` plugin, which lists a layout's splits and translates one into records."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from math import nan
from pathlib import Path
from typing import Any, NamedTuple

from petdino_core.data.sources import Sources
from petdino_core.errors import PetDinoError

WHOLE = "all"
"""The split name for a data set without splits."""

SPLIT_ALIASES = {
    "train": ("train", "training", "train2017", "train2014", "trainval"),
    "val": ("minival", "val", "valid", "validation", "val2017", "val2014"),
    "test": ("test", "testing", "test2017"),
}
"""The usual names of each split, the preferred one first."""

type Id = int | str


class AbsentSplitError(PetDinoError):
    """A split is listed, but none of its labelled images is on disk."""


class Category(NamedTuple):
    """A class. Labels are assigned in the order in which categories are yielded."""

    id: Id
    name: str
    frequency: str | None = None
    """LVIS's group: r, c or f."""
    caption: tuple[str, str, str] | None = None
    """For the text protocol: the prefix, the phrase that names the class, and the suffix."""
    placeholder: bool = False
    """Whether the category is omitted if it has no box."""
    borrowed: bool = False
    """Whether `id` refers to the evaluated data set's categories, and takes precedence over `name`."""


class Picture(NamedTuple):
    id: Id
    name: str
    path: str | Path | bytes | None
    """The image file, its contents if they are embedded, or None if it is not on disk."""
    size: tuple[int, int] | None = None
    """The width and height that the box coordinates refer to: (1, 1) if normalized, None for the upright image's."""
    negatives: Sequence[Id] | None = None
    """In a federated set, the classes known to be absent."""
    not_exhaustive: Sequence[Id] = ()
    """In a federated set, the classes of which only some objects are annotated."""


class Box(NamedTuple):
    image_id: Id
    category_id: Id
    x1: float
    y1: float
    x2: float
    y2: float
    crowd: bool = False
    """Whether scoring ignores the box: it causes neither a false negative nor a false positive."""
    area: float = nan
    """The object's area for scoring, if it differs from the box's."""


class Dropped(NamedTuple):
    """Counts one item that the adapter omitted."""

    reason: str


Record = Category | Picture | Box | Dropped


class Adapter(ABC):
    """The first line of a subclass's docstring describes it in `petdino datasets`."""

    overrules: tuple[str, ...] = ()
    """The adapters over which this one takes precedence when both recognize a location."""

    uses_image_root = False
    """Whether `read` uses `Sources.image_root`."""

    is_reviewed = False
    """Whether a person has reviewed every image, so that one without a box holds no object."""

    def __init__(self, location: Path) -> None:
        self.location = location

    @abstractmethod
    def splits(self) -> Mapping[str, Any]:
        """Map each split's name to the argument of `read`; empty for another layout. Called for every location."""

    @abstractmethod
    def read(self, split: Any, sources: Sources) -> Iterator[Record]:
        """Yield a split's records in any order. KeyError, TypeError and ValueError are reported with file and line."""

    def list_members(self) -> Mapping[str, Path]:
        """For a suite of data sets, map each member's name to its location."""
        return {}


def get_split_role(name: str) -> str | None:
    """Return train, val or test for a name such as `valid` or `shelves_train`, and otherwise None."""
    words = re.split(r"[\W_]+", name.lower())
    return next((role for role, aliases in SPLIT_ALIASES.items() if any(word in aliases for word in words)), None)


def match_split(requested: str, names: Sequence[str]) -> str | None:
    """Return the one of `names` that equals `requested` or an alias of it, or else the only one with that role."""
    names_by_lowercase = {name.lower(): name for name in names}
    for alias in (requested.lower(), *SPLIT_ALIASES.get(requested, ())):
        if alias in names_by_lowercase:
            return names_by_lowercase[alias]
    matches = [name for name in names if get_split_role(name) == requested]
    return matches[0] if len(matches) == 1 else None
