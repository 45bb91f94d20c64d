"""Exporters for the formats that annotation tools and trainers import. Each streams its files as text."""

import json
import logging
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
import yaml
from PIL import ImageColor

from petdino_core.data.provenance import COCO_DESCRIPTION, COCO_FILE, COCO_RECORD_KEY, ManifestRecord
from petdino_core.errors import UsageError
from petdino_core.files import get_relative_path
from petdino_core.labelling.mask_encodings import encode_brush_rle, encode_coco_rle, trace_polygons
from petdino_core.labelling.output_directory import ImageCopy, OutputFile
from petdino_core.labelling.results import format_csv_row
from petdino_core.labelling.user_annotations import Box
from petdino_core.structures.drawing import get_label_color
from petdino_core.structures.masks import Mask

logger = logging.getLogger(__name__)

AREAS_FILE = "areas.csv"
VALIDATION_FRACTION = 0.2
SPLIT_SEED = 0


@dataclass(frozen=True)
class ExportImage:
    root: Path
    name: str
    """Relative to `root`."""
    stem: str
    """The unique stem of its output files."""
    size: tuple[int, int]
    boxes: Sequence[Box]
    is_reviewed: bool = False
    masks: Sequence[Mask] | None = None
    """One for each of `boxes`."""
    split: str | None = None
    """Its YOLO split: train, val or test. The default is drawn at random."""

    @property
    def path(self) -> Path:
        return self.root / self.name

    @property
    def flat_name(self) -> str:
        """The file name of its `ImageCopy`."""
        return self.stem + ImageCopy(self.path).suffix

    def iterate_objects(self) -> Iterator[tuple[Box, Mask | None]]:
        return zip(self.boxes, self.masks or repeat(None), strict=False)

    def make_manifest_record(self, join_parts: bool | None = None) -> ManifestRecord:
        """With a `Format.join_parts`, the record has the bounds of the polygons, which are what adapters read."""
        record = {"keys": [self.name, self.stem], "boxes": self.boxes, "reviewed": self.is_reviewed}
        if join_parts is None or not self.masks:
            return record
        boxes = []
        for box, mask in zip(self.boxes, self.masks, strict=True):
            vertices = np.concatenate(trace_polygons(mask, join_parts=join_parts)).round(2)
            boxes.append(box._replace(corners=[*vertices.min(0).tolist(), *vertices.max(0).tolist()]))
        return record | {"boxes": boxes, "source_boxes": [box.corners for box in self.boxes]}


@dataclass(frozen=True)
class Export:
    root: Path
    """The inputs' directory."""
    output_directory: Path
    class_names: tuple[str, ...]
    iterate_images: Callable[[], Iterator[ExportImage]]
    embeds_manifest: bool = False
    """Whether each image in coco.json has a copy of its manifest record."""

    @property
    def labels(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.class_names)}

    def generate_manifest_records(self, join_parts: bool | None = None) -> Iterator[ManifestRecord]:
        return (image.make_manifest_record(join_parts) for image in self.iterate_images())


def format_areas_csv(images: Iterable[ExportImage]) -> Iterator[str]:
    """Yield a row for each object, with its mask's area in pixels. A reviewed box has no score."""
    yield format_csv_row(["image", "class", "score", "x1", "y1", "x2", "y2", "area"])
    for image in images:
        for box, mask in zip(image.boxes, image.masks or (), strict=True):
            score = "" if box.score is None else str(box.score)
            yield format_csv_row([image.name, box.name, score, *map(str, box.corners), str(mask.area)])


def export_coco(export: Export) -> Iterator[OutputFile]:
    """CVAT requires ids that start at 1, and an empty `segmentation` on each box without a mask."""

    def generate_annotations() -> Iterator[dict[str, Any]]:
        ids = count(1)
        labels = export.labels
        for image_id, image in enumerate(export.iterate_images(), 1):
            for box, mask in image.iterate_objects():
                x1, y1, x2, y2 = box.corners
                width, height = round(x2 - x1, 2), round(y2 - y1, 2)
                yield {
                    "id": next(ids),
                    "image_id": image_id,
                    "category_id": labels[box.name] + 1,
                    "bbox": [x1, y1, width, height],
                    "area": mask.area if mask else round(width * height, 2),
                    "iscrowd": int(box.crowd),
                    "segmentation": encode_coco_rle(mask) if mask else [],
                } | _make_score_field(box)

    def generate_text() -> Iterator[str]:
        info = {"description": COCO_DESCRIPTION, "image_root": get_relative_path(export.root, export.output_directory)}
        yield f'{{"info": {json.dumps(info)},\n'
        yield '"licenses": [],\n"categories": '
        yield from _stream_json(
            {"id": label + 1, "name": name, "supercategory": ""} for name, label in export.labels.items()
        )
        yield ',\n"images": '
        yield from _stream_json(
            {"id": image_id, "file_name": image.name, "width": image.size[0], "height": image.size[1]}
            | ({COCO_RECORD_KEY: image.make_manifest_record()} if export.embeds_manifest else {})
            for image_id, image in enumerate(export.iterate_images(), 1)
        )
        yield ',\n"annotations": '
        yield from _stream_json(generate_annotations())
        yield "}\n"

    yield COCO_FILE, generate_text()


def export_yolo(export: Export) -> Iterator[OutputFile]:
    splits = _choose_splits(export)
    directories = {split: f"images/{split}" for split in ("train", "val", "test") if split in splits.values()}
    first_directory = next(iter(directories.values()), "images/train")
    required_entries = dict.fromkeys(["train", "val"], first_directory)  # Readers need both, even for one image.
    description = required_entries | directories | {"names": dict(enumerate(export.class_names))}
    yield "yolo/data.yaml", [yaml.safe_dump(description, allow_unicode=True, sort_keys=False)]
    labels = export.labels
    for image in export.iterate_images():
        rows = [_format_yolo_row(labels[box.name], box, mask, image.size) for box, mask in image.iterate_objects()]
        split = splits[image.stem]
        yield f"yolo/labels/{split}/{image.stem}.txt", rows
        yield f"yolo/images/{split}/{image.flat_name}", ImageCopy(image.path)


def make_voc_names(class_names: Sequence[str]) -> list[str]:
    """Return distinct names that CVAT imports: it rejects a name with `:`, and skips one that starts with `#`."""
    voc_names: list[str] = []
    for name in class_names:
        voc_name = re.sub("^#|:", "_", name)
        while voc_name != name and voc_name in (*class_names, *voc_names):
            voc_name += "_"
        voc_names.append(voc_name)
    return voc_names


def export_voc(export: Export) -> Iterator[OutputFile]:
    voc_names = dict(zip(export.class_names, make_voc_names(export.class_names), strict=True))
    colors = (",".join(map(str, ImageColor.getrgb(get_label_color(label)))) for label in count())
    yield "voc/labelmap.txt", (f"{name}:{rgb}::\n" for name, rgb in zip(voc_names.values(), colors, strict=False))
    yield "voc/ImageSets/Main/train.txt", (f"{image.stem}\n" for image in export.iterate_images())
    for image in export.iterate_images():
        root = ElementTree.Element("annotation")
        _add_fields(root, folder="JPEGImages", filename=image.flat_name)
        _add_fields(ElementTree.SubElement(root, "size"), width=image.size[0], height=image.size[1], depth=3)
        for box in image.boxes:
            element = ElementTree.SubElement(root, "object")
            _add_fields(element, name=voc_names[box.name], pose="Unspecified", truncated=0, difficult=int(box.crowd))
            x1, y1, x2, y2 = map(round, box.corners)
            x1, y1 = min(x1 + 1, image.size[0]), min(y1 + 1, image.size[1])  # Whole pixels from 1, both ends included.
            _add_fields(ElementTree.SubElement(element, "bndbox"), xmin=x1, ymin=y1, xmax=max(x1, x2), ymax=max(y1, y2))
        yield f"voc/Annotations/{image.stem}.xml", _format_xml(root)
        yield f"voc/JPEGImages/{image.flat_name}", ImageCopy(image.path)


def export_labelme(export: Export) -> Iterator[OutputFile]:
    for image in export.iterate_images():
        objects = enumerate(image.iterate_objects(), 1)
        shapes = [shape for number, (box, mask) in objects for shape in _make_labelme_shapes(box, mask, number)]
        document: dict[str, Any] = {
            "version": "5.0.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": image.flat_name,
            "imageData": None,
            "imageWidth": image.size[0],
            "imageHeight": image.size[1],
        }
        yield f"labelme/{image.stem}.json", [json.dumps(document), "\n"]
        yield f"labelme/{image.flat_name}", ImageCopy(image.path)


def export_label_studio(export: Export) -> Iterator[OutputFile]:
    """Tasks and their labelling interface. A reviewed image's boxes are annotations, and the others' predictions."""
    copy_directory = export.output_directory.resolve() / "label-studio/images"
    copies = {}  # Browsers show no TIFF, for example.
    has_masks = False
    for image in export.iterate_images():
        has_masks |= image.masks is not None
        if ImageCopy(image.path).is_converted:
            copies[image.name] = copy_directory / image.flat_name
            yield f"label-studio/images/{image.flat_name}", ImageCopy(image.path)
    document_root = export.root.parent
    if copies and not copy_directory.is_relative_to(document_root):
        document_root = Path(os.path.commonpath([document_root, copy_directory]))
        logger.warning(f"Set LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT to {document_root}, which holds every image.")

    def make_task(image: ExportImage) -> dict[str, Any]:
        relative_path = copies.get(image.name, image.path).relative_to(document_root)
        url = "/data/local-files/?d=" + quote(os.fsencode(relative_path.as_posix()))
        objects = enumerate(image.iterate_objects(), 1)
        regions = [region for number, (box, mask) in objects for region in _make_regions(box, mask, number, image.size)]
        if image.is_reviewed:
            return {"data": {"image": url}, "annotations": [{"result": regions}]}
        scores = [box.score for box in image.boxes if box.score is not None]
        mean = round(sum(scores) / max(1, len(scores)), 4)
        return {"data": {"image": url}, "predictions": [{"model_version": "petdino", "score": mean, "result": regions}]}

    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    controls = [ElementTree.SubElement(view, "RectangleLabels", name="label", toName="image")]
    if has_masks:
        controls.append(ElementTree.SubElement(view, "BrushLabels", name="mask", toName="image"))
    for control in controls:
        for label, name in enumerate(export.class_names):
            ElementTree.SubElement(control, "Label", value=name, background=get_label_color(label))
    yield "label-studio/config.xml", _format_xml(view)
    yield "label-studio/tasks.json", _stream_json(map(make_task, export.iterate_images()))


class Format(NamedTuple):
    output: str
    """The file or directory that it adds to the run's directory."""
    generate_files: Callable[[Export], Iterator[OutputFile]]
    has_images: bool = True
    """Whether it holds a copy of every image."""
    has_manifest: bool = True
    """Whether it needs a manifest, since its files do not tell predictions from labels."""
    join_parts: bool | None = None
    """If polygons replace its boxes when there are masks: whether an object is limited to one polygon."""


FORMATS = {
    "coco": Format(COCO_FILE, export_coco, has_images=False),
    "yolo": Format("yolo", export_yolo, join_parts=True),
    "voc": Format("voc", export_voc),
    "labelme": Format("labelme", export_labelme, join_parts=False),
    "label-studio": Format("label-studio", export_label_studio, has_images=False, has_manifest=False),
}


def get_format(name: str) -> Format:
    if name not in FORMATS:
        raise UsageError(f"No format {name!r}; choose {', '.join(FORMATS)}.")
    return FORMATS[name]


def _choose_splits(export: Export) -> dict[str, str]:
    """Draw by a hash of the stem, so that images keep their split as others are added. Two images fill both splits."""
    splits = {image.stem: image.split for image in export.iterate_images()}
    draws = {stem: random.Random(f"{SPLIT_SEED} {stem}").random() for stem, split in splits.items() if not split}
    ranked_stems = sorted(draws, key=draws.__getitem__)
    validation_count = max(1, sum(draw < VALIDATION_FRACTION for draw in draws.values()))
    splits |= dict.fromkeys(ranked_stems[: min(validation_count, len(draws) - 1)], "val")
    return {stem: split or "train" for stem, split in splits.items()}


def _format_yolo_row(label: int, box: Box, mask: Mask | None, size: tuple[int, int]) -> str:
    x1, y1, x2, y2 = box.corners
    points = trace_polygons(mask, join_parts=True)[0] if mask else [((x1 + x2) / 2, (y1 + y2) / 2), (x2 - x1, y2 - y1)]
    return f"{label} {' '.join(f'{value:.6f}' for value in np.divide(points, size).flat)}\n"


def _make_labelme_shapes(box: Box, mask: Mask | None, number: int) -> list[dict[str, Any]]:
    """The polygons of an object with several parts share a `group_id`."""
    if mask:
        parts = [polygon.round(2).tolist() for polygon in trace_polygons(mask, join_parts=False)]
    else:
        parts = [[box.corners[:2], box.corners[2:]]]
    fields = {"shape_type": "polygon" if mask else "rectangle", "group_id": number if len(parts) > 1 else None}
    return [{"label": box.name, "points": points, **fields, "flags": {}} for points in parts]


def make_label_studio_region(box: Box, identifier: str, size: tuple[int, int]) -> dict[str, Any]:
    x1, y1, x2, y2 = (100 * value / side for value, side in zip(box.corners, size * 2, strict=True))
    percentages = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}
    return {
        "id": identifier,
        "type": "rectanglelabels",
        "from_name": "label",
        "to_name": "image",
        "original_width": size[0],
        "original_height": size[1],
        "image_rotation": 0,
        "value": {key: round(value, 4) for key, value in percentages.items()}
        | {"rotation": 0, "rectanglelabels": [box.name]},
    } | _make_score_field(box)


def _make_regions(box: Box, mask: Mask | None, number: int, size: tuple[int, int]) -> list[dict[str, Any]]:
    """Return the rectangle, and any mask as a brush region that is its child."""
    rectangle = make_label_studio_region(box, f"box{number}", size)
    if mask is None:
        return [rectangle]
    brush = {
        "id": f"mask{number}",
        "parentID": rectangle["id"],
        "type": "brushlabels",
        "from_name": "mask",
        "value": {"format": "rle", "rle": encode_brush_rle(mask), "brushlabels": [box.name]},
    }
    return [rectangle, rectangle | brush]


def _make_score_field(box: Box) -> dict[str, float]:
    return {} if box.score is None else {"score": box.score}


def _stream_json(records: Iterable[Any]) -> Iterator[str]:
    """Stream a JSON array with one record per line."""
    yield "["
    for index, record in enumerate(records):
        yield (",\n" if index else "\n") + json.dumps(record)
    yield "\n]"


def _add_fields(parent: ElementTree.Element, **fields: object) -> None:
    for tag, value in fields.items():
        ElementTree.SubElement(parent, tag).text = str(value)


def _format_xml(root: ElementTree.Element) -> list[str]:
    ElementTree.indent(root)
    return [ElementTree.tostring(root, encoding="unicode"), "\n"]
