"""Behaviour common to all layouts: validation, counts, box orientation, caching and the directory walk."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import layouts
import numpy as np
import pytest
from fake_detector import write_image
from layouts import SPLITS, read_boxes, write_file
from PIL import Image
lazy import datasets

from petdino_core import PetDinoError, open_dataset
from petdino_core.data import OUTPUT_MARKER, walk_directory
from petdino_core.files import get_cache_directory
from petdino_datasets.coco import Coco


def write_single_image_coco(root, boxes, size=(160, 120), categories=("jar",)):
    document = {
        "images": [{"id": 0, "file_name": "a.png", "width": size[0], "height": size[1]}],
        "annotations": [{"image_id": 0, "category_id": 0} | box for box in boxes],
        "categories": [{"id": id, "name": name} for id, name in enumerate(categories)],
    }
    return write_file(root / "labels.json", document)


@pytest.fixture
def read_paths(monkeypatch):
    """The paths passed to `Coco.read`."""
    paths = []
    original_read = Coco.read

    def record_read(self, path, sources):
        paths.append(path)
        return original_read(self, path, sources)

    monkeypatch.setattr(Coco, "read", record_read)
    return paths


def test_boxes_are_clipped_and_invalid_boxes_are_counted(tmp_path):
    write_image(tmp_path / "a.png")
    boxes = [[-5, 100, 30, 50], [1, 1, 0.5, 9], [5, 5, 0, 9], [9, 9, -3, 3], [160, 0, 9, 9], [1, 1, "nan", 1]]
    annotations = [{"bbox": box} for box in boxes]
    annotations += [{"bbox": boxes[0]} | fields for fields in ({"category_id": 9}, {"image_id": 9}, {"ignore": True})]
    dataset = open_dataset(write_single_image_coco(tmp_path, annotations))
    assert dataset[0].load().boxes.tolist() == [[0, 100, 25, 120], [1, 1, 1.5, 10]]
    assert dataset.dropped == {
        "boxes without area": 2,
        "boxes outside their image": 1,
        "boxes that are not finite": 1,
        "boxes of a class that is not listed": 1,
        "boxes of images that are missing": 1,
        "boxes marked ignore": 1,
    }


def test_duplicate_class_names_get_their_ids(tmp_path):
    write_image(tmp_path / "a.png")
    dataset = open_dataset(write_single_image_coco(tmp_path, [], categories=["bat", "Bat", "bat"]))
    assert dataset.class_names == ("bat (id 0)", "Bat", "bat (id 2)")
    assert [len(images) for images in dataset.group_images_by_class()] == [0, 0, 0]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_in_stored_orientation_follow_exif_rotation(orientation, tmp_path):
    with Image.open(write_image(tmp_path / "a.png", [("red", (10, 20, 40, 70))])) as image:
        image.getexif()[0x0112] = orientation
        image.save(tmp_path / "a.png", exif=image.getexif())
    sample = open_dataset(write_single_image_coco(tmp_path, [{"bbox": [10, 20, 30, 50]}]))[0]
    labelled = sample.load()
    assert labelled.image.size == (120, 160)
    np.testing.assert_allclose(labelled.boxes[0], labelled.image.getbbox(), atol=1e-4)
    assert np.array_equal(sample.annotations().boxes, labelled.boxes)


@pytest.mark.parametrize("size", [(160, 120), (0, 0)])
def test_boxes_in_upright_orientation_are_unchanged(size, tmp_path):
    write_image(tmp_path / "a.png", [("red", (10, 20, 40, 70))], is_rotated=True)
    labelled = open_dataset(write_single_image_coco(tmp_path, [{"bbox": [10, 20, 30, 50]}], size))[0].load()
    assert tuple(labelled.boxes[0]) == labelled.image.getbbox() == (10, 20, 40, 70)


def test_boxes_scale_with_image_and_aspect_ratio_mismatch_raises(tmp_path):
    write_image(tmp_path / "a.png")
    path = write_single_image_coco(tmp_path, [{"bbox": [20, 40, 60, 100], "area": 400}], (320, 240))
    annotations = open_dataset(path)[0].annotations()
    assert (annotations.boxes.tolist(), annotations.areas.tolist()) == ([[10, 20, 40, 70]], [100])
    with pytest.raises(PetDinoError, match=r"a\.png is 160x120, but its labels are for 120x160"):
        open_dataset(write_single_image_coco(tmp_path, [{"bbox": [1, 1, 9, 9]}], (120, 160)))[0].load()


def test_nested_subset_survives_pickling(tmp_path):
    dataset = open_dataset(layouts.write_coco(tmp_path), "val")
    assert [images.tolist() for images in dataset.group_images_by_class()] == [[0, 1], [1], [0]]
    subset = pickle.loads(pickle.dumps(dataset.subset([1, 0]).subset([0])))
    assert (read_boxes(subset), subset.box_counts.tolist()) == ({"d": SPLITS["val"]["d"]}, [2])
    assert [images.tolist() for images in subset.group_images_by_class()] == [[0], [0], []]
    assert subset.fingerprint != dataset.fingerprint
    assert len(subset.open_split("train")) == 2
    assert subset.open_split("val") is subset.open_split("test") is None
    assert dataset.subset([]).count_boxes_by_class().tolist() == [0, 0, 0]


def test_fingerprint_depends_on_annotations_and_not_on_location(tmp_path):
    first = open_dataset(layouts.write_voc(tmp_path / "first"))
    assert open_dataset(shutil.copytree(tmp_path / "first", tmp_path / "copy")).fingerprint == first.fingerprint
    file = tmp_path / "copy/Annotations/a.xml"
    write_file(file, file.read_text().replace(">111<", ">112<"))
    assert open_dataset(tmp_path / "copy").fingerprint != first.fingerprint


def test_concurrent_opens_build_index_once(tmp_path, read_paths):
    layouts.write_coco(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        assert len({dataset.fingerprint for dataset in pool.map(open_dataset, [tmp_path] * 4)}) == 1
    write_file(tmp_path / "out/metrics.json", {})
    open_dataset(tmp_path)
    assert len(read_paths) == 1


def test_index_is_rebuilt_when_sources_change(tmp_path):
    root = layouts.write_yolo(tmp_path)
    assert open_dataset(root).box_counts.tolist() == [2, 2]
    write_file(root / "train/labels/a.txt", "0 0.5 0.5 0.1 0.1\n")
    assert open_dataset(root).box_counts.tolist() == [1, 2]
    write_image(root / "train/images/new/z.png")
    assert open_dataset(root).box_counts.tolist() == [1, 2, 0]
    write_file(root / "train/labels/new/z.txt", "0 0.5 0.5 0.1 0.1\n")
    assert open_dataset(root).box_counts.tolist() == [1, 2, 1]
    (root / "train/images/b.png").unlink()
    assert open_dataset(root).missing == ["train/labels/b.txt"]


def test_index_is_rebuilt_when_missing_image_appears(tmp_path):
    root = layouts.write_objects365_v2(tmp_path)
    (root / "train/patch6/b.png").unlink()
    assert open_dataset(root).missing == ["images/v1/patch6/b.png"]
    write_image(root / "train/images/v1/patch6/b.png")
    assert read_boxes(open_dataset(root)) == SPLITS["train"]


def test_index_file_opens_in_datasets_library(tmp_path):
    dataset = open_dataset(layouts.write_cvat(tmp_path))
    file = next(get_cache_directory().glob(f"indexes/*/{dataset.fingerprint}.arrow"))
    assert datasets.Dataset.from_file(str(file))[0]["boxes"] == [10, 10, 40, 50, 110, 70, 150, 100]


def test_cached_index_opens_without_torch_datasets_or_pandas(tmp_path):
    open_dataset(layouts.write_coco(tmp_path))
    code = "import sys, petdino_core; petdino_core.open_dataset(sys.argv[1])[0].load(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split()
    assert not {"torch", "datasets", "pandas"} & set(modules)


def test_annotation_file_is_a_single_split(tmp_path):
    file = layouts.write_coco(tmp_path) / "annotations/instances_val2017.json"
    dataset = open_dataset(file)
    assert (dataset.split, read_boxes(dataset), dataset.open_split("train")) == ("all", SPLITS["val"], None)


@pytest.mark.parametrize(
    ("location", "split", "message"),
    [
        ("{}/absent", None, "absent does not exist"),
        ("{}/val2017", None, "no known data set layout"),
        ("{}/val2017/c.png", None, "no known data set layout"),
        ("voc:{}", None, "is not in the voc layout"),
        ("cocoa:{}", None, "No plugin 'cocoa'.*coco, cvat"),
        ("{}", "test", "has no test split. Choose with --split: train2017, val2017"),
    ],
)
def test_invalid_location_or_split_raises(location, split, message, tmp_path):
    with pytest.raises(PetDinoError, match=message):
        open_dataset(location.format(layouts.write_coco(tmp_path)), split)


def test_split_with_all_images_missing_raises(tmp_path):
    shutil.rmtree(layouts.write_coco(tmp_path) / "train2017")
    with pytest.raises(PetDinoError, match=r"2 are not on disk, such as a\.png"):
        open_dataset(tmp_path)


def test_missing_image_is_not_resolved_in_another_split(tmp_path):
    root = layouts.write_coco(tmp_path)
    (root / "train2017/a.png").rename(root / "val2017/a.png")
    assert open_dataset(root).missing == ["a.png"]


def test_two_names_resolving_to_one_file_raise(tmp_path):
    document = layouts.build_coco_document(SPLITS["train"], tmp_path)
    for image, directory in zip(document["images"], ("monday", "tuesday"), strict=True):
        image["file_name"] = f"{directory}/a.png"
    with pytest.raises(PetDinoError, match=r"monday/a\.png and tuesday/a\.png"):
        open_dataset(write_file(tmp_path / "labels.json", json.dumps(document)))


def test_symlinked_files_and_directories_keep_their_layout(tmp_path):
    def move_and_link(path, name):
        path.symlink_to(path.rename(tmp_path / name))

    move_and_link(layouts.write_yolo(tmp_path / "yolo") / "train/images", "photos")
    (tmp_path / "photos/again").symlink_to(tmp_path / "photos")
    file = layouts.write_coco(tmp_path / "coco") / "annotations/instances_train2017.json"
    move_and_link(file, "blob")
    assert read_boxes(open_dataset(tmp_path / "yolo")) == read_boxes(open_dataset(file)) == SPLITS["train"]


def test_walk_skips_hidden_entries_output_directories_and_cycles(tmp_path):
    for name in (OUTPUT_MARKER, "a.png", ".b.png", ".git/c.png", f"out/{OUTPUT_MARKER}", "out/x/d.png", "day/e.png"):
        write_file(tmp_path / name, "")
    (tmp_path / "day/parent").symlink_to(tmp_path)
    (tmp_path / "latest").symlink_to(tmp_path / "day")
    errors = []
    listing = dict(walk_directory(tmp_path, errors.append))
    assert listing == {tmp_path: ["a.png"], tmp_path / "day": ["e.png"], tmp_path / "latest": ["e.png"]}
    assert errors == []


def test_directory_with_two_links_is_indexed_once(tmp_path):
    images = layouts.write_yolo(tmp_path) / "train/images"
    write_image(images / "day/z.png")
    (images / "latest").symlink_to(images / "day")
    assert [sample.path.name for sample in open_dataset(tmp_path)] == ["a.png", "b.png", "z.png"]


def test_unlistable_directory_is_reported(tmp_path, monkeypatch):
    private = write_image(layouts.write_yolo(tmp_path) / "train/images/private/z.png").parent
    original_scandir = os.scandir

    def deny_private_directory(path):  # File modes do not restrict root, which runs the tests in containers.
        if Path(path) == private:
            raise PermissionError(13, "Permission denied", str(path))
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", deny_private_directory)
    dataset = open_dataset(tmp_path)
    assert read_boxes(dataset) == SPLITS["train"]
    assert dataset.left_out == [f"directories that cannot be listed, such as {private}: 1"]


def test_fingerprint_is_stable_across_releases(tmp_path):
    """Training runs store the fingerprint, and compare it when they resume."""
    assert open_dataset(layouts.write_lvis(tmp_path)).fingerprint == "3195e133a2a812e1b8c0ba94"


def test_index_is_rebuilt_when_image_of_undeclared_size_changes(tmp_path):
    file = write_single_image_coco(tmp_path, [{"bbox": [10, 20, 30, 40]}], size=(0, 0))
    write_file(tmp_path / "a.png", "truncated")
    assert open_dataset(file).box_counts.tolist() == [0]
    for size in (160, 120), (320, 240):
        Image.new("RGB", size).save(tmp_path / "a.png")
        assert open_dataset(file)[0].load().boxes.tolist() == [[10, 20, 40, 60]]


def test_image_signature_changes_with_images_and_not_with_location(tmp_path):
    signature = open_dataset(layouts.write_coco(tmp_path / "first")).compute_image_signature()
    dataset = open_dataset((tmp_path / "first").rename(tmp_path / "second"))
    assert dataset.compute_image_signature() == signature
    subset_signature = dataset.subset([0]).compute_image_signature()
    write_image(dataset[1].path)
    assert dataset.compute_image_signature() != signature
    assert dataset.subset([0]).compute_image_signature() == subset_signature
