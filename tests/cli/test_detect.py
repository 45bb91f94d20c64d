import json
import runpy
import subprocess
import sys
import time
from unittest import mock

import pytest
from fake_detector import BLUE_BOX, BRIGHT_RED_BOX, DARK_RED_BOX, SHAPES, FakeDetector, write_image
from PIL import Image
from skimage import data

import petdino_core
from petdino_cli.detect import Format
from petdino_core import labelling
from petdino_core.labelling import FORMATS, make_records


@pytest.fixture
def loaded_models(tmp_path, monkeypatch):
    """Work in a directory of synthetic images, with `FakeDetector`. Return the names of the models loaded."""
    names = []
    monkeypatch.setattr(
        petdino_core, "load", lambda name, *_, **__: names.append(name) or FakeDetector(), raising=False
    )
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "photos/a.png")
    write_image(tmp_path / "photos/b.jpg", SHAPES[2:], is_rotated=True)
    return names


def parse_detections(text):
    return [[(row["label"], *row["box"]) for row in json.loads(line)["detections"]] for line in text.splitlines()]


def format_box(box):
    return ",".join(map(str, box))


def test_detect_prints_table_of_counts(petdino, loaded_models, tmp_path):
    result = petdino("detect", "photos", "--out", "out", "--text", "red", "[b]lime", "blue", "--format", "coco", "yolo")
    assert [row.split() for row in result.stdout.splitlines()[1:]] == [
        ["red", "0", "0", "0.5"],
        ["[b]lime", "2", "1", "0.5"],
        ["blue", "2", "2", "0.5"],
        ["4", "found", "in", "2", "images."],
    ]
    assert {path.name for path in tmp_path.glob("out/[!.]*")} == {
        *("detections.jsonl", "counts.csv", "report.html", "pictures", "coco.json", "yolo")
    }
    assert loaded_models == ["swin-t"]
    assert list(Format) == list(FORMATS)


def test_dash_writes_only_lines_to_standard_output(petdino, loaded_models, tmp_path):
    result = petdino("detect", "--text", "blue", "photos", "--out", "-")
    assert parse_detections(result.stdout) == [[("blue", *BLUE_BOX)]] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]


def test_names_combine_with_boxes_on_rotated_example(petdino, loaded_models):
    box = f"x=y={format_box(BLUE_BOX)}"
    result = petdino("detect", "photos/a.png", "--out", "-", "--text", "red", "--box", box, "--example", "photos/b.jpg")
    assert sorted(parse_detections(result.stdout)[0]) == [
        ("red", *BRIGHT_RED_BOX),
        ("red", *DARK_RED_BOX),
        ("x=y", *BLUE_BOX),
    ]


def test_negative_box_suppresses_similar_object(petdino, loaded_models):
    command = "detect", "photos/a.png", "--out", "-", "--box", f"jar={format_box(BRIGHT_RED_BOX)}"
    assert parse_detections(petdino(*command).stdout) == [[("jar", *BRIGHT_RED_BOX), ("jar", *DARK_RED_BOX)]]
    assert parse_detections(petdino(*command, "--not", format_box(DARK_RED_BOX)).stdout) == [[("jar", *BRIGHT_RED_BOX)]]


def test_bank_supplies_model_and_thresholds(petdino, loaded_models):
    bank = FakeDetector().prepare(boxes={"jar": BRIGHT_RED_BOX}, example="photos/a.png").bank
    bank.with_thresholds({"jar": 0.9}).save("bank.safetensors")
    command = "detect", "photos/a.png", "--out", "-", "--bank", "bank.safetensors"
    assert len(parse_detections(petdino(*command).stdout)[0]) == 1
    assert len(parse_detections(petdino(*command, "--threshold", 0.5, "--model", "other").stdout)[0]) == 2
    assert loaded_models == ["painted", "other"]


def test_class_file_with_bom_and_crlf_is_read(petdino, loaded_models, tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufeffcafé, hot \r\n\r\nblue\r\n".encode())
    result = petdino("detect", "photos/a.png", "--out", "-", "--classes", "names.txt")
    assert {box[0] for box in parse_detections(result.stdout)[0]} == {"café, hot", "blue"}


def test_exit_status_reports_skipped_files(petdino, loaded_models, tmp_path):
    (tmp_path / "photos/bad.JPG").touch()
    (tmp_path / "photos/raw.CR2").touch()
    result = petdino("detect", "photos", "--out", "out", "--text", "red", status=3)
    assert "bad.JPG" in result.stderr
    assert "1 .cr2" in result.stderr
    petdino("detect", "photos/bad.JPG", "--out", "-", "--text", "red", status=1)


def test_keep_labels_exports_corrected_labels(petdino, loaded_models, tmp_path):
    petdino("detect", "photos/b.jpg", "--out", "first", "--text", "blue", "--format", "yolo")
    (tmp_path / "first/yolo/labels/train/b.txt").write_text("0 0.5 0.5 0.25 0.25")
    options = "--out", "second", "--text", "blue", "--format", "coco", "--keep-labels", "first/yolo"
    assert "No labelled image" in petdino("detect", "photos/a.png", *options, status=1).stderr
    petdino("detect", "photos", *options)
    annotations = json.loads((tmp_path / "second/coco.json").read_text())["annotations"]
    assert [annotation["bbox"] for annotation in annotations] == [[110, 70, 40, 30], [60, 45, 40, 30]]


def test_label_folder_example_runs(petdino, loaded_models, monkeypatch, request):
    petdino("detect", "photos/b.jpg", "--out", "first", "--text", "blue", "--format", "voc")
    petdino("accept", "first/voc")
    monkeypatch.setattr(sys, "argv", ["", "first/voc", "photos", "second"])
    example_path = request.config.rootpath / "examples/label_folder.py"
    assert runpy.run_path(example_path)["summary"].counts == {"blue": 2}
    monkeypatch.setattr(sys, "argv", ["", "second", "photos", "second"])
    assert runpy.run_path(example_path)["summary"].reviewed_count == 1


def test_threshold_applies_to_all_classes_or_one(petdino, loaded_models):
    command = "detect", "photos/a.png", "--out", "-", "--text", "red", "blue", "--threshold"
    assert parse_detections(petdino(*command, "red=0.9").stdout) == [[("red", *BRIGHT_RED_BOX), ("blue", *BLUE_BOX)]]
    assert parse_detections(petdino(*command, "red=0.5", "--threshold", 1).stdout) == [
        [("red", *BRIGHT_RED_BOX), ("red", *DARK_RED_BOX)]
    ]
    assert "'lime'" in petdino(*command, "lime=0.5", status=2).stderr


def test_list_values_are_not_taken_for_paths(petdino, loaded_models, tmp_path):
    write_image(tmp_path / "yolo/other.png")
    (tmp_path / "blue").touch()
    result = petdino("detect", "photos", "--out", "first", "--text", "red", "blue", "--format", "coco", "yolo")
    assert "4 found in 2 images" in result.stdout
    petdino("detect", "--format=coco", "yolo", "photos", "--out", "second", "--text", "red")
    assert [len(list(tmp_path.glob(f"{name}/yolo/labels/*/*"))) for name in ("first", "second")] == [2, 2]


def test_repeated_class_files_are_all_read(petdino, loaded_models, tmp_path):
    for name in "red", "blue":
        (tmp_path / f"{name}.txt").write_text(name)
    result = petdino("detect", "photos/a.png", "--out", "-", "--classes", "red.txt", "--classes", "blue.txt")
    assert {box[0] for box in parse_detections(result.stdout)[0]} == {"red", "blue"}


def test_changed_prompts_require_overwrite(petdino, loaded_models):
    petdino("detect", "photos", "--out", "out", "--text", "red")
    assert "--overwrite" in petdino("detect", "photos", "--out", "out", "--text", "blue", status=1).stderr
    assert "2 found" in petdino("detect", "photos", "--out", "out", "--text", "blue", "--overwrite").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("photso --text red", 2, "No such image or directory: photso"),
        ("photos", 2, "No prompt"),
        ("photos --text red photos", 2, "may be a path or a name"),
        ("photos --box jar=1,2,30,40", 2, "as --example"),
        ("photos --text red --example photos/a.png", 2, "needs a --box"),
        ("photos --box jar=1,2,30,40 --example no.png", 1, "Cannot read no.png"),
        ("photos/a.png --box 1,2,30,40", 2, "needs a name"),
        ("photos/a.png --box jar=1,2,30", 2, "needs four numbers"),
        ("photos/a.png --box jar=50,50,20,20", 2, "not a corner and a size"),
        ("photos/a.png --box jar=0.1,0.1,0.5,0.5", 2, "not fractions"),
        ("photos/b.jpg --box jar=10,130,50,150", 2, "160x120 when upright"),
        ("photos --bank photos/a.png", 1, "is not a bank"),
        ("photos --classes photos/a.png", 1, "not UTF-8"),
        ("photos --classes none.txt", 1, "none.txt"),
        ("photos --text red --out photos", 2, "never written to"),
        ("photos --text red --out photos/a.png", 2, "is a file"),
        ("photos --text red --out - --format coco", 2, "needs an output directory"),
        ("photos --text red --out - --keep-labels none", 2, "needs an output directory"),
        ("photos --bank a.safetensors --bank=b.safetensors", 2, "--bank is given more than once"),
        ("photos --text red --threshold red=2", 2, "needs a number from 0 to 1"),
        ("photos --text red --format coco --keep-labels none", 1, "none does not exist"),
    ],
)
def test_input_error_is_one_line_before_model_loads(petdino, loaded_models, tmp_path, arguments, status, message):
    out = [] if "--out" in arguments else ["--out", "out"]
    (line,) = petdino("detect", *arguments.split(), *out, status=status).stderr.splitlines()
    assert message in line
    assert not loaded_models
    assert not (tmp_path / "out").exists()


def test_directory_run_matches_single_image_detection(petdino, tiny_model, tmp_path):
    for name, size in {"icon.png": (8, 8), "photo.jpg": (300, 200), "strip.png": (7350, 150)}.items():
        Image.fromarray(data.astronaut()).resize(size).save(tmp_path / name)
    result = petdino("detect", tmp_path, "--out", "-", "--text", "cat", "--model", tiny_model, "--threshold", 0)

    detector = petdino_core.load(tiny_model)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [bool(line["detections"]) for line in lines] == [True] * 3
    assert lines[1]["detections"] == make_records(detector.detect(tmp_path / "photo.jpg", ["cat"], 0))


BLOCKING_SCRIPT = """
import time, fake_detector, petdino_core
class BlockingDetector(fake_detector.FakeDetector):
    def encode(self, image):
        time.sleep(60 * (self.encodings == 4))
        return super().encode(image)
petdino_core.detect_folder(BlockingDetector(), "photos", ["red"], "out")
"""


def test_detect_resumes_after_kill(petdino, loaded_models, tmp_path, request, monkeypatch):
    for index in range(5):
        write_image(tmp_path / f"photos/{index}.png", [("red", (index, 0, 20, 20))])
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath / "tests"))
    lines = tmp_path / "out/detections.jsonl"
    with subprocess.Popen([sys.executable, "-c", BLOCKING_SCRIPT]) as process:
        while process.poll() is None and not (lines.exists() and lines.read_text().count("\n") == 3):
            time.sleep(0.05)
        process.kill()

    assert "4 already done" in petdino("detect", "photos", "--out", "out", "--text", "red").stdout
    assert len(parse_detections(lines.read_text())) == 7


def test_batch_size_and_workers_reach_runtime(petdino, tiny_model, tmp_path):
    options = "--out", "-", "--text", "cat", "--model", tiny_model, "--batch-size", 3, "--workers", 5
    with mock.patch.object(labelling, "detect_to_stream", wraps=labelling.detect_to_stream) as detect_to_stream:
        petdino("detect", write_image(tmp_path / "a.png"), *options)
    runtime = detect_to_stream.call_args.args[1].predictor.runtime
    assert (runtime.batch_size, runtime.worker_count) == (3, 5)
