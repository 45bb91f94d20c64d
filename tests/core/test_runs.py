import csv
import errno
import json
import os
import re
import sqlite3
import tracemalloc
from contextlib import closing
from html.parser import HTMLParser
from unittest import mock
from urllib.parse import unquote

import numpy as np
import pytest
from fake_detector import BLUE_BOX, BRIGHT_RED_BOX, DARK_RED_BOX, SHAPES, FakeDetector, write_image
from PIL import Image, ImageColor
from skimage import data

from petdino_core import PetDinoError, detect_folder, load
from petdino_core.data import read_image
from petdino_core.inference import Database
from petdino_core.labelling import FORMATS, find_images
from petdino_core.labelling.inputs import make_unique_stems
from petdino_core.structures.drawing import get_label_color

NAMES = ["red", "blue"]


@pytest.fixture
def detector():
    return FakeDetector()


@pytest.fixture
def image_directory(tmp_path):
    write_image(tmp_path / "photos/a.png")
    write_image(tmp_path / "photos/sub/b.JPG", SHAPES[:1], is_rotated=True)
    write_image(tmp_path / "photos/z.png", [])
    return tmp_path / "photos"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_records(output_directory):
    return [json.loads(line) for line in (output_directory / "detections.jsonl").read_text().splitlines()]


def read_counts(output_directory):
    return list(csv.reader((output_directory / "counts.csv").read_text(encoding="utf-8").splitlines()))


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and ".sqlite" not in path.name)
    return {path.relative_to(directory): path.read_bytes() for path in files}


def test_directory_gives_upright_boxes_and_counts_with_zeros(detector, image_directory, output_directory):
    summary = detect_folder(detector, image_directory, NAMES, output_directory)

    a, b, z = read_records(output_directory)
    assert a["detections"] == [
        {"label": "red", "score": 0.99, "box": list(BRIGHT_RED_BOX)},
        {"label": "blue", "score": 0.99, "box": list(BLUE_BOX)},
        {"label": "red", "score": 0.6, "box": list(DARK_RED_BOX)},
    ]
    assert (b["image"], b["width"], b["height"], b["detections"][0]["box"]) == (
        "sub/b.JPG",
        160,
        120,
        list(BRIGHT_RED_BOX),
    )
    assert z == {"image": "z.png", "width": 160, "height": 120, "detections": []}
    assert read_counts(output_directory) == [
        ["image", "red", "blue", "not read", "uncertainty"],
        ["a.png", "2", "1", "", "0.000"],
        ["sub/b.JPG", "1", "0", "", "0.000"],
        ["z.png", "0", "0", "", "0.000"],
    ]
    assert (summary.image_count, summary.counts) == (3, {"red": 3, "blue": 1})


def test_large_image_is_downscaled_with_its_boxes(detector, tmp_path, output_directory):
    detect_folder(
        detector,
        write_image(tmp_path / "a.png", [("blue", (3000, 60, 3600, 240))], (4800, 300)),
        NAMES,
        output_directory,
    )
    annotated = Image.open(output_directory / "pictures/a.jpg")
    assert annotated.size == (1600, 100)
    assert annotated.getpixel((1100, 78)) == pytest.approx(ImageColor.getrgb(get_label_color(1)), abs=60)


def test_unreadable_files_are_reported_and_skipped(detector, image_directory, output_directory):
    (image_directory / "empty.jpg").touch()
    (image_directory / "cut.jpg").write_bytes((image_directory / "sub/b.JPG").read_bytes()[:-300])
    (image_directory / "gone.jpg").symlink_to("nowhere")
    (image_directory / "._a.png").touch()
    (image_directory / "loop").symlink_to(image_directory)

    summary = detect_folder(detector, image_directory, NAMES, output_directory, formats=["coco"])

    assert [image.name for image in summary.skipped] == ["cut.jpg", "empty.jpg", "gone.jpg"]
    assert (
        len(read_records(output_directory))
        == len(json.loads((output_directory / "coco.json").read_text())["images"])
        == 3
    )
    assert ["empty.jpg", "", "", "it is empty, damaged or not an image", ""] in read_counts(output_directory)
    assert "cut.jpg" in (output_directory / "report.html").read_text()


def test_names_are_relative_to_common_directory(image_directory, tmp_path):
    other = write_image(tmp_path / "more/c.png")
    assert find_images([image_directory / "sub", other, other]).names == ["more/c.png", "photos/sub/b.JPG"]
    assert find_images(other).names == ["c.png"]


def test_stems_are_unique():
    random = np.random.default_rng(0)
    parts = ["a", "A", "_", "/", ".", "jpg", "_2", "é" * 70]
    names = {
        "a" + "".join(random.choice(parts, 4)) + "a" + random.choice([".jpg", ".JPG", ".png"]) for _ in range(3000)
    }
    stems = make_unique_stems(sorted(names)).values()
    assert len({stem.casefold() for stem in stems}) == len(names)
    assert all("/" not in stem and len(stem.encode()) < 250 for stem in stems)


def test_run_resumes_after_interrupt(detector, image_directory, output_directory, tmp_path):
    def interrupt(items, description, total):
        yield next(iter(items))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        detect_folder(detector, image_directory, NAMES, output_directory, formats=["coco"], progress=interrupt)
    detect_folder(detector, image_directory, NAMES, output_directory, formats=["coco"])
    assert detector.encodings == 3

    detect_folder(detector, image_directory, NAMES, tmp_path / "uninterrupted", formats=["coco"])
    assert read_files(output_directory) == read_files(tmp_path / "uninterrupted")


def test_only_new_and_changed_images_are_processed(detector, image_directory, output_directory):
    image = write_image(image_directory / "c.bmp", SHAPES[:1])
    detect_folder(detector, image_directory, NAMES, output_directory, formats=["yolo"])
    before = image.stat()
    write_image(image, SHAPES[2:])
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    (image_directory / "a.png").rename(image_directory / "renamed.png")
    (image_directory / "z.png").unlink()

    detect_folder(detector, image_directory, NAMES, output_directory, formats=["yolo"])

    assert detector.encodings == 5
    assert read_counts(output_directory)[1:] == [
        ["c.bmp", "0", "1", "", "0.000"],
        ["renamed.png", "2", "1", "", "0.000"],
        ["sub/b.JPG", "1", "0", "", "0.000"],
    ]
    for files in (
        output_directory.glob("pictures/*.jpg"),
        output_directory.glob("yolo/labels/*/*"),
        output_directory.glob("yolo/images/*/*"),
    ):
        assert sorted(file.stem for file in files) == ["c", "renamed", "sub_b"]


@pytest.mark.parametrize("threshold", [0, 0.005, 0.8])
def test_changed_threshold_format_or_class_order_reuses_results(
    detector, image_directory, output_directory, tmp_path, threshold
):
    detect_folder(detector, image_directory, NAMES, output_directory)
    summary = detect_folder(
        detector, image_directory, NAMES[::-1], output_directory, threshold=threshold, formats=list(FORMATS)
    )
    assert detector.encodings == summary.reused_count == 3

    detect_folder(
        detector, image_directory, NAMES[::-1], tmp_path / "fresh", threshold=threshold, formats=list(FORMATS)
    )
    assert read_files(output_directory) == read_files(tmp_path / "fresh")


def test_detection_count_is_not_capped(detector, tmp_path, output_directory):
    dots = [("red", (x, y, x + 2, y + 2)) for x in range(4, 164, 4) for y in range(4, 124, 4)]
    image = write_image(tmp_path / "a.png", dots, (170, 130))
    assert detect_folder(detector, image, detector.prepare(NAMES, tile=0), output_directory).counts["red"] == 1200


@pytest.mark.parametrize("change", ["prompts", "tiles", "weights", "precision", "configuration"])
def test_changed_settings_require_restart(detector, image_directory, output_directory, change):
    detect_folder(detector, image_directory, NAMES, output_directory, formats=["coco"])
    before = read_files(output_directory)
    if change == "weights":
        detector.fingerprint = "other"
    if change == "configuration":
        detector.configuration = "other"
    if change == "precision":
        detector.runtime = detector.runtime.choose("cpu", "bf16")
    prompts = detector.prepare(["red"] if change == "prompts" else NAMES, tile=256 if change == "tiles" else None)

    with pytest.raises(PetDinoError, match=f"holds results from .*{change}"):
        detect_folder(detector, image_directory, prompts, output_directory)
    assert read_files(output_directory) == before
    assert detect_folder(detector, image_directory, prompts, output_directory, restart=True).reused_count == 0
    categories = json.loads((output_directory / "coco.json").read_text())["categories"]
    assert tuple(category["name"] for category in categories) == prompts.class_names


@pytest.mark.parametrize("name", ["coco.json", "yolo/labels/train/a.txt", "counts.csv", "detections.jsonl"])
def test_edited_output_requires_overwrite(detector, image_directory, output_directory, name):
    detect_folder(detector, image_directory, NAMES, output_directory, formats=["coco", "yolo"])
    (output_directory / "yolo/labels/train.cache").write_text("trainer cache")
    original = read_files(output_directory)
    (output_directory / name).write_text("user edit")
    edited = read_files(output_directory)

    with pytest.raises(PetDinoError, match=f"{name} has been edited"):
        detect_folder(detector, image_directory, ["red"], output_directory, formats=["coco", "yolo"], restart=True)
    assert read_files(output_directory) == edited
    detect_folder(detector, image_directory, NAMES, output_directory, formats=["coco", "yolo"], overwrite=True)
    assert read_files(output_directory) == original


def test_restart_keeps_edited_export_that_is_not_requested(detector, image_directory, output_directory):
    detect_folder(detector, image_directory, NAMES, output_directory, formats=["coco"])
    (output_directory / "coco.json").write_text("user file")
    detect_folder(detector, image_directory, ["red"], output_directory, restart=True, overwrite=True)
    assert (output_directory / "coco.json").read_text() == "user file"


@pytest.mark.parametrize("name", ["report.html", "coco.json", "pictures/a.jpg"])
def test_foreign_file_is_not_replaced(detector, image_directory, output_directory, name):
    (output_directory / name).parent.mkdir(parents=True)
    (output_directory / name).write_text("user file")
    with pytest.raises(PetDinoError, match="is not from a petdino run"):
        detect_folder(detector, image_directory, NAMES, output_directory, formats=["coco"])
    assert list(read_files(output_directory).values()) == [b"user file"]


def test_inputs_are_not_written_and_outputs_are_not_read(detector, image_directory):
    before = read_files(image_directory)
    for name in "out", "out", "second":
        assert (
            detect_folder(
                detector, image_directory, NAMES, image_directory / name, formats=list(FORMATS), overwrite=True
            ).image_count
            == 3
        )
    assert before.items() <= read_files(image_directory).items()
    with pytest.raises(PetDinoError, match="never written to"):
        detect_folder(detector, image_directory, NAMES, image_directory, overwrite=True)
    with pytest.raises(PetDinoError, match="holds inputs"):
        detect_folder(detector, image_directory / "out/pictures", NAMES, image_directory / "out", overwrite=True)


def test_concurrent_run_is_rejected(detector, image_directory, output_directory):
    def start_second_run(items, description, total):
        with pytest.raises(PetDinoError, match="Another run is working"):
            detect_folder(detector, image_directory, NAMES, output_directory)
        return items

    assert detect_folder(detector, image_directory, NAMES, output_directory, progress=start_second_run).image_count == 3


def test_newer_format_version_is_rejected(detector, image_directory, output_directory):
    detect_folder(detector, image_directory, NAMES, output_directory)
    with closing(sqlite3.connect(next(output_directory.glob(".*.sqlite")))) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(PetDinoError, match="format version 99"):
        detect_folder(detector, image_directory, NAMES, output_directory)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_report_sorts_images_by_uncertainty(detector, image_directory, output_directory):
    write_image(image_directory / "y.png", [("#880000", BRIGHT_RED_BOX), ("#770000", DARK_RED_BOX)])
    detect_folder(detector, image_directory, NAMES, output_directory, threshold=0.55)
    images = [
        attributes["alt"] for tag, attributes in ParsedPage(output_directory / "report.html").tags if tag == "img"
    ]
    assert images == ["y.png", "a.png", "sub/b.JPG", "z.png"]
    printed = re.findall(r"uncertainty ([\d.]+)", ParsedPage(output_directory / "report.html").text)
    assert printed == ["0.67", "0.25", "0.00", "0.00"]
    assert [row[-1] for row in read_counts(output_directory)] == ["uncertainty", "0.250", "0.000", "0.667", "0.000"]


def test_names_are_escaped_in_report_and_counts(detector, tmp_path, output_directory):
    file, names = '=1+1 "><b onclick=x> #50%?.png', ["<script>alert(1)</script>", "@SUM(A1)", 'été, "x"']
    detect_folder(detector, write_image(tmp_path / file), names, output_directory)

    page = ParsedPage(output_directory / "report.html")
    assert all(name in page.text for name in [file, *names])
    assert not any(tag == "script" or "onclick" in attributes for tag, attributes in page.tags)
    links = [attributes.get("src") or attributes["href"] for tag, attributes in page.tags if tag in ("a", "img")]
    assert len(links) == 2
    assert all((output_directory / unquote(link)).exists() and not re.search("[#?]", link) for link in links)
    assert [read_counts(output_directory)[0][1:4], read_counts(output_directory)[1][0]] == [
        [names[0], "'@SUM(A1)", names[2]],
        f"'{file}",
    ]


def test_non_utf8_file_name_is_processed(detector, tmp_path, output_directory):
    image = write_image(tmp_path / os.fsdecode(b"caf\xe9.png"))
    assert detect_folder(detector, image, NAMES, output_directory, formats=list(FORMATS)).image_count == 1
    assert (tmp_path / read_records(output_directory)[0]["image"]).exists()


def test_memory_grows_only_by_image_names(detector, tmp_path):
    dots = [("red", (x, y, x + 2, y + 2)) for x in range(4, 60, 8) for y in range(4, 44, 8)]
    peaks = []
    for count in 5, 20, 820:  # enough images that the threads' buffers are negligible
        for index in range(count):
            unique_shape = (index // 100, 0, 100 + index % 100), (0, 45, 3, 48)
            write_image(tmp_path / f"{count}/{index}.png", [*dots, unique_shape], (64, 48))
        tracemalloc.start()
        detect_folder(
            detector, tmp_path / f"{count}", NAMES, tmp_path / f"out{count}", formats=["coco"], draw_images=False
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[2] - peaks[1]) / 800 < 2000


@pytest.mark.parametrize("tile_size", [0, 64])
def test_batched_results_equal_single_image_results(tiny_model, tmp_path, tile_size):
    sizes = [(120, 90), (90, 120), (120, 90), (240, 180), (50, 40), (90, 120), (120, 90)]
    for index, size in enumerate(sizes):
        Image.fromarray(data.astronaut()[30 * index :]).resize(size).save(tmp_path / f"{index}.png")
    records = {}
    for batch_size in 1, 3:
        detector = load(tiny_model, "cpu", "fp32", batch_size=batch_size, workers=batch_size)
        prompts = detector.prepare(
            ["cat"], boxes={"face": [20, 10, 60, 50]}, example=tmp_path / "0.png", tile=tile_size
        )
        with mock.patch.object(detector, "encode_batch", wraps=detector.encode_batch) as encode_batch:
            detect_folder(detector, tmp_path, prompts, tmp_path / f".{batch_size}", threshold=0)
        assert max(len(call.args[0]) for call in encode_batch.call_args_list) == batch_size
        records[batch_size] = read_records(tmp_path / f".{batch_size}")

    assert [record["image"] for record in records[3]] == [f"{index}.png" for index in range(len(sizes))]
    for expected, actual in zip(records[1], records[3], strict=True):
        assert len(actual["detections"]) == len(expected["detections"]) > 0
        for row in expected["detections"]:  # Near-equal scores may swap order.
            close_row = row | {
                "score": pytest.approx(row["score"], abs=2e-4),
                "box": pytest.approx(row["box"], abs=0.02),
            }
            assert close_row in actual["detections"]


def test_missing_annotated_image_is_redrawn_without_inference(detector, image_directory, output_directory):
    detect_folder(detector, image_directory, NAMES, output_directory)
    expected_files = read_files(output_directory)
    current_mtime = (output_directory / "pictures/z.jpg").stat().st_mtime_ns
    (output_directory / "pictures/a.jpg").unlink()

    assert detect_folder(detector, image_directory, NAMES, output_directory).reused_count == 3
    assert read_files(output_directory) == expected_files
    assert (output_directory / "pictures/z.jpg").stat().st_mtime_ns == current_mtime


def test_unlistable_directory_is_reported(detector, image_directory, output_directory, monkeypatch):
    def scan_directory(path, scandir=os.scandir):  # File modes would not stop a test that runs as root.
        if str(path) == str(image_directory / "sub"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_directory)
    summary = detect_folder(detector, image_directory, NAMES, output_directory)
    assert (summary.image_count, [image.name for image in summary.skipped]) == (2, ["sub"])
    with pytest.raises(PermissionError):
        find_images(image_directory / "sub")


def test_oversized_image_is_drawn_before_next_is_decoded(detector, image_directory, output_directory, monkeypatch):
    drawn_counts = []

    def record_decoding(path):
        drawn_counts.append(len(list(output_directory.glob("pictures/[!.]*.jpg"))))
        return read_image(path)

    monkeypatch.setattr("petdino_core.inference.image_handle.read_image", record_decoding)
    for module in "inference.pipeline", "labelling.annotated_images":
        monkeypatch.setattr(f"petdino_core.{module}.BUFFER_BYTES", 1000)
    detect_folder(detector, image_directory, NAMES, output_directory)
    assert drawn_counts == [0, 1, 2]


def test_version_1_run_detects_again_only_in_its_tiffs(tmp_path):
    images, output_directory = tmp_path / "images", tmp_path / "found"
    Image.open(write_image(images / "a.png")).rotate(180).save(images / "b.tif")
    detect_folder(FakeDetector(), images, NAMES, output_directory)
    with closing(Database(output_directory / ".petdino-run.sqlite")) as database:
        del database.open_table("settings")["another model configuration"]
    assert [detect_folder(FakeDetector(), images, NAMES, output_directory).reused_count for _ in range(2)] == [1, 2]
