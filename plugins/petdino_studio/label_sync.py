"""Keeps the project's marks and the reviewed labels in its run's directory equal, whichever side changes."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from petdino_core import PetDinoError
from petdino_core.data import read_header
from petdino_core.files import get_file_signature
from petdino_core.labelling import LabelStore, ReviewedImage, UserAnnotations
from petdino_studio.label_merging import add_labels, replace_labels
from petdino_studio.project import Project
from petdino_studio.project_state import ProjectState, compute_key, get_file_digest

_NO_LABELS = UserAnnotations([], complete=False)


class LabelSynchronizer:
    """A three-way merge of each image, whose base is `ProjectState.synced_keys`."""

    def __init__(self, project: Project, root: Path, image_names: Mapping[str, str]) -> None:
        self._project = project
        self._root = root
        self._image_names = image_names
        self._synced_version: object = None

    def attach_run(self, directory: Path) -> None:
        """Share labels with the run in `directory` from now on, starting with the union of both sides."""
        LabelStore(directory).check_directory()
        directory.mkdir(parents=True, exist_ok=True)
        with self._project.edit_state() as state:
            if state.run_directory != str(directory):
                state.run_directory = str(directory)
                state.synced_keys = {}
        self.synchronize_labels()

    def synchronize_labels(self) -> None:
        """A run's directory that has been moved or deleted is not recreated."""
        directory = self._project.state.run_directory
        if directory is None or not Path(directory).is_dir():
            return
        store = LabelStore(directory)
        if self._synced_version == (self._project.state.revision, directory, get_file_signature(store.path)):
            return
        with self._project.edit_state() as state:
            if state.run_directory != directory:
                return
            # Taken before the store is written, so the next call also sees a concurrent change to it.
            version = state.revision, directory, get_file_signature(store.path)
            if changes := self._merge_store(state, store):
                store.save(self._root, changes)
        self._synced_version = version

    def _merge_store(self, state: ProjectState, store: LabelStore) -> dict[str, UserAnnotations | None]:
        """Update `state`, and return the changes to save in `store`, by image name."""
        stored_images = store.load()
        stored_labels = {digest: image.annotations for digest, image in stored_images.items()}
        digests = self._find_digests(state, store, stored_images)
        own_keys = {image_id: _compute_labels_key(state.get_labels(image_id)) for image_id in digests}
        empty_key = _compute_labels_key(_NO_LABELS)
        changes: dict[str, UserAnnotations | None] = {}
        # Identical files share their labels, so the edited ones come first and the others follow them.
        for image_id in sorted(digests, key=lambda key: own_keys[key] == state.synced_keys.get(key, empty_key)):
            digest = digests[image_id]
            stored = stored_labels.get(digest, _NO_LABELS)
            stored_key = _compute_labels_key(stored)
            base_key = state.synced_keys.pop(image_id, empty_key)
            # An image that the store lacks is saved again: a deleted store must not delete the user's work.
            if digest in stored_labels and stored_key not in (base_key, own_keys[image_id]):
                if own_keys[image_id] == base_key:
                    replace_labels(state, image_id, stored)
                else:
                    add_labels(state, image_id, stored)
            labels = state.get_labels(image_id)
            key = _compute_labels_key(labels)
            if key != stored_key:
                try:
                    read_header(self._root / self._image_names[image_id])
                except PetDinoError:  # The store cannot hold an unreadable image, and a run skips it.
                    continue
                stored_labels[digest] = labels
                changes[self._image_names[image_id]] = None if key == empty_key else labels
            if key != empty_key:
                state.synced_keys[image_id] = key
        return changes

    def _find_digests(
        self, state: ProjectState, store: LabelStore, stored_images: Mapping[str, ReviewedImage]
    ) -> dict[str, str]:
        """Return the digests, by image id, of the readable images that may have labels on either side."""
        signatures = [get_file_signature(store.directory / image.file_name) for image in stored_images.values()]
        file_sizes = {signature[0] if signature else None for signature in signatures}
        digests = {}
        for image_id, name in self._image_names.items():
            is_annotated = image_id in state.annotations or image_id in state.synced_keys
            if not is_annotated and not file_sizes:
                continue
            with suppress(OSError):
                if is_annotated or None in file_sizes or (self._root / name).stat().st_size in file_sizes:
                    digests[image_id] = get_file_digest(self._root / name)
        return digests


def _compute_labels_key(labels: UserAnnotations) -> str:
    boxes = sorted((box.name, *map(float, box.corners), box.crowd) for box in labels.boxes)
    return compute_key((boxes, sorted(tuple(map(float, corners)) for corners in labels.removed), labels.complete))
