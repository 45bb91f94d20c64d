"""A run's reviewed labels, in its `reviewed/` directory: `labels.json`, and a copy of each of their images."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from petdino_core.data.images import OUTPUT_MARKER, read_header
from petdino_core.errors import PetDinoError
from petdino_core.files import check_format_version, compute_file_digest, write_atomically
from petdino_core.labelling.inputs import Inputs
from petdino_core.labelling.user_annotations import Box, UserAnnotations

FORMAT_VERSION = 1
STORE_DIRECTORY = "reviewed"


@dataclass(frozen=True)
class ReviewedImage:
    name: str
    """Its name among the inputs when it was last saved."""
    file_name: str
    """The name of its copy in the store's directory."""
    size: tuple[int, int]
    annotations: UserAnnotations
    imported_hash: str = ""
    """A hash of the annotations that `LabelStore.import_labels` last received for it."""


class LabelStore:
    """Each change is merged under the store's own lock, so it may be made while a run is in progress.

    Images are keyed by the SHA-256 of their file. Nothing is created on disk before the first change.
    """

    def __init__(self, run_directory: str | Path) -> None:
        self.directory = Path(run_directory) / STORE_DIRECTORY
        self.path = self.directory / "labels.json"

    def load(self) -> dict[str, ReviewedImage]:
        """Return every stored image by its digest, including those whose annotations are not complete."""
        if not self.path.exists():
            return {}
        try:
            stored = json.loads(self.path.read_bytes())
            check_format_version(self.path, stored["version"], FORMAT_VERSION)
            return {digest: _parse_image(record) for digest, record in stored["images"].items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise PetDinoError(f"{self.path} is corrupt; restore it from a backup, or move it.") from error

    def find_annotations(self, inputs: Inputs) -> dict[str, UserAnnotations]:
        """Return the stored annotations of `inputs`, by input name."""
        images = self.load()
        copies = [self.directory / image.file_name for image in images.values()]
        file_sizes = {path.stat().st_size for path in copies} if all(map(Path.exists, copies)) else None
        digests = inputs.compute_digests(file_sizes)
        return {name: images[digest].annotations for name, digest in digests.items() if digest in images}

    def save(self, root: Path, changes: Mapping[str, UserAnnotations | None]) -> None:
        """Set the annotations of the images named relative to `root`, or delete them with None. Others are kept."""
        with self._edit_images() as images:
            for name, annotations in changes.items():
                digest = compute_file_digest(root / name)
                if annotations is None:
                    images.pop(digest, None)
                else:
                    imported_hash = images[digest].imported_hash if digest in images else ""
                    images[digest] = self._add_image(root, name, digest, annotations, imported_hash)

    def import_labels(self, root: Path, labels: Mapping[str, UserAnnotations]) -> None:
        """Like `save`, but repeating an image's last import does not undo the corrections made since."""
        if not labels:
            return
        with self._edit_images() as images:
            for name, annotations in labels.items():
                digest = compute_file_digest(root / name)
                imported_hash = hashlib.sha256(json.dumps(_format_annotations(annotations)).encode()).hexdigest()[:16]
                if digest not in images or images[digest].imported_hash != imported_hash:
                    images[digest] = self._add_image(root, name, digest, annotations, imported_hash)

    def exists(self) -> bool:
        return (self.directory / OUTPUT_MARKER).exists()

    def check_directory(self) -> None:
        """Raise an error if the store's directory holds someone else's files."""
        # List first: a concurrent writer creates the marker before any other file.
        if any(self.directory.glob("*")) and not self.exists() and not self.path.exists():
            raise PetDinoError(f"{self.directory} is not from a petdino run; move it, or choose another --out.")

    def _add_image(
        self, root: Path, name: str, digest: str, annotations: UserAnnotations, imported_hash: str
    ) -> ReviewedImage:
        size = read_header(root / name).size
        file_name = digest[:32] + PurePosixPath(name).suffix.lower()
        if not (self.directory / file_name).exists():
            with write_atomically(self.directory / file_name) as temporary_path:
                shutil.copyfile(root / name, temporary_path)
        return ReviewedImage(name, file_name, size, annotations, imported_hash)

    @contextmanager
    def _edit_images(self) -> Iterator[dict[str, ReviewedImage]]:
        self.check_directory()
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / OUTPUT_MARKER).touch()
        with FileLock(self.directory / ".lock"):
            images = self.load()
            earlier_files = {image.file_name for image in images.values()}
            yield images
            records = {digest: _format_image(image) for digest, image in sorted(images.items())}
            with write_atomically(self.path, durable=True) as temporary_path:
                temporary_path.write_text(json.dumps({"version": FORMAT_VERSION, "images": records}))
            for file_name in earlier_files - {image.file_name for image in images.values()}:
                (self.directory / file_name).unlink(missing_ok=True)


def _format_annotations(annotations: UserAnnotations) -> dict[str, Any]:
    boxes = [{"label": box.name, "box": list(map(float, box.corners)), "crowd": box.crowd} for box in annotations.boxes]
    removed = [list(map(float, corners)) for corners in annotations.removed]
    return {"complete": annotations.complete, "boxes": boxes, "removed": removed}


def _format_image(image: ReviewedImage) -> dict[str, Any]:
    record = {"name": image.name, "file": image.file_name, "size": image.size, "imported": image.imported_hash}
    return record | _format_annotations(image.annotations)


def _parse_image(record: dict[str, Any]) -> ReviewedImage:
    boxes = [Box(box["label"], box["box"], crowd=box["crowd"]) for box in record["boxes"]]
    annotations = UserAnnotations(boxes, tuple(record["removed"]), record["complete"])
    file_name = PurePosixPath(record["file"]).name
    return ReviewedImage(record["name"], file_name, tuple(record["size"]), annotations, record["imported"])
