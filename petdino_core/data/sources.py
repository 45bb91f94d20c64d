"""File access for adapters, which records an index's dependencies and the file and line of a parse error."""

import csv
import json
import os
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import ijson

from petdino_core.data.discovery import walk_directory
from petdino_core.files import FileSignature, get_file_signature


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Sources:
    def __init__(self, image_root: Path | None = None) -> None:
        self.image_root = image_root  # The caller's directory for images that the annotations do not locate.
        self.signatures: dict[str, FileSignature] = {}
        self.search_signatures: dict[str, FileSignature] = {}  # Dependencies only while an image is missing.
        self.unlistable_directories: set[str] = set()
        self._path: Path | None = None
        self._line_number: int | None = None
        self._current_item: tuple[str, int] | None = None
        self._listings: dict[str, dict[str, str]] = {}

    def watch(self, path: Path) -> Path:
        """Rebuild the index when `path` changes, and attribute the next parse error to it."""
        self.signatures.setdefault(str(path), get_file_signature(path))
        self._path = path
        self._line_number = None
        return path

    def track_items[T](self, items: Iterable[T], marker: str) -> Iterator[T]:
        """Yield items of an already parsed file. An error in the nth is attributed to the line of the nth `marker`."""
        for index, item in enumerate(items):
            self._current_item = marker, index
            yield item
        self._current_item = None

    def locate_error(self, error: Exception) -> str | None:
        """Return the file, and if possible the line, that was being read when `error` was raised."""
        if self._path is None:
            return None
        line_number = getattr(error, "lineno", None) or self._line_number
        if isinstance(error, UnicodeDecodeError):
            line_number = error.object.count(b"\n", 0, error.start) + 1
        elif self._current_item:
            marker, index = self._current_item
            parts = self._path.read_bytes().split(marker.encode())
            line_number = 1 + sum(part.count(b"\n") for part in parts[: index + 1])
        return f"{self._path}, line {line_number}" if line_number else str(self._path)

    def lines(self, path: Path) -> Iterator[str]:
        """Yield the non-blank lines, stripped."""
        with self._open_text(path) as file:
            for line_number, line in enumerate(file, 1):
                self._path = path
                self._line_number = line_number
                line.encode()
                if line := line.strip():
                    yield line

    def rows(self, path: Path) -> Iterator[list[str]]:
        return filter(any, csv.reader(self.lines(path), skipinitialspace=True))

    def json(self, path: Path) -> Any:
        return json.loads(self.watch(path).read_bytes())

    def json_lines(self, path: Path) -> Iterator[Any]:
        for line in self.lines(path):
            try:
                yield json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(error.msg) from None  # `error.lineno` is always 1.

    def json_items(self, path: Path, keys: Collection[str]) -> Iterator[tuple[str, Any]]:
        """Stream the arrays under `keys` in a JSON object as (key, item) pairs, in one pass."""
        next_line_number = 1

        def read_line(size: int) -> bytes:
            nonlocal next_line_number
            text = file.readline(size)
            self._path = path
            self._line_number = next_line_number
            next_line_number += text.count("\n")
            return text.encode()

        with self._open_text(path) as file:
            events = ijson.parse(SimpleNamespace(read=read_line), use_float=True)
            for key, event, _ in events:
                if event == "start_array" and key in keys:
                    for item in ijson.items(iter(events.__next__, (key, "end_array", None)), f"{key}.item"):
                        yield key, item

    def walk(self, directory: Path, suffixes: Collection[str]) -> list[Path]:
        """List the files with `suffixes` at any depth, sorted. A directory with several links is listed once."""
        listings: dict[Path, list[Path]] = {}
        self.signatures[str(directory)] = get_file_signature(directory)
        for parent, names in walk_directory(directory, self._record_listing_error):
            self.signatures[str(parent)] = get_file_signature(parent)
            listings.setdefault(parent.resolve(), [parent / name for name in names])
        return sorted(path for paths in listings.values() for path in paths if path.suffix.lower() in suffixes)

    def find(self, names: str | Iterable[str], directories: Sequence[Path]) -> str | None:
        """Return the path of the first of `names` that is in one of `directories`, ignoring case and slash style.

        Names often contain another machine's directories, so leading components are removed until one matches.
        """
        for name in [names] if isinstance(names, str) else names:
            *components, base_name = name.replace("\\", "/").split("/")
            for start in range(len(components) + 1):
                for directory in directories:
                    parent = os.path.join(directory, "/".join([*components[start:], ""]))  # noqa: PTH118
                    listing = self._list_directory(parent)
                    if match := listing.get(base_name) or listing.get(_normalize_name(base_name)):
                        self.signatures.setdefault(parent, self.search_signatures[parent])
                        return parent + match
        return None

    def _record_listing_error(self, error: OSError) -> None:
        if isinstance(error, PermissionError):
            self.signatures[error.filename] = get_file_signature(error.filename)
            self.unlistable_directories.add(error.filename)

    def _list_directory(self, directory: str) -> dict[str, str]:
        if directory not in self._listings:
            self.search_signatures[directory] = get_file_signature(directory)
            names = os.listdir(directory) if Path(directory).is_dir() else []  # noqa: PTH208
            self._listings[directory] = {_normalize_name(name): name for name in names} | {name: name for name in names}
        return self._listings[directory]

    def _open_text(self, path: Path) -> TextIO:
        # Invalid UTF-8 is decoded to surrogates and raises in the caller's `encode`, when its line number is known.
        return self.watch(path).open(encoding="utf-8-sig", errors="surrogateescape")
