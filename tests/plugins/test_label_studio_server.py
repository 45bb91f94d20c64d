"""The export and the back end against a real Label Studio, whose executable LABEL_STUDIO_EXECUTABLE names."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from label_studio_server import open_page, start_label_studio
from PIL import Image
from servers import start_server_process
from studio_page import launch_chromium

import petdino_core
from petdino_core.structures import compute_iou

pytestmark = pytest.mark.label_studio

ROOT = Path(__file__).parents[2]
IMAGE_SIZE = (384, 303)
COIN_BOX = (181, 101, 229, 147)
COIN_COUNT = 24
ROTATED_NAME = "rotated photo é.jpg"
TOKEN = "0123456789abcdef"
INTERFACE = """<View>
  <Image name="photo" value="$image"/>
  <RectangleLabels name="objects" toName="photo"><Label value="Coin" background="red"/></RectangleLabels>
</View>"""


@pytest.fixture(scope="module")
def job_directory(petdino, tmp_path_factory):
    """Holds photos/, a bank, and the run found/ with its Label Studio export."""
    directory = tmp_path_factory.mktemp("job")
    (photos := directory / "photos").mkdir()
    upright_path = shutil.copy(ROOT / "examples/images/coins.png", photos)
    rotated = Image.open(upright_path).convert("RGB").transpose(Image.Transpose.ROTATE_90)
    rotated.getexif()[0x0112] = 6
    rotated.save(photos / ROTATED_NAME, exif=rotated.getexif(), quality=95)
    bank = petdino_core.load("lite").prepare(boxes={"coin": COIN_BOX}, example=upright_path).bank
    bank.save(bank_path := directory / "bank.safetensors")
    petdino("detect", photos, "--bank", bank_path, "--out", directory / "found", "--format", "label-studio")
    return directory


@pytest.fixture(scope="module")
def expected_boxes(job_directory):
    records = map(json.loads, (job_directory / "found/detections.jsonl").read_text().splitlines())
    return {record["image"]: np.array([row["box"] for row in record["detections"]]) for record in records}


@pytest.fixture(scope="module")
def label_studio(job_directory, tmp_path_factory):
    executable = Path(os.environ["LABEL_STUDIO_EXECUTABLE"]).absolute()
    with start_label_studio(executable, tmp_path_factory.mktemp("label-studio"), job_directory) as client:
        yield client


@pytest.fixture(scope="module")
def backend_url(label_studio, job_directory):
    api_key = call_api(label_studio, "POST", "token/")["token"]
    options = "--bank", job_directory / "bank.safetensors", "--label-studio", label_studio.base_url
    with start_server_process(*options, LABEL_STUDIO_API_KEY=api_key, PETDINO_TOKEN=TOKEN) as (_, url):
        yield url


def call_api(client, method, path, **options):
    response = client.request(method, f"/api/{path}", **options)
    assert response.is_success, response.text
    return response.json()


def create_project(client, interface, **settings):
    return call_api(client, "POST", "projects/", json={"title": "Coins", "label_config": interface, **settings})["id"]


def connect_backend(client, project_id, url):
    credentials = {"auth_method": "BASIC_AUTH", "basic_auth_user": "petdino", "basic_auth_pass": TOKEN}
    settings = {"project": project_id, "title": "petdino", "url": url, "is_interactive": True, **credentials}
    backend = call_api(client, "POST", "ml/", json=settings)
    assert backend["readable_state"] == "Connected"
    return backend


def upload_image(client, project_id, path):
    call_api(client, "POST", f"projects/{project_id}/import", files={"file": (path.name, path.read_bytes())})


def add_local_storage(client, project_id, directory):
    settings = {"project": project_id, "path": str(directory), "use_blob_urls": True}
    return call_api(client, "POST", "storages/localfiles/", json=settings)["id"]


def list_tasks(client, project_id):
    tasks = call_api(client, "GET", "tasks/", params={"project": project_id, "fields": "all"})["tasks"]
    return sorted(tasks, key=lambda task: task["id"])


def get_boxes(regions):
    assert {(region["original_width"], region["original_height"]) for region in regions} == {IMAGE_SIZE}
    boxes = np.array([[region["value"][key] for key in ("x", "y", "width", "height")] for region in regions])
    boxes[:, 2:] += boxes[:, :2]
    return boxes * np.tile(IMAGE_SIZE, 2) / 100


def test_export_imports_and_label_studios_export_reads_back(label_studio, job_directory, expected_boxes):
    export_directory = job_directory / "found/label-studio"
    project_id = create_project(label_studio, (export_directory / "config.xml").read_text())
    add_local_storage(label_studio, project_id, job_directory / "photos")
    upload_image(label_studio, project_id, export_directory / "tasks.json")
    for task, (name, boxes) in zip(list_tasks(label_studio, project_id), expected_boxes.items(), strict=True):
        assert label_studio.get(task["data"]["image"]).content == (job_directory / "photos" / name).read_bytes()
        (prediction,) = task["predictions"]
        np.testing.assert_allclose(get_boxes(prediction["result"]), boxes, atol=0.01)
        call_api(label_studio, "POST", f"tasks/{task['id']}/annotations/", json={"result": prediction["result"][1:]})

    for export_type in "JSON", "JSON_MIN":
        response = label_studio.get(f"/api/projects/{project_id}/export", params={"exportType": export_type})
        (path := job_directory / f"{export_type}.json").write_bytes(response.raise_for_status().content)
        dataset = petdino_core.open_dataset(path)
        assert list(dataset.class_names) == ["coin"] and len(dataset) == 2
        for sample in dataset:
            np.testing.assert_allclose(sample.annotations().boxes, expected_boxes[sample.path.name][1:], atol=0.01)


def test_backend_pre_annotates_uploaded_and_local_files(label_studio, backend_url, job_directory, expected_boxes):
    project_id = create_project(label_studio, INTERFACE)
    for name in expected_boxes:
        upload_image(label_studio, project_id, job_directory / "photos" / name)
    storage_id = add_local_storage(label_studio, project_id, job_directory / "photos")
    call_api(label_studio, "POST", f"storages/localfiles/{storage_id}/sync")
    call_api(label_studio, "POST", f"projects/{project_id}/import", json=[{"image": "/data/upload/0/missing.png"}])
    backend = connect_backend(label_studio, project_id, backend_url)
    parameters = {"id": "retrieve_tasks_predictions", "project": project_id}
    for _ in range(2):  # The second call must add nothing.
        call_api(label_studio, "POST", "dm/actions/", params=parameters, json={"selectedItems": {"all": True}})
    *tasks, missing_task = list_tasks(label_studio, project_id)
    for task, boxes in zip(tasks, 2 * list(expected_boxes.values()), strict=True):
        (prediction,) = task["predictions"]
        assert prediction["model_version"] == backend["model_version"]
        np.testing.assert_allclose(get_boxes(prediction["result"]), boxes, atol=0.02)
    assert missing_task["predictions"] == []


def test_drawn_box_becomes_a_region_for_each_coin(label_studio, backend_url, job_directory, expected_boxes):
    project_id = create_project(label_studio, INTERFACE)
    upload_image(label_studio, project_id, job_directory / "photos" / ROTATED_NAME)
    connect_backend(label_studio, project_id, backend_url)
    call_api(label_studio, "PATCH", f"projects/{project_id}/", json={"show_collab_predictions": False})
    (task,) = list_tasks(label_studio, project_id)

    with launch_chromium() as browser, open_page(browser, label_studio) as page:
        page.goto(f"/projects/{project_id}/data?task={task['id']}")
        page.get_by_text("Auto-Annotation").click()
        page.get_by_text("Auto-Accept Suggestions").click()
        page.locator(".lsf-tool_smart").first.click()
        page.locator(".lsf-label", has_text="Coin").click()
        bounds = page.locator(".konvajs-content").bounding_box()
        x1, y1, x2, y2 = np.array(COIN_BOX) * bounds["width"] / IMAGE_SIZE[0] + [bounds["x"], bounds["y"]] * 2
        page.mouse.move(x1, y1)
        page.mouse.down()
        page.mouse.move(x2, y2, steps=4)
        with page.expect_response("**/interactive-annotating*") as response:
            page.mouse.up()
        (drawn_region,) = response.value.request.post_data_json["context"]["result"]
        assert "errors" not in response.value.json()
        page.wait_for_function("() => Htx.annotationStore.selected.regions.length > 1")
        page.screenshot(path=ROOT / "out/label-studio.png")
        with page.expect_response("**/annotations*"):
            page.get_by_role("button", name="Submit").click()

    (annotation,) = call_api(label_studio, "GET", f"tasks/{task['id']}/annotations/")
    boxes = get_boxes(annotation["result"])
    ious = compute_iou(torch.tensor(boxes)[:, None], torch.tensor(expected_boxes[ROTATED_NAME]))
    assert len(boxes) == COIN_COUNT and (ious.amax(0) > 0.7).all()
    assert [region for region in annotation["result"] if region["origin"] == "manual"] == [drawn_region]
