"""Objects365, Open Images and V3Det, as synthetic datasets with their real layouts and class lists."""

import csv
import json

import layouts
import pytest
import torch
from fake_detector import write_image
from layouts import write_file
from safetensors.torch import load_file

from petdino_core import Bank, open_dataset

CLASS_COUNTS = {"objects365": 365, "openimages": 601, "v3det": 13_204}
CELLS = [(10 * x, 10 * y, 10 * x + 9, 10 * y + 9) for x in range(16) for y in range(12)]


def assign_boxes(names):
    """Return one box for each class, grouped by image as in `layouts.SPLITS`."""
    starts = range(0, len(names), len(CELLS))
    return {f"{start:016x}": list(zip(names[start:], CELLS, strict=False)) for start in starts}


def write_coco_file(path, directory, prefix, names):
    images = assign_boxes(range(1, len(names) + 1))
    document = layouts.build_coco_document({stem: [("red", CELLS[0])] for stem in images}, directory, prefix=prefix)
    document["categories"] = [{"id": id, "name": name} for id, name in enumerate(names, 1)]
    document["annotations"] = [
        {
            "id": id - 1,
            "image_id": image,
            "category_id": id,
            "bbox": layouts.convert_to_xywh(box),
            "area": 81,
            "iscrowd": 0,
        }
        for image, boxes in enumerate(images.values(), 1)
        for id, box in boxes
    ]
    write_file(path, json.dumps(document, ensure_ascii=False))


@pytest.fixture(scope="module")
def dataset_root(shared, tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    vocabulary_directory = shared / "data/vocabularies"
    names = [
        row[1]
        for row in csv.reader((vocabulary_directory / "Objects365_names_fix.csv").read_text("utf-8").splitlines())
    ]
    directory = root / "objects365"
    write_coco_file(
        directory / "annotations/zhiyuan_objv2_train.json", directory / "train/patch0", "images/v2/patch0/", names
    )

    names = (vocabulary_directory / "category_name_13204_v3det_2023_v1.txt").read_text("utf-8").splitlines()
    directory = root / "v3det"
    write_coco_file(
        directory / "annotations/v3det_2023_v1_train.json", directory / "images/n077", "images/n077/", names
    )

    descriptions = (vocabulary_directory / "class-descriptions-boxable.csv").read_text("utf-8")
    write_file(root / "openimages/class-descriptions-boxable.csv", descriptions)
    images = assign_boxes([row[0] for row in csv.reader(descriptions.splitlines())])
    layouts.write_openimages_boxes(root / "openimages/oidv6-train-annotations-bbox.csv", images)
    for id in images:
        write_image(root / f"openimages/train_0/{id}.jpg")
    return root


@pytest.mark.parametrize(("name", "class_count"), CLASS_COUNTS.items())
def test_every_class_gets_a_prompt(name, class_count, dataset_root, petdino, tiny_model, tmp_path):
    dataset = open_dataset(dataset_root / name)
    assert dataset.adapter == name
    assert len(set(dataset.class_names)) == dataset.box_counts.sum() == class_count
    petdino("extract-prompts", dataset_root / name, "--model", tiny_model, "--out", tmp_path / "bank.safetensors")
    bank = Bank.load(tmp_path / "bank.safetensors")
    assert (bank.class_names, len(bank.prompts)) == (dataset.class_names, class_count)
    assert bank.prompts.isfinite().all()
    assert len(bank.prompts[: len(CELLS)].unique(dim=0)) == len(CELLS)  # Each box of an image has its own prompt.


def test_mixed_training_fills_one_cue_bank_per_dataset(dataset_root, petdino, tiny_model, tmp_path):
    data_options = [f"--data={dataset_root / name}" for name in CLASS_COUNTS]
    settings = ["epochs=1", "text_steps=0", "crop=false", "validations=0", "make_bank=false", "cues_per_class=1"]
    settings += ["zoom=1", "mosaic=0"]  # Both can cut off a class's only box.
    options = ["--model", tiny_model, "--val", dataset_root / "objects365", "--out", tmp_path]
    petdino("train", "finetune", *data_options, *options, *(f"--set={setting}" for setting in settings))

    checkpoint = torch.load(tmp_path / "checkpoint.pt")
    assert checkpoint["outcome"]["steps_done"] == 1 + 1 + 18  # 2, 4 and 69 images in batches of 4
    cue_labels = [sorted(cue_bank) for cue_bank in checkpoint["ranks"][0]["cue_banks"]]
    assert cue_labels == [list(range(class_count)) for class_count in CLASS_COUNTS.values()]
    exported_weights = load_file(tmp_path / "model.safetensors")
    for name, parameter in checkpoint["parameters"].items():
        assert torch.equal(exported_weights[name.removeprefix("network.")], parameter)
