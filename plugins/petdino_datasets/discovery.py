"""Finding a layout's annotation files and image directories."""

import fnmatch
import os
import re
from collections.abc import Iterable
from pathlib import Path

from petdino_core.data import IMAGE_SUFFIXES, WHOLE, get_split_role, is_image_name, is_output_directory
from petdino_core.files import get_file_signature

MAX_SAMPLED_FILES = 200
"""The number of a directory's files that are inspected to recognize its layout."""
_HEADER_LENGTH = 1 << 16
_MIN_CACHED_ENTRIES = 10_000

_listing_cache: dict[tuple[Path, str], list[str]] = {}


def glob_paths(location: Path, *patterns: str) -> list[Path]:
    """Return the matches in a directory, ignoring case. A file `location` returns itself.

    `x/` matches directories, except petdino's output directories.
    """
    if location.is_file():
        return [location]
    matches = []
    for pattern in patterns:
        paths = [location]
        for component in re.findall(r"[^/]+/?", pattern):
            regex = re.compile(fnmatch.translate(component), re.IGNORECASE)
            paths = [path / name for path in paths for name in _list_entries(path) if regex.match(name)]
            if component.endswith("/"):
                paths = [path for path in paths if not is_output_directory(path)]
        matches += paths
    return matches


def _list_entries(directory: Path) -> list[str]:
    """List all but images and hidden entries. Large directories are cached, since every adapter lists train/."""
    key = directory, str(get_file_signature(directory))
    if key in _listing_cache:
        return _listing_cache[key]
    try:
        names = [f"{entry.name}/" if entry.is_dir() else entry.name for entry in os.scandir(directory)]
    except OSError:
        return []
    image_suffixes = tuple(IMAGE_SUFFIXES)
    entries = sorted(name for name in names if not name.endswith(image_suffixes) and not name.startswith("."))
    if len(names) >= _MIN_CACHED_ENTRIES:
        _listing_cache[key] = entries
    return entries


def search_header(path: Path, pattern: str) -> re.Match[str] | None:
    """Search for a regular expression near the start of a file."""
    if not path.is_file():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        # Without its NUL bytes a UTF-16 file matches, and reading it then reports the encoding.
        return re.search(pattern, file.read(_HEADER_LENGTH).replace("\0", ""))


def filter_by_header(paths: Iterable[Path], pattern: str) -> list[Path]:
    """Return the files whose header matches `pattern`, and those whose paths differ from them only in the split.

    A corrupt split is then reported as corrupt, not treated as absent.
    """

    def remove_split_words(path: Path) -> tuple[str, ...]:
        return tuple(word for word in re.split(r"[\W_]+", str(path)) if not get_split_role(word))

    paths = list(paths)[:MAX_SAMPLED_FILES]
    matching_keys = {remove_split_words(path) for path in paths if search_header(path, pattern)}
    return [path for path in paths if remove_split_words(path) in matching_keys]


def has_matching_file(location: Path, glob_patterns: Iterable[str], suffix: str, header_pattern: str) -> bool:
    """For layouts with one file per image: test whether one of the first files has `suffix` and a matching header."""
    paths = glob_paths(location, *glob_patterns)[:MAX_SAMPLED_FILES]
    return any(path.suffix.lower() == suffix and search_header(path, header_pattern) for path in paths)


def map_splits(location: Path, named_paths: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    """Map split names to files. A duplicate name becomes the file's relative path; a file `location` is `WHOLE`."""
    splits: dict[str, Path] = {}
    for name, path in named_paths:
        unique_name = path.relative_to(location).as_posix() if name in splits else name
        splits[unique_name] = path
    return {WHOLE: location} if splits and location.is_file() else splits


def find_image_directories(root: Path, split: str) -> list[Path]:
    """Return the conventional directories of a split's images, the most likely first."""
    role = get_split_role(split)
    parents = [root, *glob_paths(root, "images/", "OpenImages/", "JPEGImages/", "data/")]
    directories = [directory for parent in parents for directory in glob_paths(parent, "*/")]
    matches = [directory for directory in directories if directory.name == split]
    matches += [directory for directory in directories if role and get_split_role(directory.name) == role]
    nested = [child for directory in matches for child in glob_paths(directory, "images/")]
    return list(dict.fromkeys([*matches, *nested, *parents]))


def add_image_suffixes(name: str) -> list[str]:
    """Return the file names that `name` may stand for, since some tools omit the suffix."""
    return [name] if is_image_name(name) else [name, *(name + suffix for suffix in sorted(IMAGE_SUFFIXES))]


def get_dataset_root(annotation_path: Path) -> Path:
    directory = annotation_path.parent
    return directory.parent if directory.name.lower() == "annotations" else directory
