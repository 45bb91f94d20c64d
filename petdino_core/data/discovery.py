"""Finding input files in a directory tree."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from petdino_core.data.images import OUTPUT_MARKER

EVALUATION_MARKER = ".petdino-eval"
"""The name of a subdirectory in each output directory of an evaluation."""


def is_output_directory(directory: Path) -> bool:
    return any(os.path.lexists(directory / marker) for marker in (OUTPUT_MARKER, EVALUATION_MARKER))


def make_absolute(path: str | Path) -> Path:
    """Normalize `path` without resolving symlinks, whose own names determine layouts and output names."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def walk_directory(root: Path, on_error: Callable[[OSError], object]) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory at or below `root` with the names of its files, following symlinks.

    Hidden entries, symlink cycles and petdino's output directories below `root` are skipped.
    `on_error` receives the error of each directory that cannot be listed; its `filename` is that directory.
    """
    for directory, subdirectory_names, file_names in root.walk(on_error=on_error, follow_symlinks=True):
        ancestors = {parent.resolve() for parent in directory.parents if parent.is_relative_to(root)}
        if directory != root and (is_output_directory(directory) or directory.resolve() in ancestors):
            subdirectory_names.clear()
            continue
        subdirectory_names[:] = [name for name in subdirectory_names if not name.startswith(".")]
        yield directory, [name for name in file_names if not name.startswith(".")]
