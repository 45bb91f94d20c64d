"""The exports of annotation and download tools, in the forms that those tools write."""

import base64
import json
import os
import shutil
import sys

import layouts
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fake_detector import write_image
from layouts import CLASSES, SPLITS, read_boxes, write_file
lazy import datasets

from petdino_core import PetDinoError, open_dataset
from petdino_core.data import OUTPUT_MARKER

BOX = (40, 30, 80, 90)
YOLO_ROW = "0 0.375 0.5 0.25 0.5"
JAR = [("jar", BOX)]
CVAT_BOX = '<box label="jar" xtl="40" ytl="30" xbr="80" ybr="90" {}/>'
RECTANGLE = {"x": 25, "y": 25, "width": 25, "height": 50}


def write_files(root, files):
    """A content of None is a 160x120 image."""
    for name, content in files.items():
        if content is None:
            write_image(root / name)
        else:
            write_file(root / name, content)
    return root


def read_splits(root):
    return {split: read_boxes(open_dataset(root, split)) for split in open_dataset(root).splits}


def make_cvat_xml(body, meta=""):
    labels = "<label><name>lid</name></label><label><name>night</name><type>tag</type></label>"
    header = f"<version>1.1</version><meta><job>{meta}<labels>{labels}</labels></job></meta>"
    return f"<annotations>\n{header}\n{body}</annotations>"


def make_cvat_image(name, shapes, attributes=""):
    return f'<image name="{name}" width="160" height="120" {attributes}>{shapes}</image>\n'


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ('<box label="jar" xtl="30" ytl="40" xbr="90" ybr="80" rotation="90.00"/>', JAR),
        ('<ellipse label="jar" cx="60" cy="60" rx="30" ry="20" rotation="270"/>', JAR),
        ('<mask label="jar" rle="0, 2400" left="40" top="30" width="40" height="60"/>', JAR),
        (
            '<polygon label="jar" points="40,30;50,30;50,40" group_id="1"/>'
            '<polygon label="jar" points="70,80;80,90;70,90" group_id="1"/>',
            JAR,
        ),
        (CVAT_BOX.format('group_id="1"') * 2, JAR * 2),
        (CVAT_BOX.format("") + '<tag label="night"/><polyline label="jar" points="1,1;9,9"/>', JAR),
    ],
)
def test_cvat_shapes_become_bounding_boxes(shapes, expected, tmp_path):
    document = make_cvat_xml(make_cvat_image("day/a.png", shapes) + make_cvat_image("b.png", ""))
    write_files(tmp_path, {"annotations.xml": document, "images/day/a.png": None, "images/b.png": None})
    dataset = open_dataset(tmp_path)
    assert (dataset.adapter, dataset.class_names) == ("cvat-xml", ("lid", "jar"))
    assert read_boxes(dataset) == {"a": expected, "b": []}


def test_cvat_project_subsets_are_splits(tmp_path):
    body = make_cvat_image("a.png", CVAT_BOX.format(""), 'subset="Train"')
    body += make_cvat_image("a.png", "", 'subset="Validation"')
    write_files(tmp_path, {"annotations.xml": make_cvat_xml(body), "images/Train/a.png": None})
    validation_path = write_image(tmp_path / "images/Validation/a.png")
    assert read_splits(tmp_path) == {"Train": {"a": JAR}, "Validation": {"a": []}}
    validation = open_dataset(tmp_path, "val")
    assert (validation[0].path, validation.class_names) == (validation_path, ("lid", "jar"))


def test_cvat_tracks_are_read_by_frame(tmp_path):
    shapes = CVAT_BOX.format('frame="2" outside="0"') + CVAT_BOX.format('frame="4" outside="1"')
    meta = "<start_frame>0</start_frame><stop_frame>4</stop_frame><frame_filter>step=2</frame_filter>"
    write_file(tmp_path / "annotations.xml", make_cvat_xml(f'<track id="0" label="jar">{shapes}</track>', meta))
    write_files(tmp_path, {f"images/frame_00000{number}.PNG": None for number in (0, 2, 4)})
    dataset = open_dataset(tmp_path)
    assert read_boxes(dataset) == {"frame_000000": [], "frame_000002": JAR, "frame_000004": []}
    assert not dataset.missing


def test_cvat_error_names_line_of_image(tmp_path):
    body = make_cvat_image("a.png", "") + make_cvat_image("b.png", '<box label="jar" xtl="1"/>')
    with pytest.raises(PetDinoError, match=r"annotations\.xml, line 4: 'ytl' is missing"):
        open_dataset(write_file(tmp_path / "annotations.xml", make_cvat_xml(body)))


def test_cvat_rotation_is_applied_in_coco_and_voc(tmp_path):
    document = layouts.build_coco_document({"a": [("red", (30, 40, 90, 80))]}, tmp_path / "coco")
    document["annotations"][0] |= {"segmentation": [], "attributes": {"rotation": 90.0}}
    assert read_boxes(open_dataset(write_file(tmp_path / "coco/labels.json", document))) == {"a": [("red", BOX)]}
    corners = "<bndbox><xmin>31</xmin><ymin>41</ymin><xmax>90</xmax><ymax>80</ymax></bndbox>"
    rotation = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    annotation = f"<annotation><object><name>jar</name>{corners}{rotation}</object></annotation>"
    assert read_boxes(open_dataset(write_files(tmp_path / "voc", {"a.xml": annotation, "a.png": None}))) == {"a": JAR}


def make_result(value, **fields):
    return {"original_width": 160, "original_height": 120, "value": value} | fields


def make_task(url, *results, **fields):
    return {"data": {"photo": url}, "annotations": [{"result": list(results)}]} | fields


JAR_RESULT = make_result(RECTANGLE | {"rectanglelabels": ["jar"]})
ROTATED = {"x": 50, "y": 25, "width": 37.5, "height": 100 / 3, "rotation": 90, "rectanglelabels": ["jar"]}


@pytest.mark.parametrize(
    "results",
    [
        [JAR_RESULT, {"type": "relation", "from_id": "a"}, make_result({"choices": ["night"]})],
        [{"value": JAR_RESULT["value"]}],
        [make_result(ROTATED)],
        [{"value": ROTATED}],
        [make_result({"points": [[25, 25], [50, 50], [30, 75]], "polygonlabels": ["jar"]})],
        [make_result({"x": 37.5, "y": 50, "radiusX": 12.5, "radiusY": 25, "ellipselabels": ["jar"]})],
        [make_result(RECTANGLE, id="r"), make_result(RECTANGLE | {"labels": ["jar"]}, id="r")],
        [JAR_RESULT, make_result({"x": 5, "y": 5, "width": 0.3, "keypointlabels": ["lid"]})],
    ],
)
def test_label_studio_regions_become_bounding_boxes(results, tmp_path):
    dataset = open_dataset(write_files(tmp_path, {"a.png": None, "project.json": [make_task("a.png", *results)]}))
    assert (dataset.adapter, dataset.class_names, read_boxes(dataset)) == ("label-studio", ("jar",), {"a": JAR})


@pytest.mark.parametrize(
    "url",
    [
        "/data/local-files/?d=home/me/photos/a%20b%2Bc.png",
        "/data/local-files/?d=Users%5Cme%5Cphotos%5Ca b+c.png",
        "/data/upload/3/0a1b2c3d-a b+c.png",
        "https://example.com/bucket/a%20b+c.png?signature=1",
        "/tasks/1/resolve/?fileuri=" + base64.urlsafe_b64encode(b"s3://bucket/a b+c.png").decode(),
    ],
)
def test_label_studio_url_resolves_to_local_image(url, tmp_path):
    write_files(tmp_path, {"photos/a b+c.png": None, "project.json": [make_task(url, JAR_RESULT)]})
    assert [sample.name for sample in open_dataset(tmp_path / "project.json")] == ["photos/a b+c.png"]


def test_label_studio_name_in_two_directories_raises(tmp_path):
    write_files(tmp_path, {"monday/a.png": None, "tuesday/a.png": None, "project.json": [make_task("a.png")]})
    with pytest.raises(PetDinoError, match=r"monday/a\.png or .*tuesday/a\.png"):
        open_dataset(tmp_path)


def test_label_studio_reads_only_submitted_annotations(tmp_path):
    other = {"result": [make_result(RECTANGLE | {"rectanglelabels": ["other"]})], "updated_at": "2026-02-01"}
    tasks = [
        make_task("predicted.png", annotations=[], predictions=[other], drafts=[other]),
        make_task("skipped.png", annotations=[other | {"was_cancelled": True}]),
        make_task("empty.png", predictions=[other]),
        make_task("latest.png", annotations=[{"result": [JAR_RESULT], "updated_at": "2026-03-01"}, other]),
        make_task("truth.png", annotations=[{"result": [JAR_RESULT], "ground_truth": True}, other]),
    ]
    write_files(tmp_path, {task["data"]["photo"]: None for task in tasks} | {"project.json": tasks})
    dataset = open_dataset(tmp_path)
    assert read_boxes(dataset) == {"empty": [], "latest": JAR, "truth": JAR}
    assert (dataset.class_names, dataset.dropped) == (("jar",), {"tasks without a submitted annotation": 2})


def test_label_studio_predictions_alone_are_refused_and_cause_no_ambiguity(tmp_path):
    tasks = [{"data": {"image": "a.png"}, "predictions": [{"result": [JAR_RESULT]}]}]
    with pytest.raises(PetDinoError, match="predictions are not labels"):
        open_dataset(write_file(tmp_path / "tasks.json", tasks))
    assert open_dataset(layouts.write_coco(tmp_path)).adapter == "coco"


def test_label_studio_json_min_is_read(tmp_path):
    rows = [
        {"image": "/data/upload/1/a.png", "label": [JAR_RESULT["value"]], "annotation_id": 1},
        {"image": "/data/upload/1/b.png", "annotation_id": 2},
        {"image": "/data/upload/1/c.png"},
    ]
    write_files(tmp_path, {"a.png": None, "b.png": None, "c.png": None, "project.json": rows})
    assert read_boxes(open_dataset(tmp_path)) == {"a": JAR, "b": []}


def test_labelme_merges_groups_and_drops_reserved_labels(tmp_path):
    parts = [
        ("jar", 0, [[40, 30], [50, 40]]),
        ("lid", 0, [[1, 1], [9, 9]]),
        ("jar", 0, [[70, 80], [80, 90]]),
        ("jar", None, [[2, 2], [8, 8]]),
        ("__ignore__", None, [[1, 1], [5, 5]]),
    ]
    shapes = [{"label": label, "group_id": group_id, "points": points} for label, group_id, points in parts]
    dataset = open_dataset(write_files(tmp_path, {"a.png": None, "a.json": {"shapes": shapes, "imagePath": "a.png"}}))
    assert read_boxes(dataset) == {"a": [*JAR, ("lid", (1, 1, 9, 9)), ("jar", (2, 2, 8, 8))]}
    assert dataset.class_names == ("jar", "lid")


@pytest.mark.parametrize(
    ("files", "image_template", "label_template"),
    [
        ({"data.yaml": "Train: Train.txt\nValid: Valid.txt\nnames: {0: jar}"}, "images/{}", "labels/{}"),
        (
            {"obj.names": "jar", "obj.data": "train = data/Train.txt\nvalid = data/Valid.txt"},
            "obj_{}_data",
            "obj_{}_data",
        ),
        ({"classes.txt": "jar"}, "img/{}", "img/{}"),
    ],
)
def test_yolo_image_lists_are_separate_splits(files, image_template, label_template, tmp_path):
    write_files(tmp_path, files)
    for subset in "Train", "Valid":
        image_name = f"{image_template.format(subset)}/{subset}.png"
        label_name = f"{label_template.format(subset)}/{subset}.txt"
        write_files(tmp_path, {image_name: None, label_name: YOLO_ROW, f"{subset}.txt": f"data/{image_name}"})
    assert read_boxes(open_dataset(tmp_path)) == {"Train": JAR}
    assert read_boxes(open_dataset(tmp_path, "val")) == {"Valid": JAR}


def test_yolo_split_directories_need_no_yaml(tmp_path):
    (layouts.write_yolo(tmp_path) / "data.yaml").unlink()
    write_file(tmp_path / "classes.txt", "\n".join(CLASSES))
    assert read_splits(tmp_path) == SPLITS


@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": "train: train/Images\nnames: jar"},
        {"data.yaml": "train: train/Images\nnames: jar, lid"},
        {"data.yaml": "train: train/Images\nnames: jars.names", "jars.names": "jar"},
        {"data.yaml": "train: C:\\Users\\me\\jars\\train\\images\nnames: [jar]"},
        {"data.yaml": "path: /content/jars/train\ntrain: Images\nnames: [jar]"},
        {"classes.txt": "jar", "notes.json": {"categories": [{"id": 0, "name": "jar"}]}},
    ],
)
def test_yolo_configuration_variants_are_read(files, tmp_path):
    write_files(tmp_path, files | {"train/Images/a.png": None, "train/Labels/a.txt": YOLO_ROW})
    assert read_boxes(open_dataset(tmp_path)) == {"a": JAR}


@pytest.mark.parametrize(
    ("row", "box"),
    [
        (f"{YOLO_ROW} 0.9", BOX),
        (f"{YOLO_ROW} 17", BOX),
        ("0 0.25 0.25 0.5 0.25 0.5 0.75 0.9", BOX),
        ("0 -0.1 0.25 1.2 0.25 0.5 0.75", (0, 30, 160, 90)),
    ],
)
def test_yolo_row_may_have_a_last_column_or_cross_the_border(row, box, tmp_path):
    write_files(tmp_path, {"classes.txt": "jar", "a.png": None, "a.txt": row})
    assert read_boxes(open_dataset(tmp_path)) == {"a": [("jar", box)]}


@pytest.mark.parametrize("test_files", [{}, {"test/images/b.png": None}], ids=["no directory", "no labels"])
def test_listed_split_without_labelled_images_is_absent(test_files, tmp_path):
    config = "train: images\ntest: ../test/images\nnames: [jar]"
    write_files(tmp_path, test_files | {"data.yaml": config, "images/a.png": None, "labels/a.txt": YOLO_ROW})
    assert open_dataset(tmp_path).open_split("test") is None
    with pytest.raises(PetDinoError, match="test/images"):
        open_dataset(tmp_path, "test")


@pytest.mark.parametrize("marker", [OUTPUT_MARKER, ".petdino-eval/key/results"])
@pytest.mark.parametrize("directory", ["val_results", "train/images/results"])
def test_output_directory_is_not_part_of_a_dataset(marker, directory, tmp_path):
    output_directory = layouts.write_yolo(tmp_path) / directory
    write_file(output_directory / "ground_truth.json", layouts.build_coco_document(SPLITS["val"], output_directory))
    write_file(output_directory / marker, "")
    assert read_splits(tmp_path) == SPLITS


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems reject such names")
def test_latin_1_file_name_is_read(tmp_path):
    stem = os.fsdecode(b"caf\xe9")
    write_files(tmp_path, {"classes.txt": "jar", f"images/{stem}.png": None, f"labels/{stem}.txt": YOLO_ROW})
    assert read_boxes(open_dataset(tmp_path)) == {"caf\\xe9": JAR}


def test_coco_file_name_may_lack_its_suffix(tmp_path):
    document = layouts.build_coco_document({"scan.01": [("red", BOX)]}, tmp_path)
    document["images"][0]["file_name"] = "scan.01"
    assert read_boxes(open_dataset(write_file(tmp_path / "labels.json", document))) == {"scan.01": [("red", BOX)]}


def test_null_class_name_raises(tmp_path):
    document = layouts.build_coco_document({"a": []}, tmp_path, [None])
    with pytest.raises(PetDinoError, match=r"line \d+: the name of class 1 is null"):
        open_dataset(write_file(tmp_path / "labels.json", document))


def test_vott_per_class_lists_define_the_splits(tmp_path):
    shutil.rmtree(layouts.write_voc(tmp_path) / "ImageSets")
    write_files(tmp_path / "ImageSets/Main", {"red.txt": "a.png 1\nb.png 1\nc.png 1\nd.png -1"})
    assert read_splits(tmp_path) == {"all": SPLITS["train"] | SPLITS["val"]}
    shutil.rmtree(tmp_path / "ImageSets")
    for name in "red", "dark_blue":
        lists = {f"{name}_train.txt": "a.png 1\r\nb.png -1", f"{name}_val.txt": "c.png 1"}
        write_files(tmp_path / "ImageSets/Main", lists)
    assert read_splits(tmp_path) == {"train": SPLITS["train"], "val": {"c": SPLITS["val"]["c"]}}


def test_fiftyone_open_images_has_only_the_downloaded_images(tmp_path):
    for split, images in SPLITS.items():
        write_file(tmp_path / split / "metadata/classes.csv", "".join(f"/m/0{name},{name}\n" for name in CLASSES))
        boxes = {stem: [(f"/m/0{name}", box) for name, box in shapes] for stem, shapes in images.items()}
        layouts.write_openimages_boxes(tmp_path / split / "labels/detections.csv", boxes | {"z": [("/m/0red", BOX)]})
        write_files(tmp_path / split, {f"data/{stem}.jpg": None for stem in images})
    assert read_splits(tmp_path) == SPLITS
    assert read_boxes(open_dataset(tmp_path / "val")) == SPLITS["val"]
    assert open_dataset(tmp_path).left_out == []
    write_image(tmp_path / "train/data/z.jpg")
    assert read_boxes(open_dataset(tmp_path))["z"] == [("red", BOX)]


JAR_OBJECTS = {"bbox": [layouts.convert_to_xywh(BOX)], "category": ["jar"]}
NULL_OBJECTS = {"bbox": None, "category": None}


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)


def make_embedded_rows(stem, tmp_path):
    image = {"path": f"{stem}.png", "bytes": write_image(tmp_path / "source.png").read_bytes()}
    return [{"image": image, "objects": JAR_OBJECTS}]


@pytest.mark.parametrize("key", ["file_name", "image_file_name"])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_hugging_face_metadata_with_null_lists_is_read(key, suffix, tmp_path):
    root = write_files(tmp_path / "jars [v2]", {f"train/{stem}.png": None for stem in "abc"})
    objects_by_stem = {"a": JAR_OBJECTS, "b": NULL_OBJECTS, "c": None}
    rows = [{key: f"{stem}.png", "objects": objects} for stem, objects in objects_by_stem.items()]
    if suffix == "parquet":
        write_parquet(root / "train/metadata.parquet", rows)
    else:
        write_file(root / "train/metadata.jsonl", "\n".join(map(json.dumps, rows)))
    assert read_boxes(open_dataset(f"hf-xywh:{root}")) == {"a": JAR, "b": [], "c": []}


def test_hugging_face_local_configuration_is_selected_by_name(tmp_path):
    root = tmp_path / "jars [v2]"
    write_parquet(root / "full/train-00000-of-00001.parquet", make_embedded_rows("a", tmp_path))
    write_parquet(root / "mini/train/0000.parquet", make_embedded_rows("b", tmp_path))
    with pytest.raises(PetDinoError, match=r"several configurations; choose .*full or .*mini"):
        open_dataset(root)
    assert read_boxes(open_dataset(f"hf-xywh:{root}#full")) == {"a": JAR}
    assert read_boxes(open_dataset(f"hf-xywh:{root}/mini")) == {"b": JAR}


def test_hugging_face_saved_dataset_opens_under_brackets(tmp_path):
    datasets.Dataset.from_list(make_embedded_rows("a", tmp_path)).save_to_disk(tmp_path / "saved")
    root = (tmp_path / "saved").rename(tmp_path / "jars [v2]")
    assert read_boxes(open_dataset(f"hf-xywh:{root}")) == {"a": JAR}


def test_hugging_face_hub_configuration_is_selected_by_name(tmp_path, monkeypatch):
    loaded = {("owner/jars", "mini"): {"train": datasets.Dataset.from_list(make_embedded_rows("a", tmp_path))}}
    monkeypatch.setattr(datasets, "load_dataset", lambda *arguments: loaded[arguments])
    assert read_boxes(open_dataset("hf-xywh:owner/jars#mini")) == {"a": JAR}
