"""CVAT's own XML format, for images and for video."""

import html
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from petdino_core.data import WHOLE, Adapter, Box, Category, Dropped, Picture, Record, Sources
from petdino_datasets.discovery import (
    add_image_suffixes,
    filter_by_header,
    find_image_directories,
    get_dataset_root,
    glob_paths,
    map_splits,
)
from petdino_datasets.geometry import Corners, bound_boxes, bound_ellipse, bound_points, bound_rotated_box
from petdino_datasets.parsing import parse_box, parse_class_name, parse_flag, parse_size

HEADER_PATTERN = r"(?s)<annotations[\s>].*<(version|meta|image|track)[\s>]"
AREA_SHAPE_TAGS = ("box", "polygon", "ellipse", "mask")
AREA_LABEL_TYPES = ("any", "rectangle", "bbox", "polygon", "ellipse", "mask")
CROWD_ATTRIBUTES = ("is_crowd", "iscrowd", "difficult")


class CvatXml(Adapter):
    """CVAT for images or video 1.1: annotations.xml and images/. A project's subsets are splits."""

    def splits(self) -> Mapping[str, tuple[Path, str | None]]:
        """Map each split to its file and, if that file has several subsets, to one of them."""
        paths = [path for path in glob_paths(self.location, "*.xml", "annotations/*.xml") if _is_xml(path)]
        paths = filter_by_header(paths, HEADER_PATTERN)
        if len(paths) != 1:
            paths_by_split = map_splits(self.location, [(path.stem, path) for path in paths])
            return {name: (path, None) for name, path in paths_by_split.items()}
        subsets = _list_subsets(paths[0])
        return {subset: (paths[0], subset) for subset in subsets} if len(subsets) > 1 else {WHOLE: (paths[0], None)}

    def read(self, split: tuple[Path, str | None], sources: Sources) -> Iterator[Record]:
        path, subset = split
        document = ElementTree.parse(sources.watch(path)).getroot()
        for label in document.iterfind("meta//labels/label"):
            name = parse_class_name(label.findtext("name"))
            yield Category(name, name, placeholder=label.findtext("type", "any").strip() not in AREA_LABEL_TYPES)

        directories_by_subset: dict[str, list[Path]] = {}
        class_names = set()
        for image_id, frame in enumerate(_read_frames(document, sources), 1):
            records = list(_parse_shapes(image_id, frame.shapes))
            class_names |= {str(record.category_id) for record in records if isinstance(record, Box)}
            if subset not in (None, frame.subset):
                continue
            if frame.subset not in directories_by_subset:
                directories = find_image_directories(get_dataset_root(path), frame.subset or path.stem)
                directories_by_subset[frame.subset] = directories
            image_path = sources.find(add_image_suffixes(frame.name), directories_by_subset[frame.subset])
            name = Path(frame.name).with_name(Path(image_path).name).as_posix() if image_path else frame.name
            yield Picture(image_id, name, image_path, frame.size)
            yield from records
        yield from (Category(name, name) for name in sorted(class_names))


class _Frame(NamedTuple):
    name: str
    subset: str
    size: tuple[int, int]
    shapes: list[Element]


def _is_xml(path: Path) -> bool:
    return path.suffix.lower() == ".xml"


def _list_subsets(path: Path) -> list[str]:
    """Scan for the `subset` attributes without parsing the file, since every open lists the splits."""
    matches = dict.fromkeys(re.findall(rb"""\ssubset\s*=\s*(["'])(.*?)\1""", path.read_bytes()))
    return [html.unescape(name.decode(errors="replace")) for _, name in matches]


def _read_frames(document: Element, sources: Sources) -> Iterator[_Frame]:
    for image in sources.track_items(document.findall("image"), "<image "):
        size = parse_size(image.get("width"), image.get("height"))
        yield _Frame(image.attrib["name"].replace("\\", "/"), image.get("subset", ""), size, list(image))
    if document.find("image") is None:
        yield from _read_video_frames(document)


def _read_video_frames(document: Element) -> Iterator[_Frame]:
    """A track has a shape for every frame of its object. A task's frames without a shape are labelled as empty."""
    shapes_by_frame: dict[tuple[str, int], list[Element]] = defaultdict(list)
    if stop_frame := document.findtext("meta/*/stop_frame"):
        start_frame = int(document.findtext("meta/*/start_frame") or 0)
        step = int(document.findtext("meta/*/frame_filter", "").partition("=")[2] or 1)
        shapes_by_frame.update({("", number): [] for number in range(start_frame, int(stop_frame) + 1, step)})
    for track in document.iterfind("track"):
        for shape in track.iterfind("*[@frame]"):
            shape.set("label", track.attrib["label"])
            shapes_by_frame[track.get("subset", ""), int(shape.attrib["frame"])].append(shape)
    size = parse_size(*(document.findtext(f"meta/*/original_size/{tag}") for tag in ("width", "height")))
    for subset, number in sorted(shapes_by_frame):
        yield _Frame(f"frame_{number:06}", subset, size, shapes_by_frame[subset, number])


def _parse_shapes(image_id: int, shapes: Iterable[Element]) -> Iterator[Box | Dropped]:
    """The shapes of one label and group are parts of one object, unless several of them are boxes."""
    groups: dict[tuple[str, str | int], list[Element]] = defaultdict(list)
    for index, shape in enumerate(shapes):
        if shape.tag not in AREA_SHAPE_TAGS:
            yield Dropped("points, lines, cuboids, skeletons and tags")
        elif not parse_flag(shape.get("outside")):
            group_id = shape.get("group_id", "0")
            groups[parse_class_name(shape.get("label")), index if group_id == "0" else group_id].append(shape)
    for (name, _), group in groups.items():
        has_several_boxes = sum(shape.tag == "box" for shape in group) > 1
        objects = [[shape] for shape in group] if has_several_boxes else [group]
        for parts in objects:
            corners = bound_boxes(map(_bound_shape, parts)) if len(parts) > 1 else _bound_shape(parts[0])
            yield Box(image_id, name, *corners, any(map(_is_crowd, parts)))


def _is_crowd(shape: Element) -> bool:
    attributes = shape.iterfind("attribute")
    return any(attribute.get("name") in CROWD_ATTRIBUTES and parse_flag(attribute.text) for attribute in attributes)


def _bound_shape(shape: Element) -> Corners:
    def parse_attributes(*names: str) -> Corners:
        return parse_box([shape.attrib[name] for name in names])

    degrees = float(shape.get("rotation", 0))
    if shape.tag == "box":
        return bound_rotated_box(parse_attributes("xtl", "ytl", "xbr", "ybr"), degrees)
    if shape.tag == "ellipse":
        return bound_ellipse(*parse_attributes("cx", "cy", "rx", "ry"), degrees)
    if shape.tag == "mask":
        left, top, width, height = parse_attributes("left", "top", "width", "height")
        return left, top, left + width, top + height
    points = (point.split(",") for point in shape.attrib["points"].split(";"))
    return bound_points((float(x), float(y)) for x, y in points)
