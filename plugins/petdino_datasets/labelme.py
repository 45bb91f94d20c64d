"""LabelMe."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from petdino_core.data import WHOLE, Adapter, Box, Category, Dropped, Picture, Record, Sources, get_split_role
from petdino_datasets.discovery import glob_paths, has_matching_file
from petdino_datasets.geometry import Corners, bound_boxes, bound_ellipse, bound_points
from petdino_datasets.parsing import parse_class_name, parse_size

OPEN_SHAPE_TYPES = ("point", "points", "line", "linestrip")
RESERVED_LABELS = ("__ignore__", "_background_")


class LabelMe(Adapter):
    """LabelMe: one JSON file per image, with rectangles, polygons or circles. The image may be embedded."""

    def splits(self) -> Mapping[str, Path]:
        if _has_labelme_file(self.location):
            return {WHOLE: self.location}
        directories = [path for path in glob_paths(self.location, "*/") if _has_labelme_file(path)]
        if not directories:
            return {}
        splits = {directory.name: directory for directory in directories if get_split_role(directory.name)}
        return splits or {WHOLE: self.location}

    def read(self, split: Path, sources: Sources) -> Iterator[Record]:
        # No file lists the classes, and every split must have the same ones, so the files of all splits are read.
        root = self.location if self.location.is_dir() else self.location.parent
        paths = sources.walk(root, {".json"}) if self.location.is_dir() else [self.location]
        class_names: set[str] = set()
        for path in paths:
            if not _has_labelme_file(sources.watch(path)):
                yield Dropped("JSON files that are empty or not LabelMe's")
                continue
            document = sources.json(path)
            image = _parse_image(document, path, root, sources)
            boxes = list(_parse_shapes(image.id, sources.track_items(document["shapes"], '"points"')))
            class_names |= {str(box.category_id) for box in boxes if isinstance(box, Box)}
            if path.is_relative_to(split):
                yield image
                yield from boxes
        yield from (Category(name, name) for name in sorted(class_names))


def _has_labelme_file(location: Path) -> bool:
    return has_matching_file(location, ["*.json"], ".json", r'"shapes"\s*:\s*\[|"imageData"\s*:')


def _parse_image(document: dict[str, Any], annotation_path: Path, root: Path, sources: Sources) -> Picture:
    """Prefer the image file, which users work with, to the copy embedded in `document`."""
    declared_path = document["imagePath"].replace("\\", "/")
    names = [declared_path, annotation_path.stem + Path(declared_path).suffix]
    image_path = sources.find(names, [annotation_path.parent])
    relative_path = annotation_path.relative_to(root)
    return Picture(
        relative_path.as_posix(),
        relative_path.with_name(Path(image_path or declared_path).name).as_posix(),
        image_path or base64.b64decode(document.get("imageData") or "") or None,
        parse_size(document.get("imageWidth"), document.get("imageHeight")),
    )


def _parse_shapes(image_id: int | str, shapes: Iterable[dict[str, Any]]) -> Iterator[Box | Dropped]:
    """The shapes with one label and `group_id` are parts of one object."""
    parts_by_object: dict[tuple[str, str | int], list[Corners]] = defaultdict(list)
    for index, shape in enumerate(shapes):
        if shape.get("shape_type") in OPEN_SHAPE_TYPES or not shape["points"]:
            yield Dropped("points and lines")
        elif (name := parse_class_name(shape["label"])) in RESERVED_LABELS:
            yield Dropped(f"shapes labelled {name}")
        else:
            group_id = shape.get("group_id")
            parts_by_object[name, index if group_id in (None, "") else str(group_id)].append(_bound_shape(shape))
    for (name, _), parts in parts_by_object.items():
        yield Box(image_id, name, *bound_boxes(parts))


def _bound_shape(shape: dict[str, Any]) -> Corners:
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if shape.get("shape_type") == "circle":
        radius = math.dist(*points)
        return bound_ellipse(*points[0], radius, radius)
    return bound_points(points)
