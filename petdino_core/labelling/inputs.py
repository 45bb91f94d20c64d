"""Finds the input images, and names the files derived from them."""

import logging
import os
from collections import Counter
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from petdino_core.data.discovery import walk_directory
from petdino_core.data.images import is_image_name, is_video_name
from petdino_core.errors import UsageError
from petdino_core.files import compute_file_digest

logger = logging.getLogger(__name__)

_MAX_STEM_BYTES = 230  # Leaves room for a number and a suffix within a file system's 255.


@dataclass(frozen=True)
class Inputs:
    root: Path
    """The absolute common directory of the given paths."""
    names: list[str]
    """Sorted, relative to `root`, with forward slashes."""
    directories: list[Path]
    """The directories among the given paths."""
    video_names: list[str] = field(default_factory=list)
    """In the form of `names`, which does not contain them."""

    def compute_digests(self, file_sizes: Container[int] | None = None) -> dict[str, str]:
        """Return the digest of each readable input by name, or only of those whose byte count is in `file_sizes`."""
        digests = {}
        for name in self.names:
            with suppress(OSError):
                if file_sizes is None or (self.root / name).stat().st_size in file_sizes:
                    digests[name] = compute_file_digest(self.root / name)
        return digests


def find_images(paths: str | Path | Sequence[str | Path], include_videos: bool = False) -> Inputs:
    """Return each given file, and the images under each directory except hidden ones and runs' outputs.

    With `include_videos`, files that have a video's suffix are found too, and listed in `Inputs.video_names`.
    """
    given_paths = [paths] if isinstance(paths, str | Path) else paths
    absolute_paths = [Path(os.path.abspath(path)) for path in given_paths]  # noqa: PTH100 (keeps link names)
    for path, absolute_path in zip(given_paths, absolute_paths, strict=True):
        if not absolute_path.exists():
            raise UsageError(f"No such image or directory: {path}.")
    if not absolute_paths:
        raise UsageError("Give at least one image or directory.")
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in absolute_paths]))
    names: set[str] = set()
    ignored_suffixes: Counter[str] = Counter()

    def add_unlistable_directory(error: OSError) -> None:
        """A subdirectory becomes an input, so that it is reported with the unreadable images."""
        if Path(error.filename) in absolute_paths:
            raise error
        names.add(Path(error.filename).relative_to(root).as_posix())

    def is_included_video(name: str) -> bool:
        return include_videos and is_video_name(name)

    directories = [path for path in absolute_paths if path.is_dir()]
    names.update(path.relative_to(root).as_posix() for path in absolute_paths if not path.is_dir())
    for directory in directories:
        for parent, file_names in walk_directory(directory, add_unlistable_directory):
            relative_parent = parent.relative_to(root)
            for name in file_names:
                if is_image_name(name) or is_included_video(name):
                    names.add((relative_parent / name).as_posix())
                else:
                    ignored_suffixes[Path(name).suffix.lower()] += 1
    common_suffixes = ignored_suffixes.most_common(6)
    suffix_summary = ", ".join(f"{count:,} {suffix or 'without a suffix'}" for suffix, count in common_suffixes)
    if not names:
        detail = f", only {suffix_summary}" if ignored_suffixes else ""
        raise UsageError(f"No images in {', '.join(map(str, given_paths))}{detail}.")
    if ignored_suffixes:
        logger.info(f"Ignoring files that are not images: {suffix_summary}.")
    video_names = set(filter(is_included_video, names))
    return Inputs(root, sorted(names - video_names), directories, sorted(video_names))


def make_unique_stems(names: Sequence[str]) -> dict[str, str]:
    """Return the stem of each image's output files, in one directory as most readers need: `sub/a.jpg` gives `sub_a`.

    Stems that would collide, ignoring case, keep their suffix (`a_jpg`, `a_png`) and then take a number.
    """

    def flatten_path(name: str) -> str:
        return os.fsencode(name.replace("/", "_"))[-_MAX_STEM_BYTES:].decode(errors="ignore").lstrip(".")

    base_stems = [flatten_path(name.removesuffix(PurePosixPath(name).suffix)) for name in names]
    stem_counts = Counter(stem.casefold() for stem in base_stems)
    used_stems = {stem for stem, count in stem_counts.items() if count == 1}
    stems = {}
    for name, stem in zip(names, base_stems, strict=True):
        if stem_counts[stem.casefold()] > 1:
            stem = base = f"{stem}_{PurePosixPath(name).suffix[1:8]}"
            number = 1
            while stem.casefold() in used_stems:
                number += 1
                stem = f"{base}_{number}"
            used_stems.add(stem.casefold())
        stems[name] = stem
    return stems
