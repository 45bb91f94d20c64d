"""Every supported layout of one synthetic data set yields the same images and boxes."""

import csv
import json
from functools import partial

import layouts
import numpy as np
import pytest
from fake_detector import write_image
from layouts import CLASSES, SPLITS, read_boxes, write_file
lazy import datasets

from petdino_core import PetDinoError, open_dataset
from petdino_core.data import detect_adapter
from petdino_core.evaluation.planning import make_plan
from petdino_datasets import odinw


@pytest.mark.parametrize(
    ("adapter", "write_layout"),
    [
        ("coco", layouts.write_coco),
        ("roboflow", layouts.write_roboflow),
        ("cvat", layouts.write_cvat),
        ("objects365", layouts.write_objects365_v1),
        ("objects365", layouts.write_objects365_v2),
        ("objects365", partial(layouts.write_objects365_v2, subdirectory="images/v1/patch6")),
        ("objects365", partial(layouts.write_objects365_v2, subdirectory="")),
        ("v3det", layouts.write_v3det),
        ("lvis", layouts.write_lvis),
        ("openimages", layouts.write_openimages),
        ("openimages", partial(layouts.write_openimages, header="LabelName,DisplayName\n")),
        ("odvg", layouts.write_odvg),
        ("voc", layouts.write_voc),
        ("yolo", layouts.write_yolo),
        ("labelme", layouts.write_labelme),
        ("labelme", partial(layouts.write_labelme, embedded=True)),
        ("hf", layouts.write_imagefolder),
        ("odinw35", lambda root: layouts.write_odinw(root, ["Aquarium/raw"]) / "Aquarium/raw"),
        ("odinw35", lambda root: layouts.write_odinw(root, ["pistols/export"]) / "pistols/export"),
    ],
)
def test_layout_is_detected_and_parsed(adapter, write_layout, tmp_path):
    root = write_layout(tmp_path)
    train = open_dataset(root)
    val = open_dataset(root, default_split="val")
    assert (train.adapter, len(train.splits), train.federated) == (adapter, 2, adapter == "lvis")
    assert train.class_names == val.class_names == tuple(CLASSES)
    assert (read_boxes(train), read_boxes(val)) == (SPLITS["train"], SPLITS["val"])
    assert val.open_split("train").fingerprint == train.fingerprint
    assert not (train.missing or train.dropped or val[0].crowd.any())


@pytest.mark.parametrize(
    ("name", "adapter", "class_count", "train", "val"),
    [
        ("coco", "coco", 80, (2828, 26095), (400, 3745)),
        ("coco/annotations/lvis_v0.5_val.json", "lvis", 1230, (64, 674), (64, 674)),
        ("voc", "voc", 20, (600, 1573), (156, 421)),
        ("bccd", "voc", 3, (100, 1454), (60, 782)),
        ("aquarium", "yolo", 7, (110, 703), (60, 447)),
        ("chess", "roboflow", 13, (50, 541), (30, 203)),
        ("aerial", "yolo", 5, (4, 82), (8, 163)),
        ("fruit", "labelme", 3, (5, 43), (5, 43)),
    ],
)
def test_real_datasets_open_without_adapter_prefix(shared, name, adapter, class_count, train, val):
    for split, counts in (("train", train), ("val", val)):
        dataset = open_dataset(shared / "data" / name, default_split=split)
        assert (dataset.adapter, len(dataset.class_names)) == (adapter, class_count)
        assert (len(dataset), dataset.box_counts.sum()) == counts
        assert not dataset.missing


def test_ambiguous_layout_error_names_both_adapters(tmp_path):
    layouts.write_yolo(layouts.write_voc(tmp_path))
    with pytest.raises(PetDinoError, match=f"choose voc:{tmp_path} or yolo:{tmp_path}"):
        open_dataset(tmp_path)
    assert (
        read_boxes(open_dataset(f"yolo:{tmp_path}")) == read_boxes(open_dataset(f"voc:{tmp_path}")) == SPLITS["train"]
    )


def test_lvis_beside_coco_needs_prefix_and_defaults_to_minival(tmp_path):
    layouts.write_lvis(layouts.write_coco(tmp_path))
    (tmp_path / "annotations/lvis_v1_val.json").hardlink_to(tmp_path / "annotations/lvis_v1_train.json")
    assert open_dataset(tmp_path).adapter == "coco"
    assert open_dataset(f"lvis:{tmp_path}", default_split="val").split == "minival"
    assert open_dataset(f"lvis:{tmp_path}", "val").split == "val"


def test_objects365_names_are_stripped_and_corrected(tmp_path):
    document = layouts.build_coco_document({"a": []}, tmp_path / "train", ["Moniter/TV", "Table Tennis ", "Noddles"])
    write_file(tmp_path / "zhiyuan_objv2_train.json", document)
    assert open_dataset(tmp_path).class_names == ("Monitor/TV", "Table Tennis", "Noodles")


def test_open_images_groups_are_crowds_and_rows_need_not_be_adjacent(tmp_path):
    file = layouts.write_openimages(tmp_path) / "annotations/oidv6-train-annotations-bbox.csv"
    write_file(file, file.read_text() + "a,xclick,/m/0lime,1,0,0.5,0,0.25,0,0,1,0,0\n")
    sample = open_dataset(tmp_path)[0]
    assert sample.crowd.tolist() == [False, False, True]
    assert sample.load().boxes[2].tolist() == [0, 0, 80, 30]


def test_voc_difficult_objects_are_crowds_and_label_map_orders_classes(tmp_path):
    file = layouts.write_voc(tmp_path) / "Annotations/a.xml"
    write_file(file, file.read_text().replace("<name>red</name>", "<name>red</name><difficult>1</difficult>"))
    write_file(
        tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nred:1,2,3::\na:b:4,5,6::\n"
    )
    dataset = open_dataset(tmp_path)
    assert dataset.class_names == ("red", "a:b", "blue", "lime")
    assert dataset[0].crowd.tolist() == [True, False]


def test_voc_resolves_renamed_images_by_xml_stem(tmp_path):
    source = layouts.write_voc(tmp_path / "source")
    for directory, stem in (("loose", "a"), ("loose/more", "b")):
        write_file(tmp_path / directory / "new.xml", (source / f"Annotations/{stem}.xml").read_text())
        write_image(tmp_path / directory / "new.jpg")
    write_file(tmp_path / "loose/settings.xml", "<project/>")
    dataset = open_dataset(tmp_path / "loose")
    assert [sample.name for sample in dataset] == ["more/new.jpg", "new.jpg"]
    assert [sample.labels.tolist() for sample in dataset] == [[1, 2], [2, 0]]


def test_yolo_reads_polygons_duplicates_backgrounds_and_image_lists(tmp_path):
    for stem in "abc":
        write_image(tmp_path / f"images/{stem}.png")
    write_file(tmp_path / "labels/a.txt", "1 0.1 0.1 0.5 0.2 0.25 0.5\n" + "0 0.5 0.5 0.25 0.5\n" * 2)
    write_file(tmp_path / "labels/b.txt", "")
    write_file(tmp_path / "train.txt", "./images/a.png\n/elsewhere/images/b.png\nimages/c.png\nimages/gone.png\n")
    write_file(tmp_path / "data.yaml", "path: /another/machine\ntrain: train.txt\nval:\nnames: {1: 007, 0: no}\n")
    dataset = open_dataset(tmp_path)
    assert read_boxes(dataset) == {"a": [("007", (16, 12, 80, 60)), ("no", (60, 30, 100, 90))], "b": [], "c": []}
    assert (dataset.dropped, dataset.missing) == ({"repeated boxes": 1}, ["images/gone.png"])


def test_yolo_ignores_keypoint_columns(tmp_path):
    write_image(tmp_path / "images/a.png")
    write_file(tmp_path / "labels/a.txt", "0 0.5 0.5 0.25 0.5 0.1 0.1 2 0.9 0.9 2\n")
    write_file(tmp_path / "data.yaml", "train: images\nval: images\nkpt_shape: [2, 3]\nnc: 1\n")
    assert read_boxes(open_dataset(tmp_path)) == {"a": [("0", (60, 30, 100, 90))]}


@pytest.mark.parametrize(
    ("names", "image", "labels"),
    [
        ("classes.txt", "a.png", "a.txt"),
        ("classes.txt", "images/a.png", "labels/a.txt"),
        ("obj.names", "obj_train_data/a.png", "obj_train_data/a.txt"),
    ],
)
def test_yolo_reads_class_list_without_yaml(names, image, labels, tmp_path):
    write_image(tmp_path / image)
    write_file(tmp_path / labels, "1 0.5 0.5 0.25 0.5\n")
    write_file(tmp_path / names, "jar\ntin can\n")
    assert read_boxes(open_dataset(tmp_path)) == {"a": [("tin can", (60, 30, 100, 90))]}


def test_labelme_converts_closed_shapes_and_drops_lines(tmp_path):
    write_image(tmp_path / "a.png")
    shapes = [("circle", [[50, 50], [53, 54]]), ("polygon", [[9, 5], [2, 8], [4, 1]]), ("line", [[0, 0], [9, 9]])]
    shapes = [{"label": kind, "shape_type": kind, "points": points} for kind, points in shapes]
    dataset = open_dataset(write_file(tmp_path / "a.json", {"shapes": shapes, "imagePath": "a.png"}))
    assert read_boxes(dataset) == {"a": [("circle", (45, 45, 55, 55)), ("polygon", (2, 1, 9, 8))]}
    assert (dataset.class_names, dataset.dropped) == (("circle", "polygon"), {"points and lines": 1})


def test_odvg_reads_lines_without_label_map_or_boxes(tmp_path):
    lines = layouts.format_odvg_line("a.png", [("7", "jar", [1, 2, 30, 40])])
    lines += '{"filename": "a.png", "height": 120, "width": 160, "detection": {}}\n'
    lines += '{"filename": "a.png", "grounding": {"caption": "a jar", "regions": []}}\n'
    write_image(tmp_path / "images/a.png")
    dataset = open_dataset(write_file(tmp_path / "jars.jsonl", lines))
    assert (dataset.class_names, dataset.box_counts.tolist(), sum(dataset.dropped.values())) == (("jar",), [1, 0], 1)


@pytest.mark.parametrize("storage", ["saved", "parquet"])
def test_hugging_face_ambiguous_box_format_needs_prefix(storage, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    objects = {"bbox": datasets.List(datasets.Value("float32")), "category": datasets.ClassLabel(names=CLASSES)}
    list_features = {name: datasets.List(feature) for name, feature in objects.items()}
    features = datasets.Features(
        image=datasets.Image(), objects=list_features if storage == "saved" else datasets.List(objects)
    )
    root = tmp_path / "dataset"
    splits = datasets.DatasetDict()
    for split, images in SPLITS.items():
        rows = []
        for stem, shapes in images.items():
            records = [{"bbox": box, "category": CLASSES.index(name)} for name, box in shapes]
            columns = {key: [item[key] for item in records] for key in objects}
            image = {"path": f"{stem}.png", "bytes": write_image(tmp_path / "a.png", shapes).read_bytes()}
            rows.append({"image": image, "objects": columns if storage == "saved" else records})
        splits[split] = datasets.Dataset.from_list(rows, features)
        if storage == "parquet":
            splits[split].to_parquet(root / f"data/{split}-00000-of-00001.parquet")
    if storage == "saved":
        splits.save_to_disk(root)
    with pytest.raises(PetDinoError, match=f"choose hf-xyxy:{root} or hf-xywh:{root}"):
        open_dataset(root)
    dataset = open_dataset(f"hf-xyxy:{root}", "val")
    assert (dataset.class_names, read_boxes(dataset)) == (tuple(CLASSES), SPLITS["val"])
    assert np.array_equal(open_dataset(f"hf-xywh:{root}")[0].load().boxes[0], [10, 10, 50, 60])


def test_odinw_matches_reference_table(shared, tmp_path):
    with (shared / "docs/odinw35.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        names = json.loads(row["class_names"])
        overrides = json.loads(row["name_overrides"] or "{}")
        original_names = [f"original {id}" if str(id) in overrides else name for id, name in enumerate(names, 1)]
        for split in ("eval", "train"):
            directory = tmp_path / row["folder"]
            document = layouts.build_coco_document(
                {split: []}, directory / row[f"{split}_image_prefix"], original_names
            )
            write_file(directory / row[f"{split}_ann_file"], document)
    members = detect_adapter(tmp_path)[1].list_members()
    assert list(members) == [row["name"] for row in rows]
    odinw13_members = detect_adapter(f"odinw13:{tmp_path}")[1].list_members()
    assert list(odinw13_members) == [row["name"] for row in rows if row["in_odinw13"] == "1"]
    for row in rows:
        dataset = open_dataset(members[row["name"]], default_split="val")
        assert (dataset[0].name, dataset.open_split("train")[0].name) == ("eval.png", "train.png")
        assert list(dataset.class_names) == json.loads(row["class_names"])
        captions = json.loads(row["caption_prompt"] or "{}").items()
        expected = [(parts.get("prefix", ""), parts.get("name", name), parts["suffix"]) for name, parts in captions]
        assert [tuple(category.caption) for category in dataset.categories if category.caption] == expected


def test_incomplete_odinw_suite_raises(tmp_path):
    layouts.write_odinw(tmp_path, [odinw.FOLDERS["BCCD"]])
    with pytest.raises(PetDinoError, match="ODinW35 lacks 34 of its data sets"):
        open_dataset(tmp_path)


def test_odinw_example_lists_are_found_under_the_authors_names(tmp_path):
    root = layouts.write_odinw(tmp_path / "odinw", odinw.FOLDERS.values())
    list_names = {name: name.removesuffix("_large").removesuffix("_generic") for name in odinw.FOLDERS}
    line = layouts.format_odvg_line("a.png", [(1, "blue", [1, 2, 30, 40])])
    for list_name in list_names.values():
        write_file(tmp_path / f"lists/{list_name}_train_odvg_16.json", line)
    jobs = make_plan(root, "visual-g", prompts_from=tmp_path / "lists").jobs
    assert {name: job.examples.name.removesuffix("_train_odvg_16.json") for name, job in jobs.items()} == list_names

    (tmp_path / "lists/EgoHands_specific_train_odvg_16.json").unlink()
    with pytest.raises(PetDinoError, match="has no EgoHands_specific_train"):
        make_plan(root, "visual-g", prompts_from=tmp_path / "lists")
