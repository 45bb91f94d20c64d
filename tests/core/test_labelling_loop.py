"""A run's directory under random sequences of what a user does, kills included."""

import json
import os
import random
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
from fake_detector import FakeDetector, write_image

from petdino_core import Bank, PetDinoError, detect_folder, open_dataset
from petdino_core.files import write_atomically
from petdino_core.labelling import Box, DetectionRun, LabelStore, UserAnnotations, find_images
from petdino_core.labelling.output_directory import OutputDirectory

IMAGE_COUNT = 4
FORMATS = ["coco", "yolo"]


class Killed(BaseException):
    pass


@contextmanager
def kill_at_rename(rename_index, after=False):
    """Stop before or after a file's rename, and let no later one succeed. Temporary files stay, as after a kill."""
    rename_count = 0

    def replace(source, destination, replace=os.replace):
        nonlocal rename_count
        rename_count += 1
        if rename_count <= rename_index + after:
            replace(source, destination)
        if rename_count > rename_index:
            raise Killed

    with (
        mock.patch("os.replace", replace),
        mock.patch("petdino_core.files.remove_path"),
        mock.patch.object(OutputDirectory, "remove_partial_files"),
        suppress(Killed),
    ):
        yield


def read_outputs(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and ".sqlite" not in path.name)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_rows(dataset):
    rows = {}
    for sample in dataset:
        pairs = zip(sample.labels, sample.annotations().boxes.round().tolist(), strict=True)
        rows[sample.name] = [(dataset.class_names[label], box) for label, box in pairs]
    return rows


class Job:
    def __init__(self, directory, seed):
        self.random = random.Random(seed)
        self.root = directory / "job"
        self.out = self.root / "found"
        self.detector = FakeDetector()
        self.names = ["red", "blue"]
        self.expected_labels = {}
        for index in range(IMAGE_COUNT):
            shapes = [("red", (2 + index, 2, 20, 20)), ("blue", (30, 25, 50, 40 + index))]
            write_image(self.root / f"photos/{index}.png", shapes, (64, 48))

    def run_detection(self, out, **options):
        bank_path = self.root / "bank.safetensors"
        prompts = self.detector.prepare(self.names, Bank.load(bank_path) if bank_path.exists() else None)
        detect_folder(self.detector, self.root / "photos", prompts, out, formats=FORMATS, restart=True, **options)

    def draw_label(self):
        name = f"{self.random.randrange(IMAGE_COUNT)}.png"
        boxes = [
            [self.random.randrange(8), 0, self.random.randrange(20, 60), 24] for _ in range(self.random.randrange(3))
        ]
        self.expected_labels[name] = [("lid", box) for box in boxes]
        return name, boxes

    def detect(self):
        self.run_detection(self.out)
        fresh = self.out.with_name("fresh")
        labels = {name: UserAnnotations([Box(*row) for row in rows]) for name, rows in self.expected_labels.items()}
        self.run_detection(fresh, own_labels=labels)
        actual, expected = (
            {name: data for name, data in read_outputs(path).items() if not name.startswith("reviewed/")}
            for path in (self.out, fresh)
        )
        assert actual == expected
        shutil.rmtree(fresh)

    def correct_in_store(self):
        name, boxes = self.draw_label()
        LabelStore(self.out).save(self.root / "photos", {name: UserAnnotations([Box("lid", box) for box in boxes])})

    def correct_in_export(self):
        self.run_detection(self.out)
        name, boxes = self.draw_label()
        path = self.out / "coco.json"
        document = json.loads(path.read_text())
        image_id = next(image["id"] for image in document["images"] if image["file_name"] == name)
        categories = [category for category in document["categories"] if category["name"] == "lid"]
        if not categories:
            categories = [{"id": 99, "name": "lid"}]
            document["categories"] += categories
        old_count = len(document["annotations"])
        document["annotations"] = [item for item in document["annotations"] if item["image_id"] != image_id]
        for x1, y1, x2, y2 in boxes:
            bbox = [x1, y1, x2 - x1, y2 - y1]
            document["annotations"].append({"image_id": image_id, "category_id": categories[0]["id"], "bbox": bbox})
        assert boxes or len(document["annotations"]) < old_count or name in read_rows(open_dataset(self.out))
        path.write_text(json.dumps(document))
        self.run_detection(self.out, keep_labels=[path], overwrite=True)

    def add_to_bank(self):
        if any(self.expected_labels.values()):
            path = self.root / "bank.safetensors"
            base = Bank.load(path) if path.exists() else None
            self.detector.extract_prompts(open_dataset(self.out), fit=False, base=base).save(path, True)

    def move_job(self):
        destination = self.root.with_name(f"{self.root.name}-moved")
        self.root.rename(destination)
        self.out = destination / self.out.relative_to(self.root)
        self.root = destination

    def move_run(self):
        destination = self.root / f"runs/{self.random.random()}/found"
        destination.parent.mkdir(parents=True)
        self.out = self.out.rename(destination)

    def change_prompts(self):
        self.names = self.random.choice([["red"], ["blue"], ["blue", "red"]])

    def kill(self):
        self.change_prompts()
        with kill_at_rename(self.random.randrange(20), after=self.random.random() < 0.5):
            self.run_detection(self.out, overwrite=self.random.random() < 0.5)

    def check_labels(self):
        if not self.expected_labels:
            assert not LabelStore(self.out).load()
            return
        assert read_rows(open_dataset(self.out)) == self.expected_labels


@pytest.mark.parametrize("seed", range(5))
def test_reviewed_labels_survive_random_steps(tmp_path, seed):
    job = Job(tmp_path, seed)
    job.run_detection(job.out)
    steps = [job.detect, job.correct_in_store, job.correct_in_export, job.add_to_bank, job.change_prompts]
    steps += [job.move_job, job.move_run, job.kill, job.kill]
    for step in [*job.random.sample(steps * 2, k=16), job.detect]:
        step()
        job.check_labels()
    assert job.expected_labels.items() <= read_rows(open_dataset(job.out / "coco.json", keep_predictions=True)).items()


@pytest.mark.parametrize("after", [False, True])
def test_kill_at_each_rename_keeps_exports_as_predictions_and_protects_edits(tmp_path, after):
    job = Job(tmp_path, 0)
    job.run_detection(job.out, draw_images=False)
    finished = read_outputs(job.out)
    job.names = ["red"]
    job.run_detection(tmp_path / "job/fresh", draw_images=False)
    versions = [read_outputs(path / "yolo") for path in (job.out, tmp_path / "job/fresh")]
    for rename_index in range(11):
        out = Path(shutil.copytree(job.out, job.out.with_name(f"killed-{rename_index}")))
        with kill_at_rename(rename_index, after):
            job.run_detection(out, draw_images=False)
        DetectionRun(find_images(job.root / "photos"), out)  # Restores a directory that was between its two renames.
        assert finished.keys() <= read_outputs(out).keys()
        assert read_outputs(out / "yolo") in versions
        for output in "coco.json", "yolo":
            with pytest.raises(PetDinoError, match="only predictions"):
                open_dataset(out / output)
        (out / "coco.json").write_text("user edit")
        with pytest.raises(PetDinoError, match=r"coco\.json has been edited"):
            job.run_detection(out, draw_images=False)


def test_stopped_rerun_leaves_finished_outputs(tmp_path):
    def stop(items, description, total):
        yield from items
        raise KeyboardInterrupt

    job = Job(tmp_path, 0)
    job.run_detection(job.out, draw_images=False)
    finished = read_outputs(job.out)
    job.names = ["red"]
    with pytest.raises(KeyboardInterrupt):
        job.run_detection(job.out, draw_images=False, progress=stop)
    assert read_outputs(job.out) == finished


KILLED_WRITER = """
import os, pathlib, sys
from petdino_core.files import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])) as path:
    path.write_text("partial")
    os._exit(1)
"""


def test_write_removes_temporary_file_of_killed_process(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "a.txt"], check=False)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["partial"]
    with write_atomically(tmp_path / "a.txt") as path:
        path.write_text("complete")
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]
