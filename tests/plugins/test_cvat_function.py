"""The CVAT function, run by cvat-sdk's own driver against a mock of CVAT's REST API."""

import zipfile
from io import BytesIO

import cvat_sdk
import pytest
from cvat_sdk.auto_annotation import BadFunctionError, annotate_task
from fake_detector import BLUE_BOX, BRIGHT_RED_BOX, write_image
from fastapi import FastAPI, Response
from servers import run_app

import petdino_core
import petdino_cvat
from petdino_core import Example, Mark
from petdino_core.errors import UsageError

LABEL_IDS = {"cup": 31, "unused": 32, "jar": 33, "cat": 34}


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    return [write_image(directory / "a.png"), write_image(directory / "b.jpg", size=(200, 130))]


@pytest.fixture(scope="module")
def bank_path(tiny_model, image_paths):
    """Its class "lid" has no example, and so needs no label in CVAT."""
    example = Example(image_paths[0], [Mark("jar", BRIGHT_RED_BOX), Mark("cup", BLUE_BOX)])
    bank = petdino_core.load(tiny_model).make_bank([example], ["lid", "jar", "cup"])
    bank.with_thresholds({"jar": 0, "cup": 0}).save(path := image_paths[0].with_name("bank.safetensors"))
    return path


@pytest.fixture(scope="module")
def run_driver(image_paths, tmp_path_factory):
    """A function that annotates the mock's task, and returns the shapes that the driver uploads."""
    app = FastAPI()
    uploads = []

    @app.get("/api/tasks/1")
    def get_task():
        chunking = {"size": len(image_paths), "data_chunk_size": 10, "data_original_chunk_type": "imageset"}
        return {
            "id": 1,
            "organization": None,
            "organization_id": None,
            "updated_date": "2026-01-01T00:00:00Z",
            "jobs": {"completed": 0, "validation": 0},
            "labels": {},
            **chunking,
        }

    @app.get("/api/labels")
    def list_labels():
        labels = [
            {"id": label_id, "name": name, "type": "any", "attributes": [], "sublabels": []}
            for name, label_id in LABEL_IDS.items()
        ]
        return {"count": len(labels), "next": None, "results": labels}

    @app.get("/api/tasks/1/data/meta")
    def get_metadata():
        frames = [{"name": path.name, "related_files": 0} for path in image_paths]
        return {"chunks_updated_date": "2026-01-01T00:00:00Z", "frames": frames, "deleted_frames": []}

    @app.get("/api/tasks/1/data")
    def get_chunk():
        with zipfile.ZipFile(buffer := BytesIO(), "w") as archive:
            for path in image_paths:
                archive.write(path, path.name)
        return Response(buffer.getvalue(), media_type="application/zip")

    @app.patch("/api/tasks/1/annotations/")
    def create_annotations(body: dict):
        uploads.append(body["shapes"])
        return {}

    config = cvat_sdk.Config(cache_dir=tmp_path_factory.mktemp("cvat-cache"))
    with run_app(app) as url, cvat_sdk.Client(url, config=config, check_server_version=False) as client:

        def run_driver(function, **options):
            annotate_task(client, 1, function, **options)
            return uploads.pop()

        yield run_driver


def test_driver_uploads_the_detections_of_detect(run_driver, tiny_model, bank_path, image_paths):
    detector = petdino_core.load(tiny_model)
    expected = []
    for frame, detections in enumerate(detector.detect(image_paths, bank_path)):
        for name, box, score in zip(detections.names, detections.boxes, detections.scores, strict=True):
            expected.append((frame, LABEL_IDS[name], "rectangle", box.tolist(), score))
    function = petdino_cvat.create(bank=str(bank_path))

    def list_uploaded_rows(**options):
        keys = "frame", "label_id", "type", "points", "score"
        return [tuple(shape[key] for key in keys) for shape in run_driver(function, **options)]

    assert list_uploaded_rows() == expected and {row[0] for row in expected} == {0, 1}
    threshold = float(sorted(row[4] for row in expected)[len(expected) // 2])
    assert list_uploaded_rows(conf_threshold=threshold) == [row for row in expected if row[4] >= threshold]


def test_class_without_a_label_needs_the_drivers_option(run_driver, tiny_model):
    function = petdino_cvat.create(text="cat, dog", model=str(tiny_model))
    with pytest.raises(BadFunctionError, match="'dog' is not in dataset"):
        run_driver(function)
    shapes = run_driver(function, allow_unmatched_labels=True, conf_threshold=0)
    assert {shape["label_id"] for shape in shapes} == {LABEL_IDS["cat"]}


def test_function_needs_a_prompt():
    with pytest.raises(UsageError, match="-p bank=str:FILE"):
        petdino_cvat.create()
