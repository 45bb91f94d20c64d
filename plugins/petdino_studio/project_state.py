"""The user's classes and annotations, and their file, `work.json`. Each field's `alias` is its version 1 key.

Keys that the first release did not write are optional, and omitted while they have their default value.
"""

import hashlib
import json
import operator
import os
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat, StringConstraints

from petdino_core.errors import PetDinoError
from petdino_core.files import check_format_version, compute_file_digest, get_file_signature, write_atomically
from petdino_core.labelling import Box, UserAnnotations

FORMAT_VERSION = 1

type MarkKind = Literal["example", "accepted", "not", "removed"]
"""Examples and negatives ("not") make the prompts. Accepted and removed boxes only correct their own image."""
type ClassStatus = Literal["active", "removed", "discarded"]
"""A removed class keeps its marks, and can be restored. A class is discarded by undoing its creation."""
type ClassName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
type Threshold = Annotated[float, Field(ge=0, le=1)]
type Key = Annotated[str, StringConstraints(pattern="^[0-9a-f]+$")]


class ClassDefinition(BaseModel, frozen=True):
    id: str
    """Marks refer to this, so that renaming or removing a class does not change them."""
    name: ClassName
    """Unique among the active classes."""
    threshold: Threshold | None = None
    """None until the user sets it."""
    status: Annotated[ClassStatus, Field(exclude_if=lambda status: status == "active")] = "active"
    aliases: Annotated[tuple[str, ...], Field(exclude_if=operator.not_)] = ()
    """The ids with which other tabs concurrently created a class of this name."""


class UserMark(BaseModel, frozen=True, validate_by_name=True):
    """A mark is identified by its value."""

    kind: MarkKind
    class_id: Annotated[str | None, Field(alias="owner")] = None
    box: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    crowd: bool = False


class ImageAnnotations(BaseModel, frozen=True):
    marks: tuple[UserMark, ...] = ()
    done: bool = False
    """The marks cover every object, so detections are ignored."""


class FitRecord(BaseModel, frozen=True):
    file_key: Key
    """Identifies the fitted bank in the work directory."""
    examples_key: str
    """The fit applies while the examples have this hash, which excludes class names and the order of marks."""
    class_ids: dict[str, str]
    """By the class's name in the fitted bank."""


class ProjectState(BaseModel, validate_by_name=True):
    revision: int = 0
    classes: list[ClassDefinition] = []
    bank_key: Annotated[Key | None, Field(alias="bank")] = None
    """Identifies the copy of the opened banks in the work directory."""
    annotations: Annotated[dict[str, ImageAnnotations], Field(alias="sheets")] = {}
    """By image id."""
    version: int = FORMAT_VERSION
    run_directory: Annotated[str | None, Field(alias="run_folder")] = None
    """The run whose reviewed labels the studio shares, and which it may restart when the prompts have changed."""
    synced_keys: Annotated[dict[str, str], Field(exclude_if=operator.not_)] = {}
    """By image id: a hash of its labels when they last equalled those in `run_directory`."""
    fit: Annotated[FitRecord | None, Field(exclude_if=operator.not_)] = None

    @property
    def class_names(self) -> dict[str, str]:
        """The names of the active classes, by id."""
        return {item.id: item.name for item in self.classes if item.status == "active"}

    @property
    def thresholds(self) -> dict[str, float]:
        """The thresholds that the user has set, by class name."""
        active_classes = (item for item in self.classes if item.status == "active")
        return {item.name: item.threshold for item in active_classes if item.threshold is not None}

    def get_annotations(self, image_id: str) -> ImageAnnotations:
        return self.annotations.get(image_id) or ImageAnnotations()

    def get_marks(self, image_id: str) -> list[tuple[UserMark, str | None]]:
        """Return an image's marks with their class names, omitting the marks of removed classes."""
        names: dict[str | None, str | None] = {None: None}
        names.update(self.class_names.items())
        return [(mark, names[mark.class_id]) for mark in self.get_annotations(image_id).marks if mark.class_id in names]

    def get_labels(self, image_id: str) -> UserAnnotations:
        """Return an image's marks in the form that a run stores."""
        marks = self.get_marks(image_id)
        return UserAnnotations(
            [Box(name, list(mark.box), crowd=mark.crowd) for mark, name in marks if name],
            removed=[mark.box for mark, name in marks if not name],
            complete=self.get_annotations(image_id).done,
        )


def compute_key(value: object) -> str:
    """Hash `value`'s repr. Image ids and the names of stored files depend on this."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def get_file_digest(path: Path) -> str:
    """Return a file's SHA-256, which is recomputed only if its signature has changed."""
    return _compute_cached_digest(path, tuple(get_file_signature(path) or ()))


@lru_cache(100_000)
def _compute_cached_digest(path: Path, _signature: tuple[int, ...]) -> str:
    return compute_file_digest(path)


def get_default_work_directory(image_directory: Path) -> Path:
    """Return a path in the user's data directory: `image_directory` is never written to, and a cache may be deleted."""
    data_directory = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    resolved = image_directory.resolve()
    return data_directory / "petdino/studio" / f"{resolved.name[:40]}-{compute_key(str(resolved))}"


def read_state(path: Path) -> ProjectState:
    try:
        stored = json.loads(path.read_bytes())
        check_format_version(path, stored["version"], FORMAT_VERSION)
        return ProjectState.model_validate(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise PetDinoError(f"{path} is corrupt; move it, or give another --work directory.") from error


def write_state(path: Path, state: ProjectState) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(state.model_dump_json(by_alias=True), encoding="utf-8")
