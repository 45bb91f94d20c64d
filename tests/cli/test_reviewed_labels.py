import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fake_detector import BLUE_BOX, BRIGHT_RED_BOX, DARK_RED_BOX, FakeDetector, write_image
from PIL import Image

import petdino_core
from petdino_cli import extract_prompts
from petdino_core import Bank, PetDinoError, detect_folder, open_dataset
from petdino_core.labelling import FORMATS, Box, LabelStore, UserAnnotations, find_images, read_run

NAMES = ["a.jpg", "b.jpg", "c.jpg"]
DETECT = "detect", "photos", "--out", "found", "--text", "red", "blue"
LID = ("lid", 5, 5, 25, 25)
JAR = ("jar", 30, 30, 90, 90)


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    """Work beside three photos, each with one red and one blue object."""
    for module in petdino_core, extract_prompts:
        monkeypatch.setattr(module, "load", lambda *_, **__: FakeDetector())
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    for index, name in enumerate(NAMES):
        write_image(Path("photos", name), get_shapes(index))


def get_shapes(index):
    return [("red", (8 + 16 * index, 8, 40 + 16 * index, 48)), ("blue", (104, 64, 152, 104))]


def write_coco(directory, rows_by_name):
    """Write a data set as an annotation tool would, with copies of the photos that exist."""
    class_names = sorted({row[0] for rows in rows_by_name.values() for row in rows})
    document = {"images": [], "annotations": []}
    document["categories"] = [{"id": label, "name": name} for label, name in enumerate(class_names, 1)]
    Path(directory).mkdir(exist_ok=True)
    for image_id, (name, rows) in enumerate(rows_by_name.items()):
        shutil.copy(Path("photos", name), directory)
        document["images"].append({"id": image_id, "file_name": name})
        for class_name, x1, y1, x2, y2 in rows:
            category_id = class_names.index(class_name) + 1
            bbox = [x1, y1, x2 - x1, y2 - y1]
            document["annotations"].append({"image_id": image_id, "category_id": category_id, "bbox": bbox})
    Path(directory, "labels.json").write_text(json.dumps(document))
    return directory


def read_rows(location, **options):
    rows = {}
    for split in open_dataset(location, keep_predictions=True).splits:
        dataset = open_dataset(location, split, **options)
        for sample in dataset:
            pairs = zip(sample.labels, sample.annotations().boxes.round().tolist(), strict=True)
            rows[Path(sample.name).name] = [(dataset.class_names[label], *box) for label, box in pairs]
    return rows


def read_export(location="found/coco.json"):
    return read_rows(location, keep_predictions=True)


def delete_annotations(source, destination, image_id):
    document = json.loads(Path(source).read_text())
    document["annotations"] = [item for item in document["annotations"] if item["image_id"] != image_id]
    Path(destination).write_text(json.dumps(document))


def test_labels_accumulate_and_later_dataset_wins(petdino):
    first = write_coco("first", {"a.jpg": [LID], "b.jpg": [LID]})
    second = write_coco("second", {"b.jpg": [JAR]})
    petdino(*DETECT, "--keep-labels", first, "--keep-labels", second)
    assert read_rows("found") == {"a.jpg": [LID], "b.jpg": [JAR]}
    petdino(*DETECT, "--keep-labels", write_coco("third", {"c.jpg": [JAR]}), "--format", "coco")
    assert read_rows("found") == read_export() == {"a.jpg": [LID], "b.jpg": [JAR], "c.jpg": [JAR]}


def test_labels_win_in_counts_lines_and_report(petdino):
    result = petdino(
        *DETECT,
        "--keep-labels",
        write_coco("labels", {"a.jpg": [LID, ("red", *DARK_RED_BOX), ("red", *BRIGHT_RED_BOX)]}),
    )
    assert [row.split() for row in result.stdout.splitlines()[1:-1]] == [
        ["red", "4", "3", "0.5"],
        ["blue", "2", "2", "0.5"],
        ["lid", "1", "1"],
    ]
    assert "7 found in 3 images; 1 reviewed" in result.stdout
    assert list(csv.reader(Path("found/counts.csv").read_text().splitlines()))[:2] == [
        ["image", "red", "blue", "lid", "not read", "uncertainty"],
        ["a.jpg", "2", "0", "1", "", "0.000"],
    ]
    lines = [json.loads(line) for line in Path("found/detections.jsonl").read_text().splitlines()]
    assert [(len(line["detections"]), line.get("reviewed")) for line in lines] == [(3, True), (2, None), (2, None)]
    assert "7 in 3 images" in Path("found/report.html").read_text()


def test_corrections_in_place_survive_overwrite_and_other_prompts(petdino):
    petdino(*DETECT, "--format", "coco")
    delete_annotations("found/coco.json", "found/coco.json", image_id=2)
    assert "--keep-labels found/coco.json" in petdino(*DETECT, "--format", "coco", status=1).stderr
    petdino(*DETECT, "--format", "coco", "--keep-labels", "found/coco.json", "--overwrite")
    petdino(*DETECT[:-1], "--overwrite")
    assert read_rows("found") == {"b.jpg": []}
    assert [len(rows) for rows in read_export().values()] == [1, 0, 1]


@pytest.mark.parametrize("location", ["found/yolo", "copy"])
def test_emptied_label_file_is_a_label_and_unedited_files_are_not(petdino, location):
    petdino(*DETECT, "--format", "yolo")
    shutil.copytree("found/yolo", "copy")
    next(Path(location).glob("labels/*/b.txt")).write_text("")
    petdino(*DETECT, "--format", "coco", "yolo", "--keep-labels", location, "--overwrite")
    assert read_rows("found") == {"b.jpg": []}
    assert [len(rows) for rows in read_export().values()] == [2, 0, 2]


def test_edited_copy_of_coco_export_is_decided_per_image(petdino):
    petdino(*DETECT, "--format", "coco")
    Path("elsewhere").mkdir()
    delete_annotations("found/coco.json", "elsewhere/edited.json", image_id=1)
    shutil.copy("found/coco.json", "elsewhere/unedited.json")
    petdino(*DETECT, "--keep-labels", "elsewhere/edited.json")
    assert read_rows("found") == {"a.jpg": []}

    petdino(*DETECT[:-1], "--overwrite")
    assert "no reviewed image" in petdino(*DETECT[:-1], "--keep-labels", "elsewhere/unedited.json", status=1).stderr


def test_image_without_box_is_empty_only_in_a_correction_of_predictions(petdino):
    petdino(*DETECT, "--format", "coco")
    predictions = read_export()
    for _ in range(2):
        petdino(*DETECT, "--keep-labels", write_coco("begun", {"a.jpg": [LID], "b.jpg": [], "c.jpg": []}))
        assert read_rows("found") == {"a.jpg": [LID]}
    petdino(*DETECT, "--keep-labels", write_coco("corrected", {"b.jpg": predictions["b.jpg"], "c.jpg": []}))
    assert read_rows("found") == {"a.jpg": [LID], "b.jpg": predictions["b.jpg"], "c.jpg": []}


def test_reencoded_and_resized_copies_match_and_other_photos_are_reported(petdino):
    labels = write_coco("labels", {"a.jpg": [LID], "b.jpg": [LID], "c.jpg": [LID]})
    Image.open("photos/a.jpg").save("labels/a.jpg", quality=70)
    Image.open("photos/b.jpg").resize((800, 600)).save("labels/b.jpg")
    write_image(Path("labels/c.jpg"), get_shapes(3))
    result = petdino(*DETECT, "--keep-labels", labels, status=3)
    assert "c.jpg" in result.stderr
    assert read_rows("found") == {"a.jpg": [LID], "b.jpg": [("lid", 1, 1, 5, 5)]}


def test_absent_split_is_skipped_and_corrupt_split_is_reported(petdino):
    for split, name in ("train", "a"), ("val", "b"):
        for kind in "images", "labels":
            Path("set", kind, split).mkdir(parents=True)
        shutil.copy(f"photos/{name}.jpg", f"set/images/{split}")
        Path(f"set/labels/{split}/{name}.txt").write_text("0 0.375 0.5 0.375 0.5")
    Path("set/data.yaml").write_text("train: images/train\nval: images/val\ntest: images/test\nnames: [jar]")
    petdino(*DETECT, "--keep-labels", "set")
    assert read_rows("found") == {"a.jpg": [JAR], "b.jpg": [JAR]}
    Path("set/labels/val/b.txt").write_text("0 0.5")
    assert "b.txt" in petdino(*DETECT, "--keep-labels", "set", status=1).stderr


@pytest.mark.parametrize(
    "location", ["found", "coco:found", "found/coco.json", "found/yolo/data.yaml", "found/voc", "found/labelme"]
)
def test_unreviewed_predictions_are_refused_as_labels(petdino, location):
    petdino(*DETECT, "--format", *FORMATS)
    assert "petdino accept" in petdino("extract-prompts", location, "--out", "bank.safetensors", status=1).stderr
    assert "petdino accept" in petdino(*DETECT, "--keep-labels", location, status=1).stderr


def test_renaming_a_class_in_an_export_reviews_no_image(petdino):
    petdino(*DETECT, "--format", "coco")
    Path("found/coco.json").write_text(Path("found/coco.json").read_text().replace('"red"', '"apple"'))
    with pytest.raises(PetDinoError, match="only predictions"):
        open_dataset("found/coco.json")


def test_version_1_export_is_predictions_until_edited(request):
    shutil.copytree(request.config.rootpath / "tests/compatibility/version_1", "old")
    path = "old/detection_runs/names/coco.json"
    with pytest.raises(PetDinoError, match="only predictions"):
        open_dataset(path)
    delete_annotations(path, path, image_id=1)
    assert read_rows(path) == {"0.png": []}


def test_accept_marks_chosen_or_all_images_of_an_export(petdino):
    petdino(*DETECT, "--format", "coco")
    predictions = read_export()
    petdino("accept", "found/coco.json", "b.jpg")
    assert read_rows("found") == read_rows("found/coco.json") == {"b.jpg": predictions["b.jpg"]}
    assert "no image 'z.jpg'" in petdino("accept", "found/coco.json", "z.jpg", status=2).stderr
    petdino("accept", "found/coco.json")
    petdino(*DETECT[:-1], "--overwrite")
    assert read_rows("found") == read_export() == predictions


def test_accept_adds_external_dataset_to_run(petdino):
    petdino(*DETECT)
    labels = write_coco("labels", {"a.jpg": [LID], "b.jpg": []})
    assert "--run" in petdino("accept", labels, status=2).stderr
    petdino("accept", labels, "--run", "found")
    assert read_rows("found") == {"a.jpg": [LID], "b.jpg": []}


def test_bank_from_run_uses_reviewed_empty_image_as_background(petdino):
    petdino(*DETECT)
    petdino("accept", write_coco("labels", {"a.jpg": [("lid", *BLUE_BOX)], "b.jpg": []}), "--run", "found")
    petdino("extract-prompts", "found", "--out", "bank.safetensors")
    assert [len(origin.marks) for origin in Bank.load("bank.safetensors").origins] == [1, 0]


def test_training_on_run_uses_reviewed_empty_image_as_background(petdino, tiny_model):
    petdino(*DETECT)
    petdino("accept", write_coco("labels", {"a.jpg": [LID], "b.jpg": []}), "--run", "found")
    options = "--val", write_coco("val", {"c.jpg": [LID]}), "--model", tiny_model, "--device", "cpu", "--dry-run"
    result = petdino("train", "finetune", "--data", "found", "--out", "trained", *options)
    assert "found (all): 2 images, 1 boxes" in result.stdout


def test_run_opens_as_dataset_after_moving_without_its_inputs(petdino, tmp_path):
    petdino(*DETECT, "--keep-labels", write_coco("labels", {"a.jpg": [LID]}))
    assert str(tmp_path) not in LabelStore("found").path.read_text()
    shutil.move("found", tmp_path / "moved")
    for name in "photos", "labels":
        shutil.rmtree(name)
    assert read_rows(tmp_path / "moved") == {"a.jpg": [LID]}


def test_repeated_command_and_old_export_keep_newer_correction(petdino):
    command = *DETECT, "--format", "coco", "--keep-labels", write_coco("labels", {"a.jpg": [LID]})
    petdino(*command, "--format", "voc")
    shutil.copytree("found/voc", "old")
    LabelStore("found").save(Path("photos"), {"a.jpg": UserAnnotations([Box(JAR[0], list(JAR[1:]))])})
    petdino(*command)
    petdino(*DETECT, "--keep-labels", "old")
    assert read_export()["a.jpg"] == [JAR]


def test_concurrent_writers_merge_while_run_is_in_progress():
    def save_label(name):
        LabelStore("found").save(Path("photos"), {name: UserAnnotations([Box("lid", list(LID[1:]))])})

    def save_during_run(items, description, total):
        yield from items
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(save_label, NAMES))

    summary = detect_folder(FakeDetector(), "photos", ["red"], "found", formats=["coco"], progress=save_during_run)
    assert summary.counts == {"red": 0, "lid": 3}
    assert read_export() == {name: [LID] for name in NAMES}


def test_partial_annotations_correct_outputs_but_are_not_in_dataset(petdino):
    store = LabelStore("found")
    partial = UserAnnotations([], removed=[get_shapes(0)[0][1]], complete=False)
    store.save(Path("photos"), {"a.jpg": partial, "b.jpg": UserAnnotations([Box("lid", [1, 1, 9, 9])])})
    petdino(*DETECT, "--format", "coco")
    assert [row[0] for row in read_export()["a.jpg"]] == ["blue"]
    assert read_rows("found") == read_rows("found/coco.json") == {"b.jpg": [("lid", 1, 1, 9, 9)]}
    store.save(Path("photos"), {"b.jpg": None})
    assert list(store.find_annotations(find_images("photos"))) == ["a.jpg"]
    assert len(list(store.directory.glob("*.jpg"))) == 1


@pytest.mark.parametrize(("text", "message"), [('{"version": 99}', "format version 99"), ("{", "is corrupt")])
def test_unreadable_store_is_reported_and_kept(petdino, text, message):
    command = *DETECT, "--keep-labels", write_coco("labels", {"a.jpg": [LID]})
    petdino(*command)
    LabelStore("found").path.write_text(text)
    assert message in petdino(*command, "--overwrite", status=1).stderr
    assert LabelStore("found").path.read_text() == text


def test_one_image_is_added_to_finished_run_unless_it_is_elsewhere(petdino):
    options = "--out", "found", "--text", "red", "--format", "yolo"
    petdino("detect", "photos", *options)
    petdino("detect", write_image(Path("photos/sub/d.png")), *options)
    assert sorted(path.stem for path in Path("found").glob("yolo/labels/*/*")) == ["a", "b", "c", "sub_d"]

    outside = write_image(Path("other/e.png"))
    assert "4 other images" in petdino("detect", outside, *options, status=1).stderr
    petdino("detect", outside, *options, "--overwrite")
    assert [path.stem for path in Path("found").glob("yolo/labels/*/*")] == ["e"]


@pytest.mark.parametrize("format_name", list(FORMATS))
def test_finished_run_exports_chosen_images_as_predictions(petdino, tmp_path, format_name):
    petdino(*DETECT, "--format", "coco", "--keep-labels", write_coco("labels", {"a.jpg": [LID]}))
    expected = {name: read_export()[name] for name in NAMES[1:]}
    shutil.move("found", tmp_path / "moved")
    run = read_run(tmp_path / "moved")
    assert (run.inputs.names, run.reviewed_names, run.model_name) == (NAMES, {"a.jpg"}, "painted")
    assert run.thresholds == {"red": 0.5, "blue": 0.5}

    run.export_images(NAMES[1:], Path("batch"), format_name)
    assert sorted(path.name for path in Path("batch").rglob("*.jpg")) == NAMES[1:]
    with pytest.raises(PetDinoError, match="is not empty"):
        run.export_images(NAMES[1:], Path("batch"), format_name)
    if format_name == "label-studio":
        tasks = json.loads(Path("batch/tasks.json").read_text())
        assert [task["data"]["image"].partition("?d=")[2] for task in tasks] == ["images/b.jpg", "images/c.jpg"]
        return
    with pytest.raises(PetDinoError, match="only predictions"):
        open_dataset("batch")
    petdino("accept", "batch", "--run", run.directory)
    assert read_rows(run.directory) == {"a.jpg": [LID]} | expected


def test_label_studio_annotation_without_boxes_is_a_label_and_other_tasks_are_not(petdino):
    petdino(*DETECT)
    read_run("found").export_images(NAMES, Path("batch"), "label-studio")
    tasks = json.loads(Path("batch/tasks.json").read_text())
    tasks[1]["annotations"] = [{"result": []}]
    Path("batch/export.json").write_text(json.dumps(tasks))
    petdino(*DETECT, "--keep-labels", "batch/export.json")
    assert read_rows("found") == {"b.jpg": []}


def test_coco_export_copied_away_from_its_images_labels_the_inputs(petdino):
    petdino(*DETECT, "--format", "coco")
    Path("home/downloads").mkdir(parents=True)
    delete_annotations("found/coco.json", "home/downloads/edited.json", image_id=1)
    petdino(*DETECT, "--keep-labels", "home/downloads/edited.json")
    assert read_rows("found") == {"a.jpg": []}


def test_selection_coco_file_copied_alone_keeps_deletions(petdino):
    petdino(*DETECT, "--format", "coco")
    read_run("found").export_images(NAMES[1:], Path("batch"), "coco")
    delete_annotations("batch/coco.json", "edited.json", image_id=2)
    petdino(*DETECT, "--keep-labels", "edited.json")
    assert read_rows("found") == {"c.jpg": []}


@pytest.mark.parametrize("directory", ["found/label-studio", "downloads"])
def test_label_studio_export_without_images_corrects_earlier_labels(petdino, directory):
    petdino(*DETECT, "--format", "label-studio", "--keep-labels", write_coco("labels", {"a.jpg": [LID]}))
    tasks = json.loads(Path("found/label-studio/tasks.json").read_text())
    for task in tasks[:2]:
        task["annotations"] = [{"result": []}]
    Path(directory).mkdir(exist_ok=True)
    Path(directory, "project-1.json").write_text(json.dumps(tasks))
    petdino("accept", directory, "--run", "found")
    assert read_rows("found") == {"a.jpg": [], "b.jpg": []}


def test_whitespace_around_class_name_adds_no_class(petdino):
    petdino(*DETECT, "--keep-labels", write_coco("labels", {"a.jpg": [(" red\N{NO-BREAK SPACE}", *DARK_RED_BOX)]}))
    assert Path("found/counts.csv").read_text().startswith("image,red,blue,not read")


def test_run_finds_its_model_after_the_job_moves(tiny_model, tmp_path, monkeypatch):
    monkeypatch.undo()
    job_directory = tmp_path / "job"
    detector = petdino_core.load(shutil.copytree(tiny_model, job_directory / "model"), "cpu")
    prompts = detector.prepare(boxes={"red": DARK_RED_BOX}, example=job_directory / "photos/a.jpg", tile=0)
    detect_folder(detector, job_directory / "photos/a.jpg", prompts, job_directory / "found", draw_images=False)
    moved_directory = job_directory.rename(tmp_path / "moved")
    assert read_run(moved_directory / "found").model_name == str(moved_directory / "model")
