"""COCO JSON, and the tools that export it."""

import json
import re
from collections.abc import Iterator, Mapping
from math import nan
from pathlib import Path
from typing import Any

from petdino_core.data import Adapter, Box, Category, Dropped, Picture, Record, Sources, get_split_role, is_image_name
from petdino_datasets.discovery import (
    add_image_suffixes,
    filter_by_header,
    find_image_directories,
    get_dataset_root,
    glob_paths,
    map_splits,
    search_header,
)
from petdino_datasets.geometry import bound_rotated_box
from petdino_datasets.parsing import parse_box, parse_category_name, parse_flag, parse_id, parse_size


class Coco(Adapter):
    """COCO JSON: annotations/instances_SPLIT.json, or any such file beside its images."""

    overrules: tuple[str, ...] = ("lvis", "odvg")
    uses_image_root = True
    file_stem = r"(?!lvis_|captions_|person_keypoints_|panoptic_|image_info_)(?:instances_)?(.+)"
    """Matches the stems of this layout's annotation files, and captures the split."""
    header_pattern = r'(?s)\A[^\[{]*\{(.*"(images|annotations)"|(?=.{60000}).*"categories")\s*:\s*\['
    """Categories suffice only if they fill the header: Label Studio's notes.json has nothing else."""

    def splits(self) -> Mapping[str, Path]:
        paths = glob_paths(self.location, "annotations/*.json", "*.json")
        for directory in glob_paths(self.location, "*/"):
            if directory.is_dir() and get_split_role(directory.name):
                paths += glob_paths(directory, "*.json", "annotations/*.json")
        paths = [path for path in paths if path.suffix.lower() == ".json" and re.fullmatch(self.file_stem, path.stem)]
        paths = filter_by_header(paths, self.header_pattern)
        return map_splits(self.location, [(self.get_split_name(path), path) for path in paths])

    def get_split_name(self, path: Path) -> str:
        name = re.sub(f"^{self.file_stem}$", r"\1", path.stem)
        directory_name = get_dataset_root(path).name
        return directory_name if get_split_role(directory_name) and not get_split_role(name) else name

    def read(self, split: Path, sources: Sources) -> Iterator[Record]:
        directories = [*find_image_directories(get_dataset_root(split), self.get_split_name(split)), split.parent]
        if match := search_header(split, r'"image_root"\s*:\s*("(?:[^"\\]|\\.)*")'):  # Written by `petdino detect`.
            directories.insert(0, (split.parent / json.loads(match[1])).resolve())
            if sources.image_root:  # The file may have been copied without its images.
                directories.append(sources.image_root)
        categories = []
        supercategories = set()
        for key, item in sources.json_items(split, ("images", "annotations", "categories")):
            if key == "annotations":
                yield _parse_annotation(item)
            elif key == "images":
                yield _parse_image(item, directories, sources)
            else:
                categories.append(self.parse_category(item))
                supercategories.add(item.get("supercategory"))
        if not categories:
            raise KeyError("categories")
        for category in sorted(categories, key=lambda category: (isinstance(category.id, str), category.id)):
            yield category._replace(placeholder=category.placeholder and category.name in supercategories)

    def parse_category(self, item: dict[str, Any]) -> Category:
        category_id = parse_id(item["id"])
        is_roboflow_parent = category_id == 0 and item.get("supercategory") == "none"
        name = parse_category_name(category_id, item["name"])
        return Category(category_id, name, item.get("frequency"), placeholder=is_roboflow_parent)


def _parse_annotation(item: dict[str, Any]) -> Box | Dropped:
    if parse_flag(item.get("ignore")):
        return Dropped("boxes marked ignore")
    x, y, width, height = parse_box(item["bbox"])
    crowd = parse_flag(item.get("iscrowd"))
    area = float(item.get("area") or nan)
    corners = x, y, x + width, y + height
    # CVAT stores a rectangle before its rotation, and a shape with a segmentation after it.
    if isinstance(attributes := item.get("attributes"), dict) and not item.get("segmentation"):
        corners = bound_rotated_box(corners, float(attributes.get("rotation") or 0))
    return Box(parse_id(item["image_id"]), parse_id(item["category_id"]), *corners, crowd, area)


def _parse_image(item: dict[str, Any], directories: list[Path], sources: Sources) -> Picture:
    federated = "neg_category_ids" in item
    if item.get("coco_url") and (federated or "file_name" not in item):
        name = "/".join(item["coco_url"].split("/")[-2:])
    else:
        name = item["file_name"].replace("\\", "/")
    path = sources.find([name, item.get("file_name", name)], directories)
    if not (path or is_image_name(name)) and (path := sources.find(add_image_suffixes(name), directories)):
        name += Path(path).suffix
    return Picture(
        parse_id(item["id"]),
        name,
        path,
        parse_size(item.get("width"), item.get("height")),
        tuple(map(parse_id, item["neg_category_ids"])) if federated else None,
        tuple(map(parse_id, item.get("not_exhaustive_category_ids", ()))),
    )


class Roboflow(Coco):
    """Roboflow's COCO export: train/, valid/ and test/, each with _annotations.coco.json."""

    overrules = ("coco",)
    file_stem = r"(_annotations)\.coco"

    def get_split_name(self, path: Path) -> str:
        return path.parent.name


class Cvat(Coco):
    """CVAT's COCO 1.0 export: annotations/instances_SUBSET.json and images/SUBSET/."""

    overrules = ("coco",)
    file_stem = r"instances_(.+)"
    header_pattern = r'^\s*\{\s*"licenses"\s*:\s*\[\s*\{\s*"name"\s*:\s*""'
