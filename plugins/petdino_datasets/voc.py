"""Pascal VOC."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from petdino_core.data import IMAGE_SUFFIXES, WHOLE, Adapter, Box, Category, Picture, Record, Sources, get_split_role
from petdino_datasets.discovery import find_image_directories, glob_paths, has_matching_file, search_header
from petdino_datasets.geometry import bound_rotated_box
from petdino_datasets.parsing import parse_box, parse_class_name, parse_flag, parse_size

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
PRESENCE_FLAG = re.compile(r"\s+-?[01]$")
"""Ends each line of a per-class list."""


class Voc(Adapter):
    """Pascal VOC XML: Annotations/, JPEGImages/ and ImageSets/Main/SPLIT.txt, or XML files beside the images."""

    def splits(self) -> Mapping[str, Path | list[Path]]:
        """Map each split to lists of image ids, an XML file or a directory of XML files."""
        if _has_voc_file(self.location, "Annotations/*.xml", "Annotations/*/*.xml", "*.xml"):
            id_lists = glob_paths(self.location, "ImageSets/Main/*.txt") if self.location.is_dir() else []
            return _group_id_lists(id_lists) or {WHOLE: self.location}
        directories = [path for path in glob_paths(self.location, "*/") if path.is_dir() and get_split_role(path.name)]
        return {path.name: path for path in directories if _has_voc_file(path, "Annotations/*.xml", "*.xml")}

    def read(self, split: Path | list[Path], sources: Sources) -> Iterator[Record]:
        # Often no file lists the classes, and every split must have the same ones, so all XML files are read.
        paths = sources.walk(self.location, {".xml"}) if self.location.is_dir() else [self.location]
        annotations = [_parse_annotation(path, sources) for path in paths if not _is_unrelated_xml(path)]
        yield from (Category(name, name, placeholder=name == "background") for name in self._read_label_map(sources))
        class_names = {str(box.category_id) for annotation in annotations for box in annotation.boxes}
        yield from (Category(name, name) for name in sorted(class_names))

        annotations_by_id = {annotation.id: annotation for annotation in annotations}
        if isinstance(split, list):
            annotations = []
            for listed_id in _read_listed_ids(split, sources):
                if match := annotations_by_id.get(listed_id) or annotations_by_id.get(listed_id.rpartition(".")[0]):
                    annotations.append(match)
                else:
                    yield Picture(listed_id, f"{listed_id}.xml", None)
            split = split[0]
        else:
            annotations = [annotation for annotation in annotations if annotation.path.is_relative_to(split)]

        find_directories = cache(find_image_directories)
        for image_id, annotation in enumerate(annotations, 1):
            # `filename` is stale after a rename, so the XML file's own stem is tried first.
            declared_path = Path(annotation.file_name)
            names = [annotation.id + suffix for suffix in (declared_path.suffix, *sorted(IMAGE_SUFFIXES)) if suffix]
            if declared_path.stem not in annotations_by_id:
                names.append(annotation.file_name)
            image_path = sources.find(names, [annotation.path.parent, *find_directories(annotation.root, split.stem)])
            prefix = annotation.root.relative_to(split) if annotation.root.is_relative_to(split) else Path()
            name = (prefix / annotation.id).with_name(Path(image_path or names[0]).name)
            yield Picture(image_id, name.as_posix(), image_path, annotation.size)
            yield from (box._replace(image_id=image_id) for box in annotation.boxes)

    def _read_label_map(self, sources: Sources) -> list[str]:
        """Read CVAT's class list, whose lines are name:colour:parts:actions."""
        paths = glob_paths(self.location, "labelmap.txt") if self.location.is_dir() else []
        lines = [line for path in paths for line in sources.lines(path) if not line.startswith("# ")]
        return [parse_class_name(line.rsplit(":", 3)[0]) for line in lines]


class _Annotation(NamedTuple):
    path: Path
    root: Path
    """The parent of Annotations/, or of `path` if there is no such directory."""
    id: str
    file_name: str
    size: tuple[int, int]
    boxes: list[Box]


def _has_voc_file(location: Path, *glob_patterns: str) -> bool:
    return has_matching_file(location, glob_patterns, ".xml", r"<annotation[\s>]")


def _group_id_lists(paths: list[Path]) -> dict[str, list[Path]]:
    """Map split names to SPLIT.txt files, or if there are none, as in a VoTT export, to the CLASS_SPLIT.txt files."""
    if splits := {path.stem: [path] for path in paths if not _is_per_class_list(path)}:
        return splits
    per_class_lists = defaultdict(list)
    for path in paths:
        _, separator, split_name = path.stem.rpartition("_")
        if separator and get_split_role(split_name):
            per_class_lists[split_name].append(path)
    return per_class_lists


def _is_per_class_list(path: Path) -> bool:
    """Test whether the first lines end in 1, 0 or -1. An empty list is per class if its name has a prefix."""
    if "_" not in path.stem and get_split_role(path.stem):
        return False
    header = search_header(path, r"\S.*(\n.*){0,20}")
    if header is None:
        return "_" in path.stem
    return all(PRESENCE_FLAG.search(line.rstrip()) for line in header[0].splitlines() if line.strip())


def _read_listed_ids(paths: list[Path], sources: Sources) -> list[str]:
    listed_ids = []
    for path in paths:
        lines = [line.replace("\\", "/") for line in sources.lines(path)]
        listed_ids += [PRESENCE_FLAG.sub("", line) for line in lines] if _is_per_class_list(path) else lines
    return list(dict.fromkeys(listed_ids))


def _is_unrelated_xml(path: Path) -> bool:
    """Test for another root tag, as in an editor's settings. An empty or corrupt file is parsed, and so reported."""
    first_tag = search_header(path, r"<([a-zA-Z][\w:.-]*)[\s/>]")
    return first_tag is not None and first_tag[1] != "annotation"


def _parse_annotation(path: Path, sources: Sources) -> _Annotation:
    tree = ElementTree.parse(sources.watch(path))
    boxes = []
    for element in sources.track_items(tree.findall("object"), "<object"):
        x1, y1, x2, y2 = parse_box([element.findtext(f"bndbox/{tag}") for tag in CORNER_TAGS])
        difficult = parse_flag(element.findtext("difficult", "").strip())
        degrees = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)  # Written by CVAT.
        corners = bound_rotated_box((x1 - 1, y1 - 1, x2, y2), degrees)
        boxes.append(Box(0, parse_class_name(element.findtext("name")), *corners, difficult))
    directory = next((parent for parent in path.parents[:4] if parent.name.lower() == "annotations"), None)
    return _Annotation(
        path=path,
        root=(directory or path).parent,
        id=path.relative_to(directory or path.parent).with_suffix("").as_posix(),
        file_name=tree.findtext("filename", "").strip(),
        size=parse_size(tree.findtext("size/width"), tree.findtext("size/height")),
        boxes=boxes,
    )
