"""One small synthetic data set of coloured rectangles, written in each supported layout."""

import base64
import csv
import json

import numpy as np
from fake_detector import write_image

CLASSES = ["blue", "lime", "red"]
SIZE = (160, 120)
SPLITS = {
    "train": {
        "a": [("red", (10, 10, 40, 50)), ("blue", (110, 70, 150, 100))],
        "b": [("lime", (20, 30, 60, 90)), ("red", (80, 15, 120, 45))],
    },
    "val": {
        "c": [("red", (8, 12, 48, 60)), ("red", (60, 21, 92, 60)), ("blue", (100, 75, 160, 120))],
        "d": [("lime", (4, 0, 80, 60)), ("blue", (100, 30, 140, 90))],
    },
}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1, ensure_ascii=False), "utf-8")
    return path


def read_boxes(dataset):
    """Return the class names and boxes by image stem, in the form of a value of `SPLITS`."""
    images = {}
    for sample in dataset:
        boxes = np.round(sample.load().boxes.astype(float), 2).tolist()
        names = [dataset.class_names[label] for label in sample.labels]
        stem = sample.name.rpartition("/")[2].rpartition(".")[0]
        images[stem] = list(zip(names, map(tuple, boxes), strict=True))
    return images


def convert_to_xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def build_coco_document(images, directory, classes=CLASSES, prefix="", first_id=1):
    """Write the images to `directory` and return the document, with annotations first and categories reversed."""
    for stem, shapes in images.items():
        write_image(directory / f"{stem}.png", shapes)
    boxes = [(id, name, box) for id, shapes in enumerate(images.values(), first_id) for name, box in shapes]
    return {
        "annotations": [
            {
                "id": id,
                "image_id": image,
                "category_id": classes.index(name) + 1,
                "bbox": convert_to_xywh(box),
                "iscrowd": 0,
            }
            for id, (image, name, box) in enumerate(boxes, first_id)
        ],
        "images": [
            {"id": id, "file_name": f"{prefix}{stem}.png", "width": SIZE[0], "height": SIZE[1]}
            for id, stem in enumerate(images, first_id)
        ],
        "categories": [{"id": id, "name": name} for id, name in enumerate(classes, 1)][::-1],
    }


def write_coco(root, splits=SPLITS, classes=CLASSES):
    for split, images in splits.items():
        document = build_coco_document(images, root / f"{split}2017", classes)
        write_file(root / f"annotations/instances_{split}2017.json", document)
        write_file(root / f"annotations/captions_{split}2017.json", {"images": [], "annotations": []})
    return root


def write_roboflow(root):
    """Ids from 0, and a parent category that shares its name with a real class."""
    for split, directory in (("train", "train"), ("val", "valid")):
        document = build_coco_document(SPLITS[split], root / directory, first_id=0)
        children = [category | {"supercategory": "red"} for category in document["categories"]]
        document["categories"] = [{"id": 0, "name": "red", "supercategory": "none"}, *children]
        write_file(root / directory / "_annotations.coco.json", document)
    return root


def write_cvat(root):
    for split, subset in (("train", "Train"), ("val", "Validation")):
        document = build_coco_document(SPLITS[split], root / "images" / subset)
        write_file(
            root / f"annotations/instances_{subset}.json", {"licenses": [{"name": "", "id": 0, "url": ""}]} | document
        )
    return root


def write_objects365_v1(root):
    for split, images in SPLITS.items():
        write_file(root / f"objects365_{split}.json", build_coco_document(images, root / split, first_id=0))
    return root


def write_objects365_v2(root, subdirectory="patch6"):
    for split, images in SPLITS.items():
        document = build_coco_document(images, root / split / subdirectory, prefix="images/v1/patch6/")
        write_file(root / split / f"zhiyuan_objv2_{split}.json", document)
    return root


def write_v3det(root):
    for split, images in SPLITS.items():
        document = build_coco_document(images, root / "images/n077", prefix="images/n077/")
        write_file(root / f"annotations/v3det_2023_v1_{split}.json", document)
    write_file(root / "annotations/v3det_2023_v1_category_tree.json", {"id2name": {}})
    return root


def write_lvis(root, classes=CLASSES):
    """Images have no `file_name`, and list the absent ones of `CLASSES` as negatives."""
    for split, name in (("train", "train"), ("val", "minival_inserted_image_name")):
        document = build_coco_document(SPLITS[split], root / f"{split}2017", classes)
        for image, shapes in zip(document["images"], SPLITS[split].values(), strict=True):
            image["coco_url"] = f"http://images.cocodataset.org/{split}2017/{image.pop('file_name')}"
            image["neg_category_ids"] = [classes.index(label) + 1 for label in CLASSES if label not in dict(shapes)]
            image["not_exhaustive_category_ids"] = []
        for category in document["categories"]:
            category["frequency"] = "rcf"[category["id"] % 3]
        write_file(root / f"annotations/lvis_v1_{name}.json", document)
    return root


def write_openimages(root, header=""):
    class_rows = "".join(f"/m/0{name},{name}\n" for name in CLASSES)
    write_file(root / "annotations/class-descriptions-boxable.csv", header + class_rows)
    for split, directory, prefix in (("train", "train", "oidv6-"), ("val", "validation", "")):
        boxes = {stem: [(f"/m/0{name}", box) for name, box in shapes] for stem, shapes in SPLITS[split].items()}
        write_openimages_boxes(root / f"annotations/{prefix}{directory}-annotations-bbox.csv", boxes)
        for stem, shapes in SPLITS[split].items():
            write_image(root / "OpenImages" / directory / f"{stem}.jpg", shapes)
    return root


def write_openimages_boxes(path, images):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        file.write("ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,")
        file.write("IsOccluded,IsTruncated,IsGroupOf,IsDepiction,IsInside\n")
        for id, boxes in images.items():
            for label, (x1, y1, x2, y2) in boxes:
                writer.writerow([id, "xclick", label, 1, x1 / 160, x2 / 160, y1 / 120, y2 / 120, 1, 0, -1, 1, 0])


def format_odvg_line(name, boxes):
    instances = [{"bbox": box, "label": label, "category": category} for label, category, box in boxes]
    line = {"filename": name, "height": SIZE[1], "width": SIZE[0], "detection": {"instances": instances}}
    return json.dumps(line, ensure_ascii=False) + "\n"


def write_odvg(root):
    write_file(root / "shapes_label_map.json", dict(enumerate(CLASSES)))
    for split, images in SPLITS.items():
        lines = []
        for stem, shapes in images.items():
            write_image(root / split / f"{stem}.png", shapes)
            lines.append(format_odvg_line(f"{stem}.png", [(CLASSES.index(name), "stale", box) for name, box in shapes]))
        write_file(root / f"shapes_{split}_od.json", "".join(lines))
    return root


def write_voc(root):
    for split, images in SPLITS.items():
        write_file(root / f"ImageSets/Main/{split}.txt", "".join(f"{stem}\n" for stem in images))
        write_file(root / f"ImageSets/Main/red_{split}.txt", "".join(f"{stem} -1\n" for stem in images))
        for stem, shapes in images.items():
            write_image(root / f"JPEGImages/{stem}.png", shapes)
            objects = "".join(
                f"<object>\n<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part><name>{name}</name>\n<bndbox>"
                f"<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>\n</object>\n"
                for name, (x1, y1, x2, y2) in shapes
            )
            header = f"<filename>{stem}.png</filename>\n<size><width>160</width><height>120</height></size>"
            write_file(root / f"Annotations/{stem}.xml", f"<annotation>\n{header}\n{objects}</annotation>\n")
    return root


def write_yolo(root):
    write_file(root / "data.yaml", f"train: ../train/images\nval: ../val/images\nnc: 3\nnames: {CLASSES}\n")
    for split, images in SPLITS.items():
        for stem, shapes in images.items():
            write_image(root / split / f"images/{stem}.png", shapes)
            rows = [
                f"{CLASSES.index(name)} {(x1 + x2) / 320} {(y1 + y2) / 240} {(x2 - x1) / 160} {(y2 - y1) / 120}\n"
                for name, (x1, y1, x2, y2) in shapes
            ]
            write_file(root / split / f"labels/{stem}.txt", "".join(rows))
    return root


def write_labelme(root, embedded=False):
    for split, images in SPLITS.items():
        for stem, shapes in images.items():
            image = write_image(root / split / f"{stem}.png", shapes)
            document = {
                "shapes": [
                    {"label": name, "points": [box[2:], box[:2]], "shape_type": "rectangle"} for name, box in shapes
                ],
                "imagePath": f"../{split}/{stem}.png",
                "imageData": base64.b64encode(image.read_bytes()).decode() if embedded else None,
                "imageHeight": SIZE[1],
                "imageWidth": SIZE[0],
            }
            write_file(root / split / f"{stem}.json", document)
            if embedded:
                image.unlink()
    return root


def write_imagefolder(root):
    for split, images in SPLITS.items():
        lines = []
        for stem, shapes in images.items():
            write_image(root / split / f"{stem}.png", shapes)
            objects = {"bbox": [convert_to_xywh(box) for _, box in shapes], "categories": [name for name, _ in shapes]}
            lines.append(json.dumps({"file_name": f"{stem}.png", "objects": objects}, ensure_ascii=False) + "\n")
        write_file(root / split / "metadata.jsonl", "".join(lines))
    return root


def write_odinw(root, directories):
    """Write `SPLITS` to each of `directories`. One named `export` holds both splits without subdirectories."""
    for directory in directories:
        for split, name in (("train", "train"), ("val", "valid")):
            is_flat = directory.endswith("export")
            split_directory = root / directory if is_flat else root / directory / name
            prefix = f"{split}_" if is_flat else ""
            document = build_coco_document(SPLITS[split], split_directory)
            write_file(split_directory / f"{prefix}annotations_without_background.json", document)
            write_file(split_directory / "_annotations.coco.json", document | {"annotations": []})
    return root
