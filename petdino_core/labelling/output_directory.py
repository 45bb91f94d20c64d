"""Writes into a run's directory without losing a finished output, or a file that someone else created or edited."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from petdino_core.data.images import OUTPUT_MARKER, read_image
from petdino_core.data.provenance import DETECTIONS_FILE
from petdino_core.errors import PetDinoError
from petdino_core.files import PARTIAL_PREFIX, compute_file_digest, get_file_signature, remove_path
from petdino_core.inference.store import Database, Table

DIGESTS_TABLE = "stamps"
"""By absolute path: a file's signature when it was last hashed, and its digest."""
_INCOMPLETE = ""
"""Recorded in place of a digest while the first detections.jsonl is being written."""
_PREVIOUS_PREFIX = ".previous-"
_PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_PNG_DEPTH_OFFSET = 24


@dataclass(frozen=True)
class ImageCopy:
    """A copy that trainers and browsers can read: the same bytes if they can, and else an upright 8-bit PNG."""

    source: Path

    @property
    def is_converted(self) -> bool:
        if self.source.suffix.lower() != ".png":
            return self.source.suffix.lower() not in _PORTABLE_SUFFIXES
        with self.source.open("rb") as file:
            header = file.read(_PNG_DEPTH_OFFSET + 1)
        return header.startswith(b"\x89PNG") and header[-1] > 8

    @property
    def suffix(self) -> str:
        return ".png" if self.is_converted else self.source.suffix


type OutputFile = tuple[str, Iterable[str] | ImageCopy]
"""A path relative to the run's directory, and either chunks of text or an image."""


class OutputDirectory:
    """An output is a file or a directory at the top level, such as `coco.json` or `yolo`.

    Files are staged in a hidden directory, and replace their predecessors only in `commit`.
    """

    def __init__(self, path: Path, database: Database, overwrite: bool) -> None:
        self.path = path
        self.database = database
        self._written_digests = database.open_table("written")
        """By relative path: its digest as the run wrote it, preceded by the old one while it is being replaced."""
        self._source_digests = database.open_table("copied")
        """By relative path of an image's copy: the digest of its source."""
        self._digests = database.open_table(DIGESTS_TABLE)
        self._overwrite = overwrite
        self._staging_directory = path / f"{PARTIAL_PREFIX}outputs"
        self._staged_sources: dict[str, str | None] = {}
        self._stale_names: set[str] = set()

    def list_written_files(self, output: str) -> list[str]:
        return [name for name in self._written_digests if name.partition("/")[0] == output]

    def is_edited(self, output: str) -> bool:
        """Whether a file of `output` was changed or deleted. One that was being replaced at a kill may be absent."""
        names = self.list_written_files(output)
        expected_names = (name for name in names if " " not in self._written_digests[name])
        return any(map(self._is_modified, names)) or not all((self.path / name).exists() for name in expected_names)

    def restore_previous(self) -> None:
        """Put back a directory that a kill has left between the two renames of its replacement."""
        for previous_path in self.path.glob(f"{_PREVIOUS_PREFIX}*"):
            path = self.path / previous_path.name.removeprefix(_PREVIOUS_PREFIX)
            if not path.exists():
                previous_path.replace(path)
            remove_path(previous_path)

    def check_output(self, output: str) -> None:
        """Raise now the error that `commit` would raise later."""
        path = self.path / output
        if path.is_dir() and not (path / OUTPUT_MARKER).exists() and any(path.iterdir()):
            raise PetDinoError(f"{path} is not from a petdino run; move it, or choose another --out.")
        for name in self.list_written_files(output) if path.is_dir() else [output]:
            self._check_file(name)

    def create_subdirectory(self, output: str) -> None:
        (self.path / output).mkdir(exist_ok=True)
        (self.path / output / OUTPUT_MARKER).touch()

    def remove_partial_files(self, outputs: Iterable[str]) -> None:
        """Remove what a killed or failed run has left. The caller holds the database's lock."""
        paths = list(self.path.glob(f"{PARTIAL_PREFIX}*"))
        for output in outputs:
            if (self.path / output / OUTPUT_MARKER).exists():
                paths += (self.path / output).rglob(f"{PARTIAL_PREFIX}*")
        for path in paths:
            remove_path(path)

    @contextmanager
    def open_progress_stream(self) -> Iterator[TextIO | None]:
        """Yield detections.jsonl to write incrementally, or None if it holds the lines of a finished run."""
        path = self.path / DETECTIONS_FILE
        if path.exists() and self._written_digests.get(DETECTIONS_FILE) != _INCOMPLETE:
            yield None
            return
        self._written_digests[DETECTIONS_FILE] = _INCOMPLETE
        with open_text(path) as stream:
            yield stream

    def stage_file(self, name: str) -> Path:
        """Return the path at which to write the successor of `name`."""
        self._staged_sources[name] = None
        return self._staging_directory / name

    def stage_output(self, output: str, files: Iterable[OutputFile]) -> None:
        self._stale_names.update(self.list_written_files(output))
        for name, content in files:
            self._stale_names.discard(name)
            source_digest = self._get_digest(content.source) if isinstance(content, ImageCopy) else None
            is_same_copy = source_digest and self._source_digests.get(name) == source_digest
            if not is_same_copy or not (self.path / name).exists() or self._is_modified(name):
                write_content(self.stage_file(name), content)
                self._staged_sources[name] = source_digest

    def remove_file(self, name: str) -> None:
        """Remove a file that an earlier run wrote, unless it has been edited."""
        if name in self._written_digests and not self._is_modified(name):
            (self.path / name).unlink(missing_ok=True)
            del self._written_digests[name]

    def get_staging_path(self, output: str) -> Path:
        return self._staging_directory / output

    def check_staged_files(self) -> None:
        """Raise an error if a file that is about to be replaced was edited while the run was in progress."""
        for name in [*self._staged_sources, *self._stale_names]:
            self._check_file(name)

    def commit(self) -> None:
        """Replace each staged output as a whole."""
        digests = {name: compute_file_digest(self._staging_directory / name) for name in self._staged_sources}
        for name in [*digests, *self._stale_names]:
            self._source_digests.pop(name, None)
            if name != DETECTIONS_FILE or self._written_digests.get(name) != _INCOMPLETE:
                self._written_digests[name] = f"{self._written_digests.get(name, '')} {digests.get(name, '')}"
        for staged_path in sorted(self._staging_directory.iterdir()):
            if staged_path.is_dir():
                self._replace_directory(staged_path.name)
            else:
                staged_path.replace(self.path / staged_path.name)
        self._written_digests.update(digests)
        self._source_digests.update({name: digest for name, digest in self._staged_sources.items() if digest})
        for name in self._stale_names:
            del self._written_digests[name]

    def _replace_directory(self, output: str) -> None:
        """Complete the staged directory with the files that stay, someone else's too, and swap it in."""

        def keep_file(source: str, destination: str) -> None:
            is_stale = Path(source).relative_to(self.path).as_posix() in self._stale_names
            if not is_stale and not Path(destination).exists():
                try:
                    os.link(source, destination)
                except OSError:  # The file system has no hard links.
                    shutil.copy2(source, destination)

        path = self.path / output
        staged_path = self._staging_directory / output
        previous_path = self.path / f"{_PREVIOUS_PREFIX}{output}"
        (staged_path / OUTPUT_MARKER).touch()
        if path.exists():
            shutil.copytree(path, staged_path, symlinks=True, copy_function=keep_file, dirs_exist_ok=True)
            path.replace(previous_path)
        try:
            staged_path.replace(path)
        finally:
            self.restore_previous()

    def _get_digest(self, path: Path) -> str:
        return get_cached_digest(self._digests, path)

    def _is_modified(self, name: str) -> bool:
        path = self.path / name
        digests = self._written_digests.get(name)
        if not path.exists() or (name == DETECTIONS_FILE and digests == _INCOMPLETE):
            return False
        return digests is None or self._get_digest(path) not in digests.split()

    def _check_file(self, name: str) -> None:
        if self._overwrite or not self._is_modified(name):
            return
        if name not in self._written_digests:
            raise PetDinoError(
                f"{self.path / name} is not from a petdino run; move it, or replace it with --overwrite."
            )
        advice = "move it, or replace it with --overwrite"
        if "/" in name or name.endswith(".json"):
            advice += f", adding --keep-labels {self.path / name.partition('/')[0]} to keep the corrections"
        raise PetDinoError(f"{self.path / name} has been edited since it was written; {advice}.")


def write_content(path: Path, content: Iterable[str] | ImageCopy) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, ImageCopy):
        with open_text(path) as file:
            file.writelines(content)
    elif content.is_converted:
        read_image(content.source).save(path, compress_level=1, exif=b"", icc_profile=None)
    else:
        shutil.copyfile(
            content.source, path
        )  # Not a link: some readers reject links, and others repair images in place.


def get_cached_digest(digests: Table, path: Path) -> str:
    """Return a file's digest, which is recomputed only if its signature has changed."""
    signature = get_file_signature(path)
    stored_signature, digest = digests.get(str(path), ([], ""))
    if stored_signature != signature:
        digest = compute_file_digest(path)
        digests[str(path)] = signature, digest
    return digest


def open_text(path: Path) -> TextIO:
    """Open for writing. File names that are not valid Unicode are written with escapes."""
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
