"""`petdino serve`: detection, batching, limits and access, over loopback sockets."""

import json
import random
import re
import signal
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from io import BytesIO

import numpy as np
import pytest
import tifffile
from fake_detector import BLUE_BOX, BRIGHT_RED_BOX, DARK_RED_BOX, FakeDetector, write_image
from PIL import Image
from servers import make_client, run_server, start_server_process, wait_until
from serving_load import Case, check_responses, make_invalid_cases, make_png_header, run_load

import petdino_core
from petdino_core.labelling import make_records

TOKEN = "0123456789abcdef"


class BlockingDetector(FakeDetector):
    """Records its batch sizes, and blocks in each batch until `is_released` is set."""

    max_batch_size = 4

    def __init__(self):
        super().__init__()
        self.batch_sizes = []
        self.is_released = threading.Event()

    def encode_batch(self, inputs, prompt_kinds):
        self.batch_sizes.append(len(inputs))
        assert self.is_released.wait(60)
        if any(image.width == 13 for image in inputs):
            raise ZeroDivisionError
        return super().encode_batch(inputs, prompt_kinds)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return write_image(tmp_path_factory.mktemp("images") / "a.png").read_bytes()


@pytest.fixture(scope="module")
def detector():
    return FakeDetector()


@pytest.fixture(scope="module")
def client(detector, image):
    prompts = detector.prepare(boxes={"jar": BRIGHT_RED_BOX, "cup": BLUE_BOX}, example=image)
    with run_server(detector, prompts, max_megabytes=1, max_megapixels=1, max_tiles=9) as client:
        yield client


def get_boxes(response):
    assert response.status_code == 200, response.text
    return sorted((row["label"], tuple(row["box"])) for row in response.json()["detections"])


def get_queue_length(client):
    return client.get("/health").json()["queue_length"]


def encode_image(image, image_format):
    image.save(buffer := BytesIO(), image_format)
    return buffer.getvalue()


def open_request(client, content, declared_length=None):
    """Return a connection that has sent `content`, and has not read the response."""
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.request("POST", "/detect", content, {"Content-Length": declared_length or len(content)})
    return closing(connection)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", [("cup", BLUE_BOX), ("jar", BRIGHT_RED_BOX), ("jar", DARK_RED_BOX)]),
        ("tile=100", [("cup", BLUE_BOX), ("jar", BRIGHT_RED_BOX), ("jar", DARK_RED_BOX)]),
        ("threshold=0.9", [("cup", BLUE_BOX), ("jar", BRIGHT_RED_BOX)]),
        ("threshold=1&threshold=jar=0.5", [("jar", BRIGHT_RED_BOX), ("jar", DARK_RED_BOX)]),
        ("not=60,20,90,60", [("cup", BLUE_BOX), ("jar", BRIGHT_RED_BOX)]),
        ("text=blue", [("blue", BLUE_BOX)]),
        ("box=caf%C3%A9=10,10,40,50", [("café", BRIGHT_RED_BOX), ("café", DARK_RED_BOX)]),
        ("box=lid=10,10,40,50&not=60,20,90,60&text=blue", [("blue", BLUE_BOX), ("lid", BRIGHT_RED_BOX)]),
    ],
)
def test_request_selects_prompts_and_thresholds(client, image, query, expected):
    assert get_boxes(client.post(f"/detect?{query}", content=image)) == expected


def test_coordinates_are_those_of_the_upright_image(client, tmp_path):
    content = write_image(tmp_path / "a.jpg", is_rotated=True).read_bytes()
    response = client.post("/detect?box=cup=110,70,150,100", content=content)
    assert get_boxes(response) == [("cup", BLUE_BOX)]
    assert (response.json()["width"], response.json()["height"]) == (160, 120)


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000", "PPM"])
def test_documented_formats_are_accepted(client, image_format):
    response = client.post("/detect", content=encode_image(Image.new("RGB", (32, 16), "blue"), image_format))
    assert get_boxes(response) == [("cup", (0, 0, 32, 16))]


def test_further_boxes_on_an_image_reuse_its_encoding(client, detector, tmp_path):
    content = write_image(tmp_path / "a.png", size=(161, 120)).read_bytes()
    encoding_count = detector.encodings
    assert len(get_boxes(client.post("/detect?box=a=10,10,40,50", content=content))) == 2
    assert len(get_boxes(client.post("/detect?box=b=110,70,150,100", content=content))) == 1
    assert detector.encodings == encoding_count + 1
    assert len(get_boxes(client.post("/detect?box=b=110,70,150,100&tile=100", content=content))) == 1


@pytest.mark.parametrize(
    ("query", "status", "message"),
    [
        ("treshold=0.5", 400, "query.treshold"),
        ("threshold=2", 400, "from 0 to 1"),
        ("threshold=lid=0.5", 400, "'lid'"),
        ("tile=x", 400, "query.tile is 'x'"),
        ("tile=10", 400, "too small"),
        ("tile=2000", 413, "--max-megapixels"),
        ("text=", 400, "blank"),
        ("text=a&text=a", 400, "given twice"),
        ("text=a&not=1,1,9,9", 400, "not this"),
        ("box=1,2,3,4", 400, "needs a name"),
        ("box=a=nan,2,3,4", 400, "other than a number"),
        ("box=a=500,500,600,600", 400, "outside its image"),
        pytest.param("&".join(f"text={index}" for index in range(257)), 413, "256 names", id="names"),
        pytest.param("&".join(["box=a=1,1,9,9"] * 101), 413, "100 boxes", id="boxes"),
        pytest.param("text=" + "a" * 101, 413, "100 characters", id="name length"),
    ],
)
def test_invalid_parameters_are_rejected_without_running_the_model(client, detector, image, query, status, message):
    encoding_count = detector.encodings
    response = client.post(f"/detect?{query}", content=image)
    assert response.status_code == status and message in response.json()["detail"]
    assert detector.encodings == encoding_count


def test_invalid_images_are_rejected_without_running_the_model(client, detector):
    large_image = encode_image(Image.new("1", (1000, 1000)), "PNG")
    bands = np.zeros((300, 300, 200), np.uint8)
    tifffile.imwrite(tiff := BytesIO(), bands, photometric="minisblack", planarconfig="contig", compression="zlib")
    encoding_count = detector.encodings
    for query, content, status, message in [
        ("", b"", 415, "not a JPEG"),
        ("", b"%!PS-Adobe-3.0 EPSF-3.0\n", 415, "not a JPEG"),
        ("", make_png_header(1001, 1000), 413, "1001x1000"),
        ("", make_png_header(10**5, 10**5), 413, "megapixels"),
        ("", make_png_header(100, 100), 400, "Cannot read the image"),
        ("", tiff.getvalue(), 413, "all bands"),
        ("", iter([b"\xff\xd8" * 300_000] * 2), 413, "--max-megabytes"),  # Chunked, with no declared length.
        ("tile=64", large_image, 413, "--max-tiles"),
        ("box=a=1,1,9,9", large_image, 413, "in tiles of 192"),
    ]:
        response = client.post(f"/detect?{query}", content=content)
        assert response.status_code == status and message in response.json()["detail"], response.text
        assert tempfile.gettempdir() not in response.text
    assert detector.encodings == encoding_count


def test_oversized_body_is_rejected_before_it_is_sent(client):
    with open_request(client, b"", declared_length=10**9) as connection:
        assert connection.getresponse().status == 413


def test_client_that_sends_its_whole_body_first_receives_the_rejection(client):
    with closing(HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)) as connection:
        connection.request("POST", "/detect", bytes(20_000_000), {"Connection": "close"})  # As urllib does.
        assert connection.getresponse().status == 413


def test_stalled_upload_times_out_and_frees_its_slot(detector):
    with run_server(detector, detector.prepare(["red"]), transfer_timeout=0.05) as client:
        with open_request(client, b"\xff\xd8", declared_length=1000) as connection:
            assert connection.getresponse().status == 408
        assert get_queue_length(client) == 0


def test_server_thresholds_apply_unless_the_request_overrides_them(detector, image):
    with run_server(detector, thresholds={"": 0.9, "blue": 1}) as client:
        assert "No prompt" in client.post("/detect", content=image).json()["detail"]
        assert get_boxes(client.post("/detect?text=red&text=blue", content=image)) == [("red", BRIGHT_RED_BOX)]
        assert len(get_boxes(client.post("/detect?text=red&text=blue&threshold=0.5", content=image))) == 3


def test_waiting_requests_share_batches_and_a_full_queue_rejects(image):
    detector = BlockingDetector()
    with run_server(detector, detector.prepare(["blue"]), max_queue=9) as client, ThreadPoolExecutor(9) as pool:
        responses = [pool.submit(client.post, "/detect", content=image)]
        wait_until(lambda: detector.batch_sizes == [1])  # A lone request starts with a partial batch.
        responses += [pool.submit(client.post, "/detect", content=image) for _ in range(8)]
        wait_until(lambda: client.scheduler_queue.qsize() == 8)
        rejection = client.post("/detect", content=image)
        detector.is_released.set()
        assert [get_boxes(response.result()) for response in responses] == [[("blue", BLUE_BOX)]] * 9
    assert (rejection.status_code, rejection.headers["Retry-After"]) == (503, "1")
    assert detector.batch_sizes == [1, 4, 4]


def test_failure_or_disconnection_affects_only_its_own_request(image):
    detector = BlockingDetector()
    failing_image = encode_image(Image.new("RGB", (13, 13)), "PNG")
    with run_server(detector, detector.prepare(["blue"])) as client, ThreadPoolExecutor(4) as pool:
        responses = [pool.submit(client.post, "/detect", content=image)]
        wait_until(lambda: detector.batch_sizes == [1])
        with open_request(client, image):
            wait_until(lambda: client.scheduler_queue.qsize() == 1)
        wait_until(lambda: get_queue_length(client) == 1)
        for path, content in ("/detect", image), ("/detect", failing_image), ("/detect?text=red", image):
            responses.append(pool.submit(client.post, path, content=content))
        wait_until(lambda: client.scheduler_queue.qsize() == 4)
        detector.is_released.set()
        assert [response.result().status_code for response in responses] == [200, 200, 500, 200]
        assert get_boxes(responses[3].result()) == [("red", BRIGHT_RED_BOX), ("red", DARK_RED_BOX)]
    assert detector.encodings == 3


def test_32_clients_each_get_their_own_result_or_rejection(tmp_path, monkeypatch):
    detector = FakeDetector()
    detector.max_batch_size = 4
    detector.get_batch_key = lambda size_wh: size_wh
    cases = []
    for index in range(48):
        box = (index, 5, index + 20, 40)
        path = write_image(tmp_path / f"{index}.png", [("blue", box)], size=(80 + index % 3, 50))
        detections = [{"label": "blue", "score": 0.99, "box": list(box)}]
        expected = {"width": 80 + index % 3, "height": 50, "detections": detections}
        cases.append(Case(path.name, path.read_bytes(), 200, expected))
    cases += 4 * make_invalid_cases(cases[0].content, max_megabytes=1)
    random.Random(0).shuffle(cases)
    (spool_directory := tmp_path / "spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spool_directory))
    with run_server(detector, detector.prepare(["blue"]), max_megabytes=1) as client:
        result = run_load(client.base_url, cases, client_count=32)
        assert get_queue_length(client) == 0
    check_responses(result)
    assert len(result.responses) == 64 and not list(spool_directory.iterdir())


@pytest.mark.parametrize(
    "headers",
    [{"Host": "example.test"}, {"Origin": "http://example.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}],
    ids=str,
)
def test_other_origins_and_rebound_names_are_rejected(client, image, headers):
    assert client.post("/detect", content=image, headers=headers).status_code == 403
    assert client.get("/model", headers=headers).status_code == 403


def test_token_is_required_except_for_health_and_docs(detector, image):
    with run_server(detector, detector.prepare(["red"]), token=TOKEN) as client:
        for authorization in "", "Bearer", f"Bearer {TOKEN}0", f"Token {TOKEN}", "Basic ?", "Bearer é".encode():
            assert client.post("/detect", content=image, headers={"Authorization": authorization}).status_code == 401
        for path in "/model", "/predict", "/setup", "/health/../model", "/docs/":
            assert client.get(path).status_code == 401
        assert [client.get(path).status_code for path in ("/health", "/docs", "/openapi.json")] == [200] * 3
        assert client.post("/detect", content=image, auth=("anyone", TOKEN)).status_code == 200
        headers = {"Authorization": f"Bearer {TOKEN}", "Host": "example.test"}
        assert client.post("/detect", content=image, headers=headers).status_code == 200
        assert client.get("/model", headers=headers | {"Origin": "http://other.test"}).status_code == 403


def test_reference_page_covers_the_api_and_loads_only_its_own_script(client):
    page = client.get("/docs", headers={"Sec-Fetch-Site": "cross-site"}).text
    assert re.findall(r"<h2>([A-Z]+ .*)</h2>", page) == ["POST /detect", "GET /model", "GET /health"]
    parameters = client.get("/openapi.json").json()["paths"]["/detect"]["post"]["parameters"]
    assert [parameter["name"] for parameter in parameters] == ["text", "box", "not", "threshold", "tile"]
    assert all(f"<code>{parameter['name']}</code>" in page for parameter in parameters)
    assert re.findall(r'(?:src|href)="(.*?)"', page) == ["data:,", "docs.js", "openapi.json"]
    assert client.get("/docs.js").status_code == 200


def test_command_serves_the_detections_of_detect(petdino, tiny_model, tmp_path):
    path = write_image(tmp_path / "a.png")
    detector = petdino_core.load(tiny_model)
    detector.prepare(boxes={"jar": BRIGHT_RED_BOX}, example=path).bank.save(bank := tmp_path / "bank.safetensors")
    options = "--bank", bank, "--threshold", 0.001
    expected = json.loads(petdino("detect", path, "--out", "-", *options).stdout)
    with start_server_process(*options, PETDINO_TOKEN=TOKEN) as (process, url), make_client(url) as client:
        assert client.get("/model").status_code == 401
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        assert client.get("/model").json()["thresholds"] == {"jar": 0.001}
        assert {"image": "a.png"} | client.post("/detect", content=path.read_bytes()).json() == expected
        response = client.post("/detect?box=cup=110,70,150,100", content=path.read_bytes())
        assert response.json()["detections"] == make_records(detector.detect(path, {"cup": BLUE_BOX}, 0.001))
        assert "cannot tokenize" in client.post("/detect?text=%E2%98%83", content=path.read_bytes()).json()["detail"]
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert expected["detections"]


@pytest.mark.parametrize(
    ("options", "environment", "message"),
    [
        (["--host", "::1"], {}, "--host ::1 needs a token"),
        ([], {"PETDINO_TOKEN": "short"}, "too short"),
        (["--label-studio", "http://127.0.0.1"], {}, "LABEL_STUDIO_API_KEY"),
        (["--label-studio", "localhost"], {"LABEL_STUDIO_API_KEY": "key"}, "not a server's URL"),
        (["--tile", 100], {}, "--tile 100 applies to"),
        (["--text", "cat", "--threshold", "dog=0.5"], {}, "'dog'"),
    ],
)
def test_command_rejects_invalid_settings(petdino, tiny_model, monkeypatch, options, environment, message):
    for name in "PETDINO_TOKEN", "LABEL_STUDIO_API_KEY":
        monkeypatch.setenv(name, environment.get(name, ""))
    assert message in petdino("serve", "--model", tiny_model, "--port", 0, *options, status=2).stderr


def test_command_reports_a_port_in_use(petdino):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "is in use" in petdino("serve", "--port", listener.getsockname()[1], status=1).stderr
