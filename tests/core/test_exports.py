import json
import shutil
from itertools import chain
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from fake_detector import SHAPES, FakeDetector, write_image
from PIL import Image
from pycocotools.coco import COCO
from supervision import DetectionDataset

from petdino_core import detect_folder, open_dataset
from petdino_core.labelling import FORMATS, Box, UserAnnotations, accept_labels, find_images, read_own_labels

NAMES = ['no: <été> & "co"', "lime", "blue"]
"""The first finds red patches, and the second nothing."""
STEMS = {"a.jpg": "a_jpg", "a.png": "a_png", "empty.png": "empty", "images/b 1.png": "images_b 1"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return a run's output directory, and for each image its (name, x1, y1, x2, y2) rows."""
    image_directory = tmp_path_factory.mktemp("exports") / "my photos"
    write_image(image_directory / "a.jpg", SHAPES[1:], is_rotated=True)
    write_image(image_directory / "a.png")
    write_image(image_directory / "empty.png", [])
    write_image(image_directory / "images/b 1.png", [("red", (0, 0, 7, 9)), ("blue", (190, 80, 201, 97))], (201, 97))
    output_directory = image_directory.parent / "out"
    detect_folder(FakeDetector(), image_directory, NAMES, output_directory, formats=list(FORMATS))
    records = map(json.loads, (output_directory / "detections.jsonl").read_text().splitlines())
    expected = {record["image"]: [(box["label"], *box["box"]) for box in record["detections"]] for record in records}
    assert [len(boxes) for boxes in expected.values()] == [2, 3, 0, 2]
    return output_directory, expected


def assert_same_boxes(actual, expected, tolerance=0.01):
    """`actual` is keyed by an image's name or by its stem."""
    assert len(actual) == len(expected)
    for name, expected_rows in expected.items():
        boxes = sorted(actual[name] if name in actual else actual[STEMS[name]])
        assert [box[0] for box in boxes] == [box[0] for box in sorted(expected_rows)]
        assert np.allclose([box[1:] for box in boxes], [box[1:] for box in sorted(expected_rows)], atol=tolerance)


def rename_for_voc(expected):
    return {key: [(name.replace(":", "_"), *box) for name, *box in rows] for key, rows in expected.items()}


def read_export(location):
    actual = {}
    for split in open_dataset(location, keep_predictions=True).splits:
        dataset = open_dataset(location, split, keep_predictions=True)
        for sample in dataset:
            loaded = sample.load()
            key = sample.name if location.is_file() else Path(sample.name).stem
            pairs = zip(loaded.labels, loaded.boxes, strict=True)
            actual[key] = [(dataset.class_names[label], *box) for label, box in pairs]
    return actual


@pytest.mark.parametrize("output", ["coco.json", "yolo", "voc", "labelme"])
def test_adapters_read_each_export(run, output):
    output_directory, expected = run
    assert_same_boxes(read_export(output_directory / output), rename_for_voc(expected) if output == "voc" else expected)
    expected_names = [name.replace(":", "_") if output == "voc" else name for name in NAMES]
    class_names = open_dataset(output_directory / output, keep_predictions=True).class_names
    assert output == "labelme" or class_names == tuple(expected_names)


def test_coco_export_meets_cvat_requirements(run):
    output_directory, expected = run
    coco = COCO(output_directory / "coco.json")
    assert (list(coco.cats), list(coco.imgs), list(coco.anns)) == ([1, 2, 3], [1, 2, 3, 4], list(range(1, 8)))
    assert all(annotation["segmentation"] == [] and annotation["iscrowd"] == 0 for annotation in coco.anns.values())
    actual = {image["file_name"]: [] for image in coco.imgs.values()}
    for annotation in coco.anns.values():
        x, y, width, height = annotation["bbox"]
        name = coco.cats[annotation["category_id"]]["name"]
        actual[coco.imgs[annotation["image_id"]]["file_name"]].append((name, x, y, x + width, y + height))
    assert_same_boxes(actual, expected)


def read_with_supervision(output_directory, image_directory, layout):
    """Return (name, x1, y1, x2, y2) rows, keyed by relative path for COCO and by file stem otherwise."""
    if layout == "coco":
        datasets = [DetectionDataset.from_coco(str(image_directory), str(output_directory / "coco.json"))]
    elif layout == "yolo":
        splits = [path.name for path in output_directory.glob("yolo/images/*")]
        arguments = ((f"images/{split}", f"labels/{split}", "data.yaml") for split in splits)
        datasets = [
            DetectionDataset.from_yolo(*(str(output_directory / "yolo" / part) for part in parts))
            for parts in arguments
        ]
    else:
        parts = "JPEGImages", "Annotations"
        datasets = [DetectionDataset.from_pascal_voc(*(str(output_directory / "voc" / part) for part in parts))]
    rows = {}
    for path, _, detections in chain(*datasets):
        key = Path(path).relative_to(image_directory).as_posix() if layout == "coco" else Path(path).stem
        pairs = zip(detections.class_id, detections.xyxy, strict=True)
        rows[key] = [(datasets[0].classes[label], *box) for label, box in pairs]
    return rows


@pytest.mark.parametrize("layout", ["coco", "yolo", "voc"])
def test_supervision_reads_export(run, layout):
    output_directory, expected = run
    actual = read_with_supervision(output_directory, output_directory.parent / "my photos", layout)
    if layout == "voc":
        assert_same_boxes(actual, rename_for_voc(expected), 1)
    else:
        assert_same_boxes(actual, expected)


@pytest.mark.parametrize(("layout", "key"), [("coco", "sub/b.png"), ("yolo", "sub_b"), ("voc", "sub_b")])
def test_supervision_reads_image_from_subdirectory(tmp_path, layout, key):
    write_image(tmp_path / "photos/sub/b.png")
    detect_folder(FakeDetector(), tmp_path / "photos", ["red", "blue"], tmp_path / "out", formats=list(FORMATS))
    actual = read_with_supervision(tmp_path / "out", tmp_path / "photos", layout)
    assert list(actual) == [key]
    expected = [(name, *box) for name, (_, box) in zip(["red", "red", "blue"], SHAPES, strict=True)]
    assert_same_boxes(actual, {key: expected}, 1 if layout == "voc" else 0.01)


def test_label_studio_tasks_match_labelling_interface(run):
    output_directory, expected = run
    view = ElementTree.parse(output_directory / "label-studio/config.xml")
    assert [label.get("value") for label in view.iter("Label")] == NAMES
    actual = {}
    for task in json.loads((output_directory / "label-studio/tasks.json").read_text()):
        path = unquote(task["data"]["image"].removeprefix("/data/local-files/?d="))
        assert (output_directory.parent / path).is_file()
        regions, boxes = task["predictions"][0]["result"], actual.setdefault(path.removeprefix("my photos/"), [])
        assert len({region["id"] for region in regions}) == len(regions)
        for region in regions:
            assert region["from_name"] == view.find("RectangleLabels").get("name")
            assert region["to_name"] == view.find("Image").get("name")
            value = region["value"]
            x_scale, y_scale = region["original_width"] / 100, region["original_height"] / 100
            x, y = value["x"] * x_scale, value["y"] * y_scale
            boxes.append((*value["rectanglelabels"], x, y, x + value["width"] * x_scale, y + value["height"] * y_scale))
    assert_same_boxes(actual, expected)


@pytest.fixture
def labelled(run, tmp_path):
    """Renamed copies of two of the run's images, of which only the first has been labelled."""
    directory = tmp_path / "labelled"
    (directory / "images").mkdir(parents=True)
    (directory / "labels").mkdir()
    shutil.copy(run[0].parent / "my photos/a.png", directory / "images/copy.png")
    shutil.copy(run[0].parent / "my photos/a.jpg", directory / "images/unreviewed.jpg")
    (directory / "labels/copy.txt").write_text("0 0.5 0.5 0.5 0.5\n1 0.25 0.25 0.5 0.5\n")
    (directory / "data.yaml").write_text(yaml.safe_dump({"train": "images", "names": ["blue", "lid"]}))
    return open_dataset(directory)


def test_user_annotations_replace_detections_in_exports(run, labelled, tmp_path):
    image_directory, output_directory = run[0].parent / "my photos", tmp_path / "out"
    own_labels = read_own_labels(labelled, find_images(image_directory))
    detect_folder(
        FakeDetector(), image_directory, NAMES, output_directory, formats=list(FORMATS), own_labels=own_labels
    )

    user_rows = {"a.png": [("blue", 40, 30, 120, 90), ("lid", 0, 0, 80, 60)]}
    for output in "coco.json", "yolo", "labelme":
        assert_same_boxes(read_export(output_directory / output), run[1] | user_rows)
    assert_same_boxes(read_export(output_directory / "voc"), rename_for_voc(run[1] | user_rows))
    tasks = json.loads((output_directory / "label-studio/tasks.json").read_text())
    assert ["annotations" in task for task in tasks] == [False, True, False, False]


def test_user_annotations_match_by_content_not_name(labelled, tmp_path):
    assert read_own_labels(labelled, find_images(write_image(tmp_path / "copy.png", []))) == {}


def test_incomplete_annotations_keep_other_detections():
    detections = [Box("jar", [x, 0, x + 10, 10], 0.9) for x in (0, 20, 40)]
    moved = Box("lid", [1, 1, 11, 10])
    assert UserAnnotations([moved], removed=[[20, 0, 30, 10]], complete=False).merge_detections(detections) == [
        moved,
        detections[2],
    ]


def test_yolo_split_is_disjoint_and_stable_as_images_are_added(tmp_path):
    def export_splits(image_count):
        for index in range(image_count):
            write_image(tmp_path / f"photos/{index}.png", [("red", (1, 1, 5, 5))], (8, 8))
        detect_folder(
            FakeDetector(), tmp_path / "photos", ["red"], tmp_path / "out", formats=["yolo"], draw_images=False
        )
        config = yaml.safe_load((tmp_path / "out/yolo/data.yaml").read_text())
        return [{path.stem for path in (tmp_path / "out/yolo" / config[key]).iterdir()} for key in ("train", "val")]

    assert list(map(len, export_splits(2))) == [1, 1]
    train, validation = export_splits(30)
    assert len(train) + len(validation) == len(train | validation) == 30
    assert 3 <= len(validation) <= 9
    later_train, later_validation = export_splits(40)
    assert train <= later_train
    assert validation <= later_validation


def test_images_that_tools_cannot_read_are_exported_as_png(tmp_path):
    image = Image.open(write_image(tmp_path / "photos/kept.jpg"))
    for name in "a.jfif", "b.jpe", "c.gif", "d.ppm", "e.tif":
        image.save(tmp_path / "photos" / name)
    Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 16).save(tmp_path / "photos/f.png")
    detect_folder(FakeDetector(), tmp_path / "photos", ["red"], tmp_path / "out", formats=list(FORMATS))

    tasks = json.loads((tmp_path / "out/label-studio/tasks.json").read_text())
    task_paths = [tmp_path / task["data"]["image"].partition("?d=")[2] for task in tasks]
    patterns = "yolo/images/*/*", "voc/JPEGImages/*", "labelme/*g"
    for paths in task_paths, *(list((tmp_path / "out").glob(pattern)) for pattern in patterns):
        assert sorted(path.name for path in paths) == [*(f"{stem}.png" for stem in "abcdef"), "kept.jpg"]
        for path in paths:
            assert Image.open(path).mode == "RGB"
            assert Image.open(path).getpixel((20, 20))[0] > 240


def test_voc_class_names_are_valid_in_cvat_and_are_restored_on_import(tmp_path):
    names = ["#1", "a:b", "a_b"]
    detect_folder(FakeDetector(), write_image(tmp_path / "a.png", SHAPES[:2]), names, tmp_path / "out", formats=["voc"])
    label_map = (tmp_path / "out/voc/labelmap.txt").read_text().splitlines()
    assert [line.split(":")[0] for line in label_map] == ["_1", "a_b_", "a_b"]

    accept_labels(tmp_path / "out/voc")
    dataset = open_dataset(tmp_path / "out")
    assert dataset.class_names == ("#1",)
