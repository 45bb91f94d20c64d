"""YOLO text labels."""

import glob
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from petdino_core import PetDinoError
from petdino_core.data import (
    IMAGE_SUFFIXES,
    WHOLE,
    AbsentSplitError,
    Adapter,
    Box,
    Category,
    Dropped,
    Picture,
    Record,
    Sources,
    get_split_role,
    is_image_name,
    make_absolute,
)
from petdino_datasets.discovery import glob_paths, search_header
from petdino_datasets.geometry import bound_points
from petdino_datasets.parsing import NORMALIZED_SIZE

CLASS_FILE_PATTERNS = ("classes.txt", "obj.names", "labels/classes.txt", "*.names")
LABEL_FILE_PATTERNS = ("*.txt", "labels/*.txt", "labels/*/*.txt", "obj_*/*.txt", "*/labels/*.txt")
SPLIT_KEYS = ("train", "training", "val", "valid", "validation", "test", "testing")
YAML_SUFFIXES = (".yaml", ".yml")
COORDINATE_TOLERANCE = 0.5
"""Tools let a shape cross the border. A value further outside 0 to 1 is in another unit."""


class Yolo(Adapter):
    """YOLO text labels, boxes or polygons: data.yaml, or Darknet's obj.names or classes.txt."""

    def splits(self) -> Mapping[str, tuple[Path, list[str]]]:
        """Map each split to the file that names the classes, and to its entries: image directories or image lists."""
        for path in glob_paths(self.location, "data.yaml", "*.yaml", "*.yml"):
            if path.suffix.lower() in YAML_SUFFIXES and search_header(path, r"(?m)^(names|nc)\s*:"):
                return {name: (path, entries) for name, entries in _get_split_entries(_read_config(path)).items()}
        class_files = glob_paths(self.location, *CLASS_FILE_PATTERNS) if self.location.is_dir() else []
        if class_files and set(glob_paths(self.location, *LABEL_FILE_PATTERNS)) - set(class_files):
            return {name: (class_files[0], [str(path)]) for name, path in _find_darknet_splits(self.location).items()}
        return {}

    def read(self, split: tuple[Path, list[str]], sources: Sources) -> Iterator[Record]:
        config_path, entries = split
        if config_path.suffix.lower() in YAML_SUFFIXES:
            config = _read_config(sources.watch(config_path))
        else:
            config = {"names": list(sources.lines(config_path))}
        class_names = _read_class_names(config, config_path, sources)
        yield from (Category(label, class_names[label]) for label in sorted(class_names))

        root = self.location if self.location.is_dir() else config_path.parent
        entry_paths = [_resolve_entry(entry, config_path, config) for entry in entries]
        find_label_directory = cache(_find_label_directory)

        def find_label_file(image_path: Path) -> str | None:
            label_directory = sources.watch(find_label_directory(image_path.parent))
            return sources.find(f"{image_path.stem}.txt", [label_directory, image_path.parent])

        has_label_file = False
        for name, image_path in _list_images(entry_paths, root, find_label_file, sources).items():
            yield Picture(name, name, image_path, NORMALIZED_SIZE)
            if image_path and (label_path := find_label_file(image_path)):
                has_label_file = True
                seen_rows = set()
                for line in sources.lines(Path(label_path)):
                    row = _parse_row(line.split(), class_names, has_keypoints="kpt_shape" in config)
                    yield Dropped("repeated boxes") if row in seen_rows else Box(name, *row)
                    seen_rows.add(row)
        if not has_label_file:
            raise AbsentSplitError(f"{config_path}: no image in {', '.join(entries)} has a label file in labels/.")


def _read_config(path: Path) -> dict[str, Any]:
    """Read every value as a string, so that classes named `no` or `007` keep their names."""
    try:
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}, line {mark.line + 1}" if mark else path
        raise PetDinoError(f"{location}: {getattr(error, 'problem', 'this is not UTF-8 text')}.") from error
    return {key: value for key, value in config.items() if value not in ("null", "~")}


def _get_split_entries(config: dict[str, Any]) -> dict[str, list[str]]:
    """Return each split's entries. A config whose `train` and `val` are equal has no splits."""
    entries = {}
    for key, value in config.items():
        # CVAT writes each subset under its own name, with a list of that name.
        if value and (key.lower() in SPLIT_KEYS or value == f"{key}.txt"):
            entries[key] = value if isinstance(value, list) else [value]
    if not entries or (set(entries) == {"train", "val"} and entries["train"] == entries["val"]):
        return {WHOLE: entries.get("train", ["."])}
    return entries


def _find_darknet_splits(root: Path) -> dict[str, Path]:
    """Return the splits in obj.data, or else the image lists or directories that are named after splits."""
    configured = {}
    for config_path in glob_paths(root, "*.data"):
        for key in ("train", "valid", "test"):
            match = search_header(config_path, rf"(?m)^\s*{key}\s*=\s*(\S.*)")
            if match and (path := _find_by_suffix(match[1].strip(), root)):
                configured[key] = path
    image_lists = [path for path in glob_paths(root, "*.txt") if _is_image_list(path)]
    directories = [glob_paths(root, pattern) for pattern in ("images/*/", "*/images/", "obj_*_data/")]
    candidates = [configured, *(_map_by_split_name(paths, root) for paths in (image_lists, *directories))]
    return next((splits for splits in candidates if len(set(splits.values())) > 1), {WHOLE: root})


def _is_image_list(path: Path) -> bool:
    first_line = search_header(path, r"\S.*")
    return first_line is not None and is_image_name(first_line[0].strip())


def _map_by_split_name(paths: list[Path], root: Path) -> dict[str, Path]:
    words_by_path = {path: re.split(r"[\W_]+", str(path.relative_to(root))) for path in paths}
    splits = {word: path for path, words in words_by_path.items() for word in words if word.lower() in SPLIT_KEYS}
    return splits if len(splits) == len(paths) else {}  # Otherwise some images would be in no split.


def _read_class_names(config: dict[str, Any], config_path: Path, sources: Sources) -> dict[int, str]:
    names = config.get("names") or [str(label) for label in range(int(config["nc"]))]
    if isinstance(names, dict):
        return {int(label): name for label, name in names.items()}
    if isinstance(names, str) and names.lower().endswith((".names", ".txt")):
        names = list(sources.lines(_resolve_entry(names, config_path, config)))
    elif isinstance(names, str):  # The list's brackets are missing.
        names = [names] if config.get("nc") == "1" else [name.strip() for name in names.split(",")]
    return dict(enumerate(names))


def _resolve_entry(entry: str, config_path: Path, config: dict[str, Any]) -> Path:
    """Try `entry` with and without `path`, which is often another machine's, and Roboflow's spurious `../`."""
    entry = entry.replace("\\", "/")
    configured_root = config.get("path", "").replace("\\", "/")
    for relative_path in (entry, entry.removeprefix("../")):
        for root in (config_path.parent / configured_root, config_path.parent):
            if (root / relative_path).exists():
                return make_absolute(root / relative_path)
    if path := _find_by_suffix(f"{configured_root}/{entry}", config_path.parent):
        return path
    raise AbsentSplitError(f"{config_path}: {entry} does not exist.")


def _find_by_suffix(entry: str, root: Path) -> Path | None:
    """Find another machine's path under `root`, ignoring case, by removing its leading components."""
    components = [component for component in re.split(r"[/\\]", entry) if component not in ("", ".", "..")]
    for start, component in enumerate(components):
        pattern = glob.escape("/".join(components[start:]))
        if matches := glob_paths(root, pattern, f"{pattern}/"):
            return matches[0]
        if start == len(components) - 2 and get_split_role(component) in ("val", "test"):
            break  # An absent val/images must not resolve to images/, which has the training images.
    return None


def _list_images(
    entry_paths: list[Path], root: Path, find_label_file: Callable[[Path], str | None], sources: Sources
) -> dict[str, Path | None]:
    """Map image names to paths. An image that is listed or labelled but not on disk maps to None."""
    exists_by_path: dict[Path, bool] = {}
    for entry_path in entry_paths:
        if entry_path.is_dir():
            image_paths = sources.walk(entry_path, IMAGE_SUFFIXES)
            exists_by_path |= dict.fromkeys(image_paths, True)
            if (label_directory := _find_label_directory(entry_path)) != entry_path:
                matched_labels = {find_label_file(path) for path in image_paths}
                label_paths = [path for path in sources.walk(label_directory, {".txt"}) if path.name != "classes.txt"]
                exists_by_path |= {path: False for path in label_paths if str(path) not in matched_labels}
        else:
            for line in sources.lines(entry_path):
                match = sources.find(line.removeprefix("./"), [entry_path.parent, root])
                exists_by_path[Path(match or line)] = match is not None
    images = {}
    for path, exists in exists_by_path.items():
        name = path.relative_to(root) if path.is_relative_to(root) else path
        images[name.as_posix()] = path if exists else None
    return images


def _find_label_directory(image_directory: Path) -> Path:
    """Replace the last `images` component with `labels`, in any case. Without one, labels are beside the images."""
    for directory in (image_directory, *image_directory.parents):
        if directory.name.lower() in ("images", "jpegimages"):
            matches = glob_paths(directory.parent, "labels/") or [directory.with_name("labels")]
            return matches[0] / image_directory.relative_to(directory)
    return image_directory


def _parse_row(
    fields: list[str], class_names: dict[int, str], has_keypoints: bool
) -> tuple[int, float, float, float, float]:
    """Return the label and the normalized x1, y1, x2, y2."""
    label, *values = map(float, fields[:5] if has_keypoints else fields)
    if len(values) > 4 and len(values) % 2 and (0 <= values[-1] <= 1 or values[-1].is_integer()):
        values.pop()  # A confidence or a track id.
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"a row is `class cx cy w h` or a polygon, but this one has {len(fields)} values")
    if label not in class_names:
        raise ValueError(f"class {fields[0]} is not among the {len(class_names)} named classes")
    if not all(-COORDINATE_TOLERANCE <= value <= 1 + COORDINATE_TOLERANCE for value in values):
        raise ValueError("coordinates must be fractions of the image size, from 0 to 1")
    if len(values) > 4:
        return int(label), *bound_points(zip(values[::2], values[1::2], strict=True))
    x, y, width, height = values
    return int(label), x - width / 2, y - height / 2, x + width / 2, y + height / 2
