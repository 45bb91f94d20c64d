"""Hugging Face `datasets`, whose schema does not specify the box format."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

lazy import datasets
lazy import pyarrow.parquet as pq

from petdino_core import PetDinoError
from petdino_core.data import WHOLE, Adapter, Box, Category, Picture, Record, Sources, get_split_role, make_absolute
from petdino_datasets.discovery import filter_by_header, glob_paths
from petdino_datasets.parsing import parse_box, parse_flag, parse_id, parse_size

METADATA_PATTERNS = ("metadata.*", "*/metadata.*", "data/*/metadata.*")
PARQUET_PATTERNS = ("*.parquet", "data/*.parquet", "data/*/*.parquet")
CANONICAL_SPLIT_NAMES = {"train": "train", "val": "validation", "test": "test"}

type Split = list[Path] | str
"""Local metadata or Parquet files, or a key of `_loaded_splits`."""


class HuggingFace(Adapter):
    """Hugging Face datasets: a Hub id, a saved data set, Parquet or a metadata file. Boxes must be provably xywh.

    LOCATION#NAME selects a configuration.
    """

    overrules: tuple[str, ...] = ("hf-xywh", "hf-xyxy")
    box_format: str | None = None

    def __init__(self, location: Path) -> None:
        self._configuration = None
        if "#" in location.name and not location.exists():
            name, _, self._configuration = location.name.rpartition("#")
            repository = location.with_name(name)
            if repository.exists():
                is_root = self._configuration == "default" and not (repository / "default").exists()
                location = make_absolute(repository if is_root else repository / self._configuration)
        super().__init__(location)

    def splits(self) -> Mapping[str, Split]:
        if not self.location.exists() or self._is_saved:
            return {name: name for name in self._loaded_splits}
        if splits := _find_metadata_splits(self.location) or _find_parquet_splits(self.location):
            return splits
        directories = [path for path in glob_paths(self.location, "*/") if path.is_dir() and _find_parquet_splits(path)]
        if len(directories) > 1:
            choices = " or ".join(f"{self.location}/{directory.name}" for directory in directories)
            raise PetDinoError(f"{self.location} has several configurations; choose {choices}.")
        return _find_parquet_splits(directories[0]) if directories else {}

    @property
    def _is_saved(self) -> bool:
        return self.location.is_dir() and bool(glob_paths(self.location, "dataset_dict.json", "state.json"))

    @cached_property
    def _loaded_splits(self) -> Mapping[str, Any]:
        location = self.location
        is_hub_id = not location.is_absolute() and len(location.parts) == 2
        if not (self._is_saved or is_hub_id):
            return {}
        try:
            if self._is_saved:
                loaded = datasets.load_from_disk(location)
            else:
                hub_id = location.as_posix().removesuffix(f"#{self._configuration}")
                loaded = datasets.load_dataset(hub_id, self._configuration)
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            summary = " ".join(str(error).partition("Example of usage")[0].splitlines()[:2])
            hint = f" Append #NAME to {location}." if "config" in summary.lower() and not self._configuration else ""
            raise PetDinoError(f"Cannot load {location}: {summary}{hint}") from error
        splits = loaded if isinstance(loaded, dict) else {WHOLE: loaded}
        return {name: split for name, split in splits.items() if {"image", "objects"} <= set(split.column_names)}

    def read(self, split: Split, sources: Sources) -> Iterator[Record]:
        yield from self._read_categories(split, sources)
        box_format = self.box_format or self._infer_box_format(split, sources)
        image_directory = split[0].parent if isinstance(split, list) else self.location
        for image_id, row in enumerate(self._read_rows(split, sources)):
            name = row["image"]["path"] or str(image_id)
            path = row["image"].get("bytes") or sources.find(name, [image_directory, self.location])
            yield Picture(image_id, name, path, parse_size(row.get("width"), row.get("height")))
            objects = row["objects"]
            crowd_flags = objects.get("iscrowd") or [0] * len(objects["bbox"])
            for box, label, crowd in zip(objects["bbox"], _get_labels(objects), crowd_flags, strict=True):
                x1, y1, x2, y2 = parse_box(box)
                if box_format == "xywh":
                    x2 += x1
                    y2 += y1
                yield Box(image_id, parse_id(label), x1, y1, x2, y2, parse_flag(crowd))

    def _read_categories(self, split: Split, sources: Sources) -> list[Category]:
        """Return the schema's classes, or else the labels of all splits, so that every split has the same classes."""
        names = None
        if isinstance(split, str):
            names = _get_class_names(self._loaded_splits[split].features["objects"])
        elif _is_parquet(split[0]):
            schema = pq.read_schema(sources.watch(split[0]))
            names = _get_class_names(datasets.Features.from_arrow_schema(schema)["objects"])
        if names is not None:
            return [Category(label, name) for label, name in enumerate(names)]
        labels: set[int | str] = set()
        for source in self.splits().values():
            for row in self._read_rows(source, sources, include_images=False):
                labels.update(map(parse_id, _get_labels(row["objects"])))
        sorted_labels = sorted(labels, key=lambda label: (isinstance(label, str), label))
        return [Category(label, str(label)) for label in sorted_labels]

    def _read_rows(self, split: Split, sources: Sources, include_images: bool = True) -> Iterator[dict[str, Any]]:
        """Yield rows with `objects` as parallel lists, and `image` as an undecoded path or bytes."""
        if isinstance(split, list):
            rows: Any = (row for path in split for row in _read_file(path, sources, include_images))
        else:
            loaded = self._loaded_splits[split]
            cache_paths = [Path(file["filename"]) for file in loaded.cache_files]
            for path in [*cache_paths, self.location]:
                sources.watch(path)
            if include_images:
                rows = loaded.cast_column("image", datasets.Image(decode=False))
            else:
                rows = loaded.select_columns("objects")
        for row in rows:
            objects = row["objects"] or []
            if not isinstance(objects, dict):
                keys = objects[0] if objects else ("bbox", "category")
                objects = {key: [item[key] for item in objects] for key in keys}
            row["objects"] = {key: values or [] for key, values in objects.items()}
            yield row

    def _infer_box_format(self, split: Split, sources: Sources) -> str:
        """Return xywh if a box is invalid as xyxy. No box is invalid as xywh, so xyxy cannot be inferred."""
        for row in self._read_rows(split, sources, include_images=False):
            if any(x2 < x1 or y2 < y1 for x1, y1, x2, y2 in map(parse_box, row["objects"]["bbox"])):
                return "xywh"
        raise PetDinoError(
            f"The box format of {self.location} is ambiguous; "
            f"choose hf-xyxy:{self.location} or hf-xywh:{self.location}."
        )


class HuggingFaceXywh(HuggingFace):
    """Hugging Face datasets whose boxes are x, y, width, height."""

    overrules = ()
    box_format = "xywh"


class HuggingFaceXyxy(HuggingFace):
    """Hugging Face datasets whose boxes are x1, y1, x2, y2."""

    overrules = ()
    box_format = "xyxy"


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _has_objects_column(path: Path) -> bool:
    try:
        return "objects" in pq.read_schema(path).names
    except ValueError as error:
        raise PetDinoError(f"Cannot load {path}: {error}") from error


def _find_metadata_splits(location: Path) -> dict[str, list[Path]]:
    """Find the metadata.jsonl or metadata.parquet file in each directory of images."""
    candidates = glob_paths(location, *METADATA_PATTERNS)
    paths = filter_by_header([path for path in candidates if path.suffix.lower() == ".jsonl"], r'"objects"\s*:')
    paths += [path for path in candidates if path.name.lower() == "metadata.parquet" and _has_objects_column(path)]
    if len(paths) == 1 and (location.is_file() or not get_split_role(paths[0].parent.name)):
        return {WHOLE: paths}
    return {path.parent.name: [path] for path in paths}


def _find_parquet_splits(location: Path) -> dict[str, list[Path]]:
    """Group the shards by split as `datasets` does, which would treat `[` in `location` as a glob pattern."""
    if location.is_file():
        return {WHOLE: [location]} if _is_parquet(location) and _has_objects_column(location) else {}
    split_directories = [path for path in glob_paths(location, "*/") if get_split_role(path.name)]
    paths = glob_paths(location, *PARQUET_PATTERNS)
    paths += [path for directory in split_directories for path in glob_paths(directory, "*.parquet")]
    splits = defaultdict(list)
    for path in paths:
        if shard := re.fullmatch(r"(.+)-\d{5}-of-\d{5}.*", path.stem):
            splits[shard[1]].append(path)
        else:
            role = get_split_role(re.sub(r"\d+", " ", str(path.relative_to(location))))
            splits[CANONICAL_SPLIT_NAMES[role or "train"]].append(path)
    return {name: shards for name, shards in splits.items() if _has_objects_column(shards[0])}


def _read_file(path: Path, sources: Sources, include_images: bool) -> Iterator[dict[str, Any]]:
    if _is_parquet(path):
        file = pq.ParquetFile(sources.watch(path))
        batches = file.iter_batches(batch_size=64, columns=None if include_images else ["objects"])
        rows: Iterator[dict[str, Any]] = (row for batch in batches for row in batch.to_pylist())
    else:
        rows = sources.json_lines(path)
    for row in rows:
        if include_images and not isinstance(row.get("image"), dict):
            name = row.get("image_file_name") or row["file_name"]
            row["image"] = {"path": name.replace("\\", "/")}
        yield row


def _get_labels(objects: Mapping[str, Any]) -> Any:
    key = next((key for key in ("category", "categories", "label") if key in objects), "category")
    return objects[key]


def _get_class_names(objects_feature: Any) -> list[str] | None:
    """Return the `ClassLabel` names in the schema of a dictionary of lists or a list of dictionaries."""
    label_feature = _get_labels(getattr(objects_feature, "feature", objects_feature))
    return getattr(getattr(label_feature, "feature", label_feature), "names", None)
