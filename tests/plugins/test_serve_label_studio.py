"""The Label Studio back end, against a mock. test_label_studio_server.py runs it against the real server."""

import base64
from contextlib import contextmanager

import pytest
from fake_detector import BLUE_BOX, BRIGHT_RED_BOX, DARK_RED_BOX, SHAPES, FakeDetector, write_image
from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from servers import run_app, run_server

from petdino_core.labelling import Box, make_label_studio_region
from petdino_serve.label_studio import predictions
from petdino_serve.label_studio.client import LabelStudioClient

PERSONAL_TOKEN = "header.refresh.signature"
INTERFACE = """<View>
  <Image name="photo" value="$url"/>
  <RectangleLabels name="prompt" toName="photo" smartOnly="true"><Label value="Jar"/></RectangleLabels>
  <RectangleLabels name="objects" toName="photo">
    <Label value="Jar"/><Label value="Mug" alias="m" predicted_values="beaker, cup"/>
  </RectangleLabels>
</View>"""
BANK_BOXES = [("Jar", BRIGHT_RED_BOX), ("Jar", DARK_RED_BOX), ("m", BLUE_BOX)]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    write_image(directory / "a.png")
    write_image(directory / "rotated.png", is_rotated=True)
    write_image(directory / "empty.png", shapes=[])
    write_image(directory / "three.png", shapes=[*SHAPES, ("#ff0000", (10, 70, 40, 110))])
    (directory / "large.png").write_bytes((directory / "a.png").read_bytes().ljust(1_000_001))
    return directory


@pytest.fixture(scope="module")
def other_server():
    """Yield the URL of a server on another port, and the list of the requests that it receives."""
    app = FastAPI()
    requests = []

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    def record_request(request: Request):
        requests.append(request)

    with run_app(app) as url:
        yield url, requests


@pytest.fixture(scope="module")
def label_studio_url(image_directory):
    app = FastAPI()

    @app.post("/api/token/refresh/")
    def refresh_token(body: dict):
        return {"access": "access"} if body == {"refresh": PERSONAL_TOKEN} else Response(status_code=401)

    @app.get("/data/upload/{name}")
    def get_image(name, request: Request):
        if request.headers.get("Authorization") not in ("Bearer access", "Token legacy"):
            return Response(status_code=401)
        path = image_directory / name
        return Response(path.read_bytes()) if path.exists() else Response(status_code=404)

    @app.get("/tasks/1/resolve/")
    def resolve_uri(fileuri):
        return RedirectResponse(base64.urlsafe_b64decode(fileuri).decode().replace("s3://bucket", "/data/upload"))

    @app.get("/redirect")
    def redirect_request(to):
        return RedirectResponse(to)

    with run_app(app) as url:
        yield url


@pytest.fixture(scope="module")
def run_backend(image_directory, label_studio_url):
    @contextmanager
    def run_backend(api_key=PERSONAL_TOKEN, has_bank=True, **options):
        detector = FakeDetector()
        boxes = {"jar": BRIGHT_RED_BOX, "cup": BLUE_BOX}
        prompts = detector.prepare(boxes=boxes, example=image_directory / "a.png") if has_bank else None
        label_studio = LabelStudioClient(label_studio_url, api_key)
        with run_server(detector, prompts, label_studio=label_studio, max_megabytes=1, **options) as client:
            yield client

    return run_backend


@pytest.fixture(scope="module")
def backend(run_backend):
    with run_backend(max_queue=2) as client:
        yield client


def request_predictions(backend, *locations, interface=INTERFACE, regions=None):
    tasks = [{"id": task_id, "data": {"url": location}} for task_id, location in enumerate(locations, 1)]
    params = {"context": None if regions is None else {"result": regions}}
    return backend.post("/predict", json={"tasks": tasks, "label_config": interface, "params": params})


def get_version(backend, interface=INTERFACE):
    return backend.post("/setup", json={"schema": interface}).json()["model_version"]


def get_boxes(prediction):
    boxes = []
    for region in prediction["result"]:
        assert (region["original_width"], region["original_height"]) == (160, 120)
        x, y, width, height = (region["value"][key] for key in ("x", "y", "width", "height"))
        corners = x * 1.6, y * 1.2, (x + width) * 1.6, (y + height) * 1.2
        boxes.append((*region["value"]["rectanglelabels"], tuple(round(value, 2) for value in corners)))
    return sorted(boxes)


def test_each_task_gets_its_prediction_or_none(backend, label_studio_url, caplog):
    names = "rotated.png", "missing.png", "large.png", "empty.png"
    locations = (
        "s3://bucket/a.png",
        f"{label_studio_url}/data/upload/a.png",
        *(f"/data/upload/{x}" for x in names),
        None,
    )
    *found, missing, large, empty, invalid = request_predictions(backend, *locations).json()["results"]
    assert list(map(get_boxes, found)) == [BANK_BOXES] * 3
    assert {(region["from_name"], region["to_name"]) for region in found[0]["result"]} == {("objects", "photo")}
    assert empty == {"result": [], "score": 0, "model_version": get_version(backend)}
    assert missing == large == invalid == []
    assert "task 4: Label Studio answered 404" in caplog.text and "--max-megabytes" in caplog.text
    assert backend.post("/webhook", json={}).status_code == 200


def test_slow_request_gets_the_response_that_makes_label_studio_send_tasks_singly(backend, monkeypatch):
    monkeypatch.setattr(predictions, "BATCH_TIMEOUT", 0)
    assert request_predictions(backend, *["/data/upload/a.png"] * 3).json() == {"results": [[]]}
    assert get_boxes(request_predictions(backend, "/data/upload/a.png").json()["results"][0]) == BANK_BOXES


def test_drawn_box_is_returned_with_the_like_objects_that_have_no_region(backend):
    drawn = make_label_studio_region(Box("Jar", BRIGHT_RED_BOX), "drawn", (160, 120)) | {"origin": "manual"}
    accepted = make_label_studio_region(Box("Jar", (10, 70, 40, 110)), "old", (160, 120)) | {"origin": "prediction"}
    (prediction,) = request_predictions(backend, "/data/upload/three.png", regions=[accepted, drawn]).json()["results"]
    assert get_boxes(prediction) == [("Jar", BRIGHT_RED_BOX), ("Jar", DARK_RED_BOX)]
    assert prediction["result"][0] == drawn and prediction["result"][1]["origin"] == "prediction"
    (prediction,) = request_predictions(backend, "/data/upload/rotated.png", regions=[drawn]).json()["results"]
    assert get_boxes(prediction) == [("Jar", BRIGHT_RED_BOX), ("Jar", DARK_RED_BOX)]


@pytest.mark.parametrize("regions", [[], [{"value": {"x": 5, "y": 5, "width": 1, "keypointlabels": ["Jar"]}}]])
def test_interactive_request_without_a_box_suggests_nothing(backend, regions):
    assert request_predictions(backend, "/data/upload/a.png", regions=regions).json()["results"][0]["result"] == []


@pytest.mark.parametrize("value", [None, {"x": "a", "height": 1}, {"x": 1, "y": 1, "height": 1}])
def test_malformed_region_is_rejected(backend, value):
    response = request_predictions(backend, "/data/upload/a.png", regions=[{"value": value}])
    assert response.status_code == 400 and "params.context.result" in response.text


def test_other_origins_receive_no_request(run_backend, other_server, monkeypatch):
    other_url, requests = other_server
    for name in "HTTP_PROXY", "http_proxy":
        monkeypatch.setenv(name, other_url)
    for name in "NO_PROXY", "no_proxy":
        monkeypatch.setenv(name, "")
    with run_backend() as backend:
        assert request_predictions(backend, "/data/upload/a.png").status_code == 200
        for location in f"{other_url}/a.png", other_url.removeprefix("http:"), f"/redirect?to={other_url}/a.png":
            response = request_predictions(backend, location)
            assert response.status_code == 403 and "downloads only from" in response.text
    assert not requests


def test_local_file_is_not_read(backend, image_directory):
    path = image_directory / "a.png"
    assert request_predictions(backend, str(path)).status_code == 502
    assert request_predictions(backend, path.as_uri()).status_code in (403, 502)


@pytest.mark.parametrize(("api_key", "status"), [("legacy", 200), ("incorrect", 502), ("an.incorrect.jwt", 502)])
def test_legacy_key_works_and_an_incorrect_key_is_named(run_backend, api_key, status):
    with run_backend(api_key) as backend:
        response = request_predictions(backend, "/data/upload/a.png")
    assert response.status_code == status and ("LABEL_STUDIO_API_KEY" in response.text) == (status == 502)


def test_model_version_changes_only_with_what_affects_predictions(backend, run_backend, caplog):
    with run_backend() as restarted, run_backend(thresholds={"jar": 0.9}) as stricter:
        assert get_version(backend) == get_version(restarted) != get_version(stricter)
    assert get_version(backend) != get_version(backend, INTERFACE.replace("beaker, cup", ""))
    assert "no predictions of: cup." in caplog.text


def test_server_without_prompts_detects_the_labels_by_name(run_backend):
    interface = INTERFACE.replace("Jar", "red").replace("Mug", "blue")
    with run_backend(has_bank=False) as backend:
        (prediction,) = request_predictions(backend, "/data/upload/a.png", interface=interface).json()["results"]
        assert "POST /predict" in backend.get("/docs").text
    assert get_boxes(prediction) == [("m", BLUE_BOX), ("red", BRIGHT_RED_BOX), ("red", DARK_RED_BOX)]


@pytest.mark.parametrize(("interface", "message"), [("<View", "not valid XML"), ("<View/>", "<RectangleLabels>")])
def test_setup_rejects_an_unusable_interface(backend, interface, message):
    response = backend.post("/setup", json={"schema": interface})
    assert response.status_code == 400 and message in response.json()["detail"]


def test_oversized_json_is_rejected(backend):
    assert backend.post("/predict", json={"tasks": [], "label_config": " " * 16_000_001}).status_code == 413


def test_server_without_the_option_names_it(caplog):
    with run_server(FakeDetector()) as client:
        assert client.post("/setup", json={"schema": INTERFACE}).status_code == 400
    assert "--label-studio URL" in caplog.text
