"""Label Studio's JSON and JSON-MIN exports."""

import base64
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from petdino_core import PetDinoError
from petdino_core.data import (
    OUTPUT_MARKER,
    Adapter,
    Box,
    Category,
    Dropped,
    Picture,
    Record,
    Sources,
    is_image_name,
    read_header,
)
from petdino_datasets.discovery import (
    filter_by_header,
    find_image_directories,
    get_dataset_root,
    glob_paths,
    map_splits,
)
from petdino_datasets.geometry import Corners, bound_ellipse, bound_points, bound_rotated_box
from petdino_datasets.parsing import NORMALIZED_SIZE, parse_box, parse_class_name, parse_flag, parse_size

TASK_LIST_PATTERN = r'(?s:\A[^\[{]*\[\s*\{.*"(result|data|predictions|annotation_id)"\s*:)'
EXPORT_PATTERN = r'(?s:\A(?=.*"(annotations|completions|annotation_id)"\s*:))' + TASK_LIST_PATTERN
UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")
"""Label Studio prepends this to the name of an uploaded file."""

type Json = dict[str, Any]


class LabelStudio(Adapter):
    """Label Studio's JSON or JSON-MIN export, beside its images. Only submitted annotations are labels."""

    is_reviewed = True
    uses_image_root = True

    def splits(self) -> Mapping[str, Path]:
        paths = glob_paths(self.location, "*.json", "annotations/*.json")
        # Tasks with only predictions make no directory a data set. Given as a file, they get a specific error.
        pattern = TASK_LIST_PATTERN if self.location.is_file() else EXPORT_PATTERN
        paths = filter_by_header([path for path in paths if path.suffix.lower() == ".json"], pattern)
        if len(paths) > 1 and (self.location / OUTPUT_MARKER).exists():
            paths = [path for path in paths if path.name != "tasks.json"]  # petdino's own file has older annotations.
        return map_splits(self.location, [(path.stem, path) for path in paths])

    def read(self, split: Path, sources: Sources) -> Iterator[Record]:
        # No file lists the classes, and every split must have the same ones, so the files of all splits are read.
        class_names = set()
        for path in self.splits().values():
            for record in _read_export(path, sources):
                if isinstance(record, Box):
                    class_names.add(str(record.category_id))
                if path == split:
                    yield record
        yield from (Category(name, name) for name in sorted(class_names))


def parse_percent_boxes(results: list[Json]) -> list[tuple[str, Corners]]:
    """Return the label and bounding box of each labelled region of an annotation, in percent of the image's sides."""
    regions = _merge_results(results)
    width, height = _get_image_size(regions, None)
    records = (record for region in regions for record in _parse_region("", region, (width, height)))
    x_scale = 100 / width
    y_scale = 100 / height
    return [
        (str(box.category_id), (box.x1 * x_scale, box.y1 * y_scale, box.x2 * x_scale, box.y2 * y_scale))
        for box in records
        if isinstance(box, Box)
    ]


def _read_export(path: Path, sources: Sources) -> Iterator[Record]:
    annotations_by_name: dict[str, list[Json]] = defaultdict(list)
    for task in sources.json(path):
        annotations = _list_annotations(task)
        if annotations:
            annotations_by_name[_get_image_name(task.get("data", task))] += annotations
        else:
            yield Dropped("tasks without a submitted annotation")
    if not annotations_by_name:
        raise PetDinoError(f"{path}: no task has a submitted annotation, and predictions are not labels.")

    root = get_dataset_root(path)
    directories = find_image_directories(root, path.stem)
    subdirectories = glob_paths(root, "*/")
    names_by_path: dict[str, str] = {}
    for name, annotations in annotations_by_name.items():
        image_path = _find_image(name, directories, subdirectories, sources)
        relative_name = Path(image_path).relative_to(root).as_posix() if image_path else name
        if image_path is None and sources.image_root:  # The parent directory is the server's document root.
            input_directories = [sources.image_root, sources.image_root.parent]
            image_path = sources.find([name, UPLOAD_PREFIX.sub("", name)], input_directories)
        if image_path is None:
            yield Picture(name, name, None)
        elif names_by_path.setdefault(image_path, name) != name:
            raise ValueError(f"{names_by_path[image_path]} and {name} both resolve to {image_path}")
        annotation = max(reversed(annotations), key=_rank_annotation)
        try:
            regions = _merge_results(annotation["result"] or [])
            size = _get_image_size(regions, image_path)
            boxes = [record for region in regions for record in _parse_region(name, region, size)]
        except (KeyError, TypeError, ValueError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"in the task of {name}, {reason}") from error
        if image_path:
            yield Picture(name, relative_name, image_path, size)
        yield from boxes


def _list_annotations(task: Json) -> list[Json]:
    """Return the submitted annotations. A JSON-MIN row is one annotation, with its regions under the control's name."""
    if "annotation_id" in task and "data" not in task:
        lists = [value for value in task.values() if isinstance(value, list)]
        results = [{"value": item} for items in lists for item in items if isinstance(item, dict)]
        return [task | {"result": results}] if task["annotation_id"] else []
    annotations = task.get("annotations") or task.get("completions") or []
    return [item for item in annotations if not parse_flag(item.get("was_cancelled") or item.get("skipped"))]


def _rank_annotation(annotation: Json) -> tuple[bool, str]:
    """Of several annotations of one image, the ground truth is used, or else the latest."""
    timestamp = annotation.get("updated_at") or annotation.get("created_at") or ""
    return parse_flag(annotation.get("ground_truth")), str(timestamp)


def _get_image_name(data: Json) -> str:
    """Return the image's path on the server. Its key depends on the project's labelling configuration."""
    for value in [data.get("image"), *data.values()]:
        if isinstance(value, str) and is_image_name(name := _parse_url(value)):
            return name
    raise ValueError(f"a task's data names no image file: {data!r:.80}")


def _parse_url(url: str) -> str:
    if is_image_name(url) and not re.search(r"[?%]|://", url):
        return url.replace("\\", "/")
    parts = urlsplit(url.replace("\\", "/"))
    query = parse_qs(parts.query.replace("+", "%2B"))
    if "fileuri" in query:  # A cloud storage URI, which the server resolves.
        return _parse_url(base64.urlsafe_b64decode(query["fileuri"][0] + "==").decode())
    return query["d"][0].replace("\\", "/") if "d" in query else unquote(parts.path)


def _find_image(name: str, directories: list[Path], subdirectories: list[Path], sources: Sources) -> str | None:
    """An export has no images, so they may be in any subdirectory, under their names from before the upload."""
    original_name = UPLOAD_PREFIX.sub("", name)
    names = [name, original_name]
    if match := sources.find(names, directories):
        return match
    matches = {match for directory in subdirectories if (match := sources.find(names, [directory]))}
    if len(matches) > 1:
        raise ValueError(f"{name} may be {' or '.join(sorted(matches))}; move this file into its images' directory")
    return matches.pop() if matches else None


def _merge_results(results: list[Json]) -> list[Json]:
    """Results with one id describe one region, as when `Rectangle` and `Labels` are separate controls."""
    regions: dict[str | int, Json] = defaultdict(dict)
    for index, result in enumerate(results):
        if "value" in result:  # A relation has none.
            regions[result.get("id") or index] |= result | result["value"]
    return [region for region in regions.values() if region.keys() & {"x", "points", "rle", "vertices"}]


def _get_image_size(regions: list[Json], image_path: str | None) -> tuple[int, int]:
    """Coordinates are percentages, so only a rotation needs the size in pixels."""
    for region in regions:
        if min(size := parse_size(region.get("original_width"), region.get("original_height"))) > 1:
            return size
    if image_path and any(region.get("rotation") for region in regions):
        return read_header(image_path).size
    return NORMALIZED_SIZE


def _parse_region(image_id: str, region: Json, size: tuple[int, int]) -> Iterator[Box | Dropped]:
    corners = _bound_region(region, size[0] / 100, size[1] / 100)
    label_lists = [names for key, names in region.items() if key.endswith("labels") and names]
    names = label_lists[0] if label_lists else region.get("choices")
    if corners is None:
        yield Dropped("key points, lines and brush masks")
    elif not names:
        yield Dropped("regions without a label")
    else:
        for name in [names] if isinstance(names, str) else names:
            yield Box(image_id, parse_class_name(name), *corners)


def _bound_region(region: Json, scale_x: float, scale_y: float) -> Corners | None:
    def parse_pixels(*keys: str) -> Corners:
        x, y, extent_x, extent_y = parse_box([region[key] for key in keys])
        return x * scale_x, y * scale_y, extent_x * scale_x, extent_y * scale_y

    degrees = float(region.get("rotation") or 0)
    if region.get("points"):
        return bound_points((float(x) * scale_x, float(y) * scale_y) for x, y in region["points"])
    if "radiusX" in region:
        return bound_ellipse(*parse_pixels("x", "y", "radiusX", "radiusY"), degrees)
    if "height" in region or "rectanglelabels" in region:
        x, y, width, height = parse_pixels("x", "y", "width", "height")
        return bound_rotated_box(bound_points([(x, y), (x + width, y + height)]), degrees, pivot=(x, y))
    return None
