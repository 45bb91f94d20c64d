"""The studio's HTTP API, without a browser."""

import gc
import json
import os
import random
import shutil
import socket
import threading
import time
import weakref
from contextlib import closing

import pytest
from fake_detector import BLUE_BOX, BRIGHT_RED_BOX, DARK_RED_BOX, SHAPES, FakeDetector, write_image
from fastapi.testclient import TestClient

from petdino_core import Bank, Example, Mark, PetDinoError
from petdino_core.labelling import Box, LabelStore, UserAnnotations, find_images, read_run
from petdino_studio.image_cache import MAX_CACHED_IMAGES
from petdino_studio.listener import load_token
from petdino_studio.project import Project, open_project
from petdino_studio.server import create_app
from petdino_studio.session import Session

ORIGIN = "http://127.0.0.1:8642"
TOKEN = "test-token"
ADD_JAR_CLASS = {"type": "add_class", "class_id": "1", "name": "jar"}
IMAGE_COUNT = 12


class InstrumentedDetector(FakeDetector):
    """Tracks its live encodings and its predictions. Encoding blocks while `unpaused` is clear."""

    def __init__(self):
        super().__init__()
        self.encoding_references = []
        self.peak_encoding_count = 0
        self.image_references = []
        self.peak_image_count = 0
        self.prediction_count = 0
        self.unpaused = threading.Event()
        self.unpaused.set()

    def encode(self, image):
        self.unpaused.wait()
        encoding = super().encode(image)
        self.encoding_references.append(weakref.ref(encoding))
        self.peak_encoding_count = max(self.peak_encoding_count, count_live_objects(self.encoding_references))
        self.image_references.append(weakref.ref(image))
        self.peak_image_count = max(self.peak_image_count, count_live_objects(self.image_references))
        return encoding

    def predict(self, encoded, prompts):
        self.prediction_count += 1
        return super().predict(encoded, prompts)


def count_live_objects(references):
    return sum(reference() is not None for reference in references)


class StudioClient:
    def __init__(self, session):
        self.session = session
        self.detector = session.detector
        self.image_ids = list(session.image_paths)
        self.http = TestClient(create_app(session, TOKEN), ORIGIN, headers={"Origin": ORIGIN})
        self.http.params = {"token": TOKEN, "project": session.project_id}

    def send_operations(self, *operations, revision=-1):
        return self.http.post("/api/operations", json={"operations": operations, "revision": revision})

    def set_marks(self, index, *marks, done=False):
        """Each mark is a kind and a box."""
        image_id = self.image_ids[index]
        operations = [] if self.session.project.state.classes else [ADD_JAR_CLASS]
        for mark in self.session.project.state.get_annotations(image_id).marks:
            operations.append({"type": "remove_mark", "image_id": image_id, "mark": mark.model_dump()})
        for kind, box in marks:
            mark = {"kind": kind, "class_id": None if kind in ("not", "removed") else "1", "box": box}
            operations.append({"type": "add_mark", "image_id": image_id, "mark": mark})
        operations.append({"type": "set_done", "image_id": image_id, "value": done})
        assert self.send_operations(*operations).status_code == 200

    def get_marks(self, index):
        """Poll as a page does, and return the image's sorted kinds and boxes, and whether it is done."""
        annotations = self.send_operations().json()["project"]["annotations"][self.image_ids[index]]
        return sorted((mark["kind"], tuple(mark["box"])) for mark in annotations["marks"]), annotations["done"]

    def run_job(self, name, **fields):
        self.http.post(f"/api/{name}", json=fields)
        job = self.wait_for_job()
        assert job["state"] == "done", job
        return job["result"]

    def detect_image(self, index):
        """Return the response, after the prefetch that it starts has finished."""
        neighbours = [self.image_ids[other] for other in (index + 1, index - 1) if 0 <= other < IMAGE_COUNT]
        parameters = {**self.http.params, "neighbours": neighbours}
        response = self.http.get(f"/api/images/{self.image_ids[index]}/detections", params=parameters).json()
        self.session._prefetch_executor.submit(lambda: None).result()
        return response

    def get_confident_boxes(self, index):
        return [tuple(record["box"]) for record in self.detect_image(index)["detections"] if record["score"] > 0.9]

    def wait_for_job(self):
        while (job := self.http.get("/api/job").json())["state"] == "running":
            time.sleep(0.01)
        return job


@pytest.fixture
def studio(tmp_path):
    for index in range(IMAGE_COUNT):
        write_image(tmp_path / f"photos/{index:02}.png", SHAPES, (160 + index, 120))
    (tmp_path / "photos/notes.txt").write_text("private")
    inputs = find_images(tmp_path / "photos")
    with (
        open_project(tmp_path / "work") as project,
        closing(Session(InstrumentedDetector(), inputs, project)) as session,
    ):
        yield StudioClient(session)


def test_images_are_prefetched_and_encoded_once_in_bounded_memory(studio):
    for index in range(IMAGE_COUNT):
        studio.detect_image(index)
        assert studio.detector.encodings == min(IMAGE_COUNT, index + 2)
        studio.set_marks(index, ("example", BRIGHT_RED_BOX))
        assert studio.get_confident_boxes(index) == [BRIGHT_RED_BOX]
    studio.set_marks(0)
    assert studio.get_confident_boxes(11) == [BRIGHT_RED_BOX]
    gc.collect()
    assert studio.detector.encodings == IMAGE_COUNT
    assert count_live_objects(studio.detector.encoding_references) <= MAX_CACHED_IMAGES


def test_prefetch_without_prompts_encodes_neighbours_and_predicts_nothing(studio):
    studio.detect_image(5)
    assert studio.detector.encodings == 3
    assert studio.detector.prediction_count == 0


def test_embedding_many_stored_examples_retains_few_encodings_and_images(studio, monkeypatch):
    monkeypatch.setattr("petdino_studio.image_cache.MAX_DECODED_EXAMPLES", 2)
    for index in range(IMAGE_COUNT):
        studio.set_marks(index, ("example", BRIGHT_RED_BOX))
    assert studio.detect_image(0)["prompts"]["bank"]["image_count"] == IMAGE_COUNT
    assert studio.detector.peak_encoding_count <= MAX_CACHED_IMAGES + 2
    assert studio.detector.peak_image_count <= MAX_CACHED_IMAGES


def test_modified_image_is_reloaded(studio, tmp_path):
    studio.set_marks(0, ("example", BRIGHT_RED_BOX))
    assert studio.get_confident_boxes(1) == [BRIGHT_RED_BOX]
    write_image(tmp_path / "photos/01.png", [("red", DARK_RED_BOX)])
    assert studio.get_confident_boxes(1) == [DARK_RED_BOX]


def test_deleted_example_image_is_ignored(studio, tmp_path):
    studio.set_marks(0, ("example", BRIGHT_RED_BOX))
    studio.set_marks(5, ("example", BRIGHT_RED_BOX))
    (tmp_path / "photos/00.png").unlink()
    assert studio.get_confident_boxes(1) == [BRIGHT_RED_BOX]
    assert "00.png" in studio.http.get(f"/api/images/{studio.image_ids[0]}/full").json()["detail"]


def test_run_resumes_after_cancellation(studio, tmp_path):
    studio.set_marks(0, ("example", BRIGHT_RED_BOX))
    studio.detect_image(0)
    request = {"path": str(tmp_path / "out"), "formats": ["yolo"]}
    studio.detector.unpaused.clear()
    studio.http.post("/api/run", json=request)
    assert "still running" in studio.http.post("/api/run", json=request).json()["detail"]
    studio.http.post("/api/cancel")
    studio.detector.unpaused.set()
    assert studio.wait_for_job()["state"] == "cancelled"

    studio.http.post("/api/run", json=request)
    assert studio.wait_for_job()["result"]["counts"] == [["jar", 24]]
    assert studio.detector.encodings == 2 + IMAGE_COUNT


def test_run_with_new_prompts_restarts_only_in_last_output_directory(studio, tmp_path):
    def run_detection(directory_name):
        studio.http.post("/api/run", json={"path": str(tmp_path / directory_name), "formats": []})
        return studio.wait_for_job()["state"]

    studio.set_marks(0, ("example", BRIGHT_RED_BOX))
    assert [run_detection(name) for name in ("first", "second")] == ["done", "done"]
    studio.set_marks(0, ("example", DARK_RED_BOX))
    assert [run_detection(name) for name in ("first", "first", "second")] == ["failed", "failed", "done"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test:8642", "Origin": "http://example.test:8642"},
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_cross_origin_requests_are_rejected(studio, headers):
    for path in "/api/overview", f"/api/images/{studio.image_ids[0]}/full":
        assert studio.http.get(path, headers=headers).status_code == 403
    assert studio.http.post("/api/operations", json={}, headers=headers).status_code == 403


@pytest.mark.parametrize("path", ["/api/images/notes.txt/full", "/api/images/00.png/full", "/%2e%2e/server.py"])
def test_files_are_not_served_by_name(studio, path):
    assert studio.http.get(path).status_code == 404


@pytest.mark.parametrize("parameters", [{}, {"token": ""}, {"token": "incorrect-é"}], ids=str)
def test_every_api_route_requires_token(studio, parameters):
    studio.http.params = parameters
    routes = [route for route in studio.http.app.routes if route.path.startswith("/api/")]
    assert len(routes) == 11
    for route in routes:
        path = route.path.format(image_id=studio.image_ids[0], variant="full")
        response = studio.http.request(*route.methods, path, json={})
        assert response.status_code == 403
        assert "token" in response.json()["detail"]


def test_token_is_private_persistent_and_specific_to_work_directory(tmp_path):
    (tmp_path / "other").mkdir()
    assert load_token(tmp_path) == load_token(tmp_path) != load_token(tmp_path / "other")
    assert (tmp_path / "token").stat().st_mode & 0o077 == 0


def test_invalid_operation_or_other_project_saves_nothing(studio, tmp_path):
    studio.set_marks(0, ("example", BRIGHT_RED_BOX))
    expected = (tmp_path / "work/work.json").read_text()
    valid = {"type": "set_done", "image_id": studio.image_ids[0], "value": True}
    for invalid in (
        {"type": "set_bank", "value": "../bank"},
        {"type": "rename_class", "class_id": "1", "value": " "},
        {"type": "rename_class", "class_id": "unknown", "value": "lid"},
    ):
        assert studio.send_operations(valid, invalid).status_code == 400
    for parameters in {"token": TOKEN}, {"token": TOKEN, "project": "other"}:
        studio.http.params = parameters
        assert studio.send_operations(valid).status_code == 409
    assert (tmp_path / "work/work.json").read_text() == expected


def test_locked_newer_or_corrupt_project_is_rejected(studio, tmp_path):
    with pytest.raises(PetDinoError, match="Another studio"), open_project(tmp_path / "work"):
        pass
    for contents, message in ('{"version": 99}', "format version 99"), ("{", "is corrupt"):
        (tmp_path / "work.json").write_text(contents)
        with pytest.raises(PetDinoError, match=message), open_project(tmp_path):
            pass


def test_project_and_fit_are_stored_under_version_1_keys_and_file_name(studio, tmp_path):
    """The expected values come from the first release. The file name hashes the image's size and mtime."""
    os.truncate(tmp_path / "photos/00.png", 4096)
    os.utime(tmp_path / "photos/00.png", ns=(0, 1_700_000_000_000_000_000))
    studio.set_marks(0, ("example", BRIGHT_RED_BOX), ("not", BLUE_BOX))
    studio.http.post("/api/fit")
    assert studio.wait_for_job()["state"] == "done"

    assert [path.name for path in (tmp_path / "work").glob("fitted-*")] == ["fitted-0f5881348b4192dd.safetensors"]
    expected_marks = [
        {"kind": "example", "owner": "1", "box": list(BRIGHT_RED_BOX), "crowd": False},
        {"kind": "not", "owner": None, "box": list(BLUE_BOX), "crowd": False},
    ]
    stored = json.loads((tmp_path / "work/work.json").read_text())
    assert stored.pop("fit")["file_key"] == "0f5881348b4192dd"
    assert stored == {
        "revision": 2,
        "classes": [{"id": "1", "name": "jar", "threshold": None}],
        "bank": None,
        "sheets": {"a662baad7856b6b5": {"marks": expected_marks, "done": False}},
        "version": 1,
        "run_folder": None,
    }


def test_command_reports_invalid_directory_or_port(petdino, tmp_path):
    assert "is not a directory" in petdino("studio", tmp_path / "none", status=2).stderr
    assert "No images in" in petdino("studio", tmp_path, status=2).stderr
    write_image(tmp_path / "a.png")
    assert "is only read" in petdino("studio", tmp_path, "--out", tmp_path, status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "is in use" in petdino("studio", tmp_path, "--port", listener.getsockname()[1], status=1).stderr


def test_fitted_bank_applies_while_examples_are_unchanged(studio):
    def check_bank(image_count, is_fitted):
        prompts = studio.detect_image(0)["prompts"]
        assert prompts["bank"]["image_count"] == image_count
        assert (prompts["thresholds"]["jar"] != studio.detector.threshold) == is_fitted

    studio.set_marks(0, ("example", BRIGHT_RED_BOX), done=True)
    for index in range(1, 5):
        studio.set_marks(index, ("accepted", BRIGHT_RED_BOX), done=True)
    check_bank(image_count=1, is_fitted=False)
    studio.http.post("/api/fit")
    assert studio.wait_for_job()["result"]["notes"][1].endswith("label about 5 more images.")
    check_bank(image_count=5, is_fitted=True)
    studio.set_marks(5, ("example", DARK_RED_BOX))
    check_bank(image_count=2, is_fitted=False)
    studio.set_marks(5)
    check_bank(image_count=5, is_fitted=True)


def test_fit_estimates_accuracy_only_when_images_are_done(studio, tmp_path):
    def fit_and_load_bank(done):
        for index in range(5):
            studio.set_marks(index, ("example", BRIGHT_RED_BOX), ("example", DARK_RED_BOX), done=done)
        studio.http.post("/api/fit")
        assert studio.wait_for_job()["state"] == "done"
        studio.http.post("/api/bank", json={"path": str(tmp_path / "bank.safetensors"), "overwrite": True})
        return Bank.load(tmp_path / "bank.safetensors")

    bank = fit_and_load_bank(done=False)
    assert bank.estimate is None
    assert bank.notes[0].startswith("Accuracy is not estimated: 5 of the 5 images")
    assert fit_and_load_bank(done=True).estimate.recall.value == 100


def test_second_small_example_reuses_tile_encodings(studio, tmp_path):
    small_box = 100, 100, 110, 110
    larger_box = 500, 400, 516, 416
    write_image(tmp_path / "photos/00.png", [("red", small_box), ("red", larger_box)], (700, 500))
    studio.set_marks(0, ("example", small_box))
    assert sorted(studio.get_confident_boxes(0)) == [small_box, larger_box]
    encoding_count = studio.detector.encodings
    studio.set_marks(0, ("example", small_box), ("example", larger_box))
    assert sorted(studio.get_confident_boxes(0)) == [small_box, larger_box]
    assert studio.detector.encodings == encoding_count > IMAGE_COUNT


def test_fit_of_first_release_is_found_by_file_name_and_survives_rename(studio, tmp_path):
    for index in range(5):
        studio.set_marks(index, ("accepted" if index else "example", BRIGHT_RED_BOX), done=True)
    studio.run_job("fit")
    expected = studio.detect_image(0)["prompts"]
    shutil.copytree(tmp_path / "work", tmp_path / "version_1")
    stored = json.loads((tmp_path / "work/work.json").read_text())
    del stored["fit"]
    (tmp_path / "version_1/work.json").write_text(json.dumps(stored))

    with closing(Session(FakeDetector(), studio.session.inputs, Project(tmp_path / "version_1"))) as session:
        client = StudioClient(session)
        assert client.detect_image(0)["prompts"] == expected
        client.send_operations({"type": "rename_class", "class_id": "1", "value": "pot"})
        prompts = client.detect_image(0)["prompts"]
    assert prompts["bank"]["image_count"] == 5
    assert prompts["thresholds"] == {"pot": expected["thresholds"]["jar"]}


@pytest.mark.parametrize("seed", range(3))
def test_interleaved_operations_of_two_clients_lose_no_edit(studio, seed):
    """Each client edits its own marks from a stale view, and some of its requests are sent twice."""
    generator = random.Random(seed)
    clients = [{"queue": [], "marks": [], "class_ids": [], "revision": -1, "view": {}} for _ in range(2)]

    def synchronize(client):
        for _ in range(generator.choice([1, 1, 2])):
            project = studio.send_operations(*client["queue"], revision=client["revision"]).json()["project"]
        client["view"] = (client["view"] if project["is_partial"] else {}) | project["annotations"]
        client.update(queue=[], revision=project["revision"])

    for step in range(200):
        client = generator.choice(clients)
        class_id = generator.choice(client["class_ids"] or [None])
        action = generator.choices(["class", "add", "remove", "rename", "discard", "sync"], [1, 8, 3, 1, 1, 4])[0]
        name = generator.choice(["jar", "lid", "pot"])
        if action == "class" or class_id is None:
            client["class_ids"].append(str(step))
            client["queue"].append({"type": "add_class", "class_id": str(step), "name": name})
        elif action == "add":
            mark = {"kind": "accepted", "class_id": class_id, "box": [step, 0, step + 5, 5]}
            client["marks"].append({"image_id": generator.choice(studio.image_ids[:3]), "mark": mark})
            client["queue"].append({"type": "add_mark", **client["marks"][-1]})
        elif action == "remove" and client["marks"]:
            removed = client["marks"].pop(generator.randrange(len(client["marks"])))
            client["queue"].append({"type": "remove_mark", **removed})
        elif action == "rename":
            client["queue"].append({"type": "rename_class", "class_id": class_id, "value": name})
        elif action == "discard":
            client["queue"].append({"type": "discard_class", "class_id": class_id})
        else:
            synchronize(client)
    for client in clients * 2:
        synchronize(client)

    expected = sorted((item["image_id"], item["mark"]["box"][0]) for client in clients for item in client["marks"])
    assert len(expected) > 20
    saved = Project(studio.session.project.directory).state
    assert sorted((key, mark.box[0]) for key in saved.annotations for mark, _ in saved.get_marks(key)) == expected
    assert len(set(saved.class_names.values())) == len(saved.class_names)
    for client in clients:
        marks = [(key, mark["box"][0]) for key, value in client["view"].items() for mark in value["marks"]]
        assert sorted(marks) == expected


def save_bank(studio, path, index, marks, fit=False):
    example = Example(studio.session.image_paths[studio.image_ids[index]], [Mark(*mark) for mark in marks])
    studio.detector.make_bank([example], fit=fit).save(path)
    return str(path)


def test_example_adds_to_opened_banks_boxes_on_its_image(studio, tmp_path):
    def save_and_get_marks():
        studio.http.post("/api/bank", json={"path": str(tmp_path / "saved.safetensors"), "overwrite": True})
        (origin,) = Bank.load(tmp_path / "saved.safetensors").origins
        return sorted(mark.box for mark in origin.marks if mark.name == "jar")

    drawn_box = 10, 70, 40, 100
    studio.set_marks(0)
    studio.run_job(
        "open", path=save_bank(studio, tmp_path / "a.safetensors", 0, [("jar", BRIGHT_RED_BOX), ("jar", DARK_RED_BOX)])
    )
    studio.set_marks(0, ("example", drawn_box))
    assert save_and_get_marks() == [BRIGHT_RED_BOX, drawn_box, DARK_RED_BOX]
    studio.run_job("fit")
    assert save_and_get_marks() == [BRIGHT_RED_BOX, drawn_box, DARK_RED_BOX]
    studio.set_marks(0, ("example", drawn_box), ("not", DARK_RED_BOX))
    assert save_and_get_marks() == [BRIGHT_RED_BOX, drawn_box]


def test_second_opened_bank_adds_to_first_and_keeps_thresholds(studio, tmp_path):
    studio.send_operations(ADD_JAR_CLASS, {"type": "set_threshold", "class_id": "1", "value": 0.8})
    jar_path = save_bank(
        studio, tmp_path / "jar.safetensors", 0, [("jar", BRIGHT_RED_BOX), (None, DARK_RED_BOX)], fit=True
    )
    lid_path = save_bank(studio, tmp_path / "lid.safetensors", 1, [("lid", BLUE_BOX), (None, (0, 90, 20, 110))])
    for path in jar_path, lid_path, jar_path:
        studio.run_job("open", path=path)
    studio.http.post("/api/bank", json={"path": str(tmp_path / "saved.safetensors")})
    bank = Bank.load(tmp_path / "saved.safetensors")
    assert (bank.class_names, bank.sources.tolist(), bank.negative_sources.tolist()) == (("jar", "lid"), [0, 1], [0, 1])
    assert bank.thresholds["jar"] == 0.8
    assert bank.prompts[0].allclose(Bank.load(jar_path).prompts[0])
    assert sorted(studio.get_confident_boxes(2)) == [BRIGHT_RED_BOX, BLUE_BOX]


def read_store(directory):
    images = LabelStore(directory).load().values()
    return {image.name: [(box.name, tuple(box.corners)) for box in image.annotations.boxes] for image in images}


def test_done_images_are_stored_in_run_directory_as_they_change(studio, tmp_path):
    studio.set_marks(0, ("example", BRIGHT_RED_BOX), done=True)
    studio.run_job("run", path=str(tmp_path / "out"), formats=[])
    studio.set_marks(1, done=True)
    assert read_store(tmp_path / "out") == {"00.png": [("jar", BRIGHT_RED_BOX)], "01.png": []}
    assert read_run(tmp_path / "out").reviewed_names == {"00.png", "01.png"}
    studio.set_marks(1)
    studio.send_operations({"type": "rename_class", "class_id": "1", "value": "pot"})
    assert read_store(tmp_path / "out") == {"00.png": [("pot", BRIGHT_RED_BOX)]}

    shutil.rmtree(tmp_path / "out/reviewed")
    assert studio.get_marks(0) == ([("example", BRIGHT_RED_BOX)], True)
    assert read_store(tmp_path / "out") == {"00.png": [("pot", BRIGHT_RED_BOX)]}
    (tmp_path / "out").rename(tmp_path / "moved")
    studio.set_marks(2, done=True)
    assert not (tmp_path / "out").exists()


def test_stored_labels_merge_with_unsynchronized_marks_and_replace_synchronized_ones(studio, tmp_path):
    def save_labels(*boxes):
        labels = UserAnnotations([Box("jar", list(box)) for box in boxes])
        LabelStore(tmp_path / "out").save(tmp_path / "photos", {"00.png": labels})

    studio.set_marks(0, ("example", BRIGHT_RED_BOX))
    save_labels(DARK_RED_BOX, BLUE_BOX)
    studio.session.label_synchronizer.attach_run(tmp_path / "out")
    assert studio.get_marks(0) == (
        [("accepted", DARK_RED_BOX), ("accepted", BLUE_BOX), ("example", BRIGHT_RED_BOX)],
        True,
    )
    assert len(read_store(tmp_path / "out")["00.png"]) == 3
    save_labels((11, 10, 40, 50), BLUE_BOX)
    assert studio.get_marks(0) == ([("accepted", BLUE_BOX), ("example", (11, 10, 40, 50))], True)


@pytest.mark.parametrize("edited_index", [0, 1])
def test_identical_files_share_added_and_deleted_labels(studio, tmp_path, edited_index):
    shutil.copyfile(tmp_path / "photos/00.png", tmp_path / "photos/01.png")
    studio.session.label_synchronizer.attach_run(tmp_path / "out")
    studio.set_marks(edited_index, ("example", BRIGHT_RED_BOX), done=True)
    assert studio.get_marks(1 - edited_index) == ([("accepted", BRIGHT_RED_BOX)], True)
    studio.set_marks(edited_index)
    assert studio.send_operations().json()["project"]["annotations"] == {}
    assert read_store(tmp_path / "out") == {}


def test_unreadable_annotated_image_does_not_block_other_labels(studio, tmp_path):
    studio.set_marks(0, done=True)
    studio.set_marks(1, done=True)
    (tmp_path / "photos/00.png").write_text("truncated")
    studio.session.label_synchronizer.attach_run(tmp_path / "out")
    assert read_store(tmp_path / "out") == {"01.png": []}


def test_corrupt_store_is_reported_and_edit_is_saved(studio, tmp_path):
    studio.session.label_synchronizer.attach_run(tmp_path / "out")
    studio.set_marks(0, done=True)
    LabelStore(tmp_path / "out").path.write_text("{")
    studio.set_marks(1, ("example", BRIGHT_RED_BOX))
    assert "is corrupt" in studio.send_operations().json()["store_error"]
    assert studio.get_marks(1) == ([("example", BRIGHT_RED_BOX)], False)


def test_stopped_run_keeps_exports_and_finished_run_updates_unticked_ones(studio, tmp_path):
    def read_exports():
        paths = [tmp_path / "out/coco.json", *(tmp_path / "out/yolo").rglob("*.txt")]
        return {path: path.read_text() for path in paths}

    studio.set_marks(0, ("example", BRIGHT_RED_BOX))
    studio.run_job("run", path=str(tmp_path / "out"), formats=["coco", "yolo", "voc"])
    first_exports = read_exports()
    studio.set_marks(0, ("example", BLUE_BOX))
    studio.detect_image(0)
    studio.detector.unpaused.clear()
    studio.http.post("/api/run", json={"path": str(tmp_path / "out"), "formats": ["coco"]})
    studio.http.post("/api/cancel")
    studio.detector.unpaused.set()
    assert studio.wait_for_job()["state"] == "cancelled"
    assert read_exports() == first_exports

    next((tmp_path / "out/voc").rglob("*.xml")).write_text("<annotation/>")
    notes = studio.run_job("run", path=str(tmp_path / "out"), formats=["coco"])["notes"]
    assert "voc is outdated: it has been edited, so it was not updated." in notes
    changed_paths = [path for path, text in read_exports().items() if text != first_exports[path]]
    assert len(changed_paths) == 1 + IMAGE_COUNT
