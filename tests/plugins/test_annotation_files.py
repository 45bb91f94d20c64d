"""Formatting variants of annotation files parse identically, and errors name the file, the line and the cause."""

import re
import unicodedata

import layouts
import pytest
from layouts import SPLITS, read_boxes

from petdino_core import PetDinoError, open_dataset

LAYOUT_WRITERS = [
    layouts.write_coco,
    layouts.write_voc,
    layouts.write_yolo,
    layouts.write_labelme,
    layouts.write_odvg,
    layouts.write_openimages,
    layouts.write_imagefolder,
]
TEXT_SUFFIXES = (".json", ".jsonl", ".xml", ".txt", ".yaml", ".csv")


def edit_text_files(root, transform):
    for file in [file for file in root.rglob("*") if file.suffix in TEXT_SUFFIXES]:
        file.write_bytes(transform(file.read_text("utf-8"), file.suffix).encode())


def add_byte_order_mark(root):
    edit_text_files(root, lambda text, _: "\ufeff" + text)


def convert_to_crlf(root):
    edit_text_files(root, lambda text, _: text.replace("\n", "\r\n"))


def insert_blank_lines(root):
    edit_text_files(root, lambda text, _: "\n" + text.replace("\n", " \n\n"))


def convert_to_windows_paths(root):
    def transform(text, suffix):
        if suffix == ".yaml":
            return text.replace("/", "\\")
        return re.sub(r'"(?:\.\./\w+/)?(\w\.png)"', r'"C:\\\\Users\\\\me\\\\\1"', text)

    edit_text_files(root, transform)


def uppercase_suffixes(root):
    for file in [file for file in root.rglob("*") if file.is_file()]:
        file.rename(file.with_suffix(file.suffix.upper()))


def quote_numbers(root):
    number = r"(?<=[ \[])(\d[\d.]*)(?=[,\]}\n])"
    edit_text_files(
        root, lambda text, suffix: re.sub(number, r'"\1"', text) if suffix in (".json", ".jsonl", ".yaml") else text
    )


@pytest.mark.parametrize("write_layout", LAYOUT_WRITERS)
@pytest.mark.parametrize(
    "transform",
    [
        add_byte_order_mark,
        convert_to_crlf,
        insert_blank_lines,
        convert_to_windows_paths,
        uppercase_suffixes,
        quote_numbers,
    ],
)
def test_formatting_variants_do_not_change_boxes(write_layout, transform, tmp_path):
    transform(write_layout(tmp_path))
    assert read_boxes(open_dataset(tmp_path)) == SPLITS["train"]


@pytest.mark.parametrize("write_layout", LAYOUT_WRITERS)
def test_non_ascii_class_names_and_nfd_file_names_are_read(write_layout, tmp_path, monkeypatch):
    images = {"a": SPLITS["train"]["a"], "café": SPLITS["train"]["b"]}
    monkeypatch.setitem(SPLITS, "train", images)
    edit_text_files(write_layout(tmp_path), lambda text, _: text.replace("lime", "citrón verde"))
    for file in [file for file in tmp_path.rglob("café.*") if file.suffix not in TEXT_SUFFIXES]:
        file.rename(file.with_name(unicodedata.normalize("NFD", file.name)))
    boxes_by_stem = read_boxes(open_dataset(tmp_path))
    normalized = {unicodedata.normalize("NFC", stem): boxes for stem, boxes in boxes_by_stem.items()}
    assert normalized["café"] == [("citrón verde", (20, 30, 60, 90)), ("red", (80, 15, 120, 45))]


COCO_FILE = "annotations/instances_train2017.json"
OPEN_IMAGES_FILE = "annotations/oidv6-train-annotations-bbox.csv"


@pytest.mark.parametrize(
    ("write_layout", "name", "old", "new", "line", "cause"),
    [
        (layouts.write_coco, COCO_FILE, b'"image_id": 2,', b'"image_id": 2', 30, "parse error"),
        (layouts.write_coco, COCO_FILE, b'"bbox"', b'"box"', 14, "'bbox' is missing"),
        (layouts.write_coco, COCO_FILE, b"    110,\n", b"", 25, "four numbers"),
        (layouts.write_coco, COCO_FILE, b"lime", b"citr\xf3n", 73, "save the file as UTF-8"),
        (layouts.write_coco, COCO_FILE, b'"id": 2,\n   "file', b'"id": 1,\n   "file', 64, "two images have the id 1"),
        (layouts.write_voc, "Annotations/a.xml", b">111<", b">1,5<", 8, "four numbers"),
        (layouts.write_voc, "Annotations/a.xml", b"blue", b"R&D", 9, "not well-formed"),
        (layouts.write_yolo, "train/labels/b.txt", b"2 0.625", b"3 0.625", 2, "class 3 is not among the 3"),
        (layouts.write_yolo, "train/labels/b.txt", b"2 0.625", b"2 100", 2, "fractions of the image"),
        (layouts.write_yolo, "train/labels/b.txt", b"2 0.625", b"2", 2, "has 4 values"),
        (layouts.write_yolo, "train/labels/b.txt", b"0.625", b"0,625", 2, "0,625"),
        (layouts.write_yolo, "data.yaml", b"nc: 3", b"nc: 3: 4", 3, "not allowed"),
        (layouts.write_labelme, "train/a.json", b'"red",', b'"red"', 5, "Expecting ','"),
        (layouts.write_labelme, "train/a.json", b"blue", b"bl\xe5", 18, "save the file as UTF-8"),
        (layouts.write_labelme, "train/a.json", b"     150,", b'     "1,5",', 19, "1,5"),
        (layouts.write_odvg, "shapes_train_od.json", b'"b.png",', b'"b.png"', 2, "Expecting ','"),
        (layouts.write_openimages, OPEN_IMAGES_FILE, b"0.125,0.375", b"x,0.375", 4, "four numbers"),
        (layouts.write_openimages, OPEN_IMAGES_FILE, b"0.125,0.375,", b"", 4, "has 11 values"),
    ],
)
def test_parse_error_names_file_and_line(write_layout, name, old, new, line, cause, tmp_path):
    file = write_layout(tmp_path) / name
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    with pytest.raises(PetDinoError, match=rf"^{file}.* line {line}[:,]") as raised:
        open_dataset(tmp_path)
    assert cause in str(raised.value)
    assert "\n" not in str(raised.value)


def test_truncated_json_raises(tmp_path):
    file = layouts.write_coco(tmp_path) / COCO_FILE
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(PetDinoError, match=rf"{file}, line \d+: .*premature EOF"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("write_layout", "name"),
    [
        (layouts.write_coco, COCO_FILE),
        (layouts.write_odvg, "shapes_train_od.json"),
        (layouts.write_imagefolder, "train/metadata.jsonl"),
    ],
)
def test_corrupt_train_file_does_not_fall_back_to_validation_file(write_layout, name, tmp_path):
    layouts.write_file(write_layout(tmp_path) / name, "<html>Not found</html>")
    with pytest.raises(PetDinoError, match=f"{name}, line 1"):
        open_dataset(tmp_path)


def test_utf16_file_raises_encoding_error(tmp_path):
    file = layouts.write_coco(tmp_path) / COCO_FILE
    file.write_text(file.read_text(), "utf-16")
    with pytest.raises(PetDinoError, match="line 1: this is not UTF-8"):
        open_dataset(file)


def test_nfc_and_nfd_names_are_one_class(tmp_path):
    layouts.write_labelme(tmp_path)
    for stem, form in (("a", "NFC"), ("b", "NFD")):
        file = tmp_path / f"train/{stem}.json"
        layouts.write_file(file, file.read_text().replace("red", unicodedata.normalize(form, "rosé ")))
    layouts.write_file(tmp_path / "train/emptied.json", "")
    dataset = open_dataset(tmp_path)
    assert dict(zip(dataset.class_names, dataset.count_boxes_by_class(), strict=True))["rosé"] == 2
    assert sum(dataset.dropped.values()) == 1
