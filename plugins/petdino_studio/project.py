"""The open project: applies edits one at a time, saves each, and reports what has changed since a revision."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from petdino_core.files import lock_directory
from petdino_studio.operations import Operation
from petdino_studio.project_state import ProjectState, read_state, write_state

_DISPLAYED_FIELDS = "classes", "annotations", "bank_key", "fit"
"""A change to one of these makes a new revision, which every page loads."""


class Project:
    """`state` is replaced, and never mutated, so a reader needs no lock."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._path = directory / "work.json"
        self.state = read_state(self._path) if self._path.exists() else ProjectState()
        self._lock = threading.Lock()
        self._initial_revision = self.state.revision
        self._image_revisions: dict[str, int] = {}
        """By image id: the revision that last changed its annotations, if later than `_initial_revision`."""

    @contextmanager
    def edit_state(self) -> Iterator[ProjectState]:
        """Yield a copy of the state, which is saved if the block succeeds and has changed it."""
        with self._lock:
            old = self.state
            new = old.model_copy()
            new.classes = old.classes.copy()
            new.annotations = old.annotations.copy()
            new.synced_keys = old.synced_keys.copy()
            yield new
            if new == old:
                return
            if any(getattr(new, name) != getattr(old, name) for name in _DISPLAYED_FIELDS):
                new.revision += 1
            write_state(self._path, new)
            for image_id in old.annotations.keys() | new.annotations.keys():
                if old.annotations.get(image_id) is not new.annotations.get(image_id):
                    self._image_revisions[image_id] = new.revision
            self.state = new

    def apply_operations(self, operations: Iterable[Operation]) -> bool:
        """Apply all of `operations`, or none if one is invalid. Return whether they changed the state."""
        with self.edit_state() as state:
            revision = state.revision
            for operation in operations:
                operation.apply_to(state)
        return state.revision != revision

    def get_changes(self, since_revision: int = -1) -> dict[str, Any]:
        """Return the state that a page shows. If `is_partial`, it omits the annotations that have not changed."""
        with self._lock:
            state = self.state
            is_partial = self._initial_revision <= since_revision <= state.revision
            changed_ids = [key for key, revision in self._image_revisions.items() if revision > since_revision]
        image_ids = changed_ids if is_partial else state.annotations
        annotations = {image_id: state.get_annotations(image_id).model_dump() for image_id in image_ids}
        fields = state.model_dump(include={"revision", "classes", "bank_key"})
        return fields | {"annotations": annotations, "is_partial": is_partial}


@contextmanager
def open_project(directory: Path) -> Iterator[Project]:
    """Yield the project in `directory`, which is locked against a second studio."""
    with lock_directory(directory, f"Another studio is using {directory}; open its page, or stop it."):
        yield Project(directory)
