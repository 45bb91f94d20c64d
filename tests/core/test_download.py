"""Model downloads, against a mock Hugging Face Hub on localhost."""

import json
import os
import subprocess
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import synthetic_dataset
import torch
import weights

from petdino_core import hub
from petdino_core.checkpoints import sources
from petdino_core.checkpoints.checkpoint import BERT

COMMIT = "0" * 40
IMAGE = weights.REFERENCE / "images" / "chelsea.png"
DETECT = "detect", IMAGE, "--text", "cat", "--out", "-"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.repositories = {BERT: {"tokenizer.json": hub.download_file(BERT, "tokenizer.json")}}
        self.requests = []
        self.queued_errors = []  # (status, error code) responses, sent before any other
        self.is_mirror = False  # a mirror omits the X-Error-Code header

    def create_response(self, path):
        """Return the status, the headers and the body."""
        self.requests.append(path)
        if self.queued_errors:
            return self.create_error(*self.queued_errors.pop(0))
        if path.startswith("/api/models/"):
            repository = path.removeprefix("/api/models/").split("/tree/")[0]
            filename = None
        else:
            repository, _, revision_and_filename = path[1:].partition("/resolve/")
            filename = revision_and_filename.partition("/")[2]
        files = self.repositories.get(repository)
        if files is None:
            return self.create_error(404, "RepoNotFound")
        if filename is None:
            entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
            return 200, {}, json.dumps(entries).encode()
        if filename not in files:
            return self.create_error(404, "EntryNotFound")
        return 200, {"ETag": f'"{zlib.crc32(filename.encode()):x}"'}, files[filename].read_bytes()

    def create_error(self, status, error_code):
        headers = {"Retry-After": 0}  # shortens the client's backoff
        if error_code and not self.is_mirror:
            headers["X-Error-Code"] = error_code
        return status, headers, b""


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.create_response(self.path)
        self.send_response(status)
        for key, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_petdino(server, tmp_path):
    """Run the command in a subprocess, because huggingface_hub reads HF_ENDPOINT on import."""
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
        "PETDINO_CACHE": str(tmp_path / "cache"),
    }

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "petdino_cli", *arguments]
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.fixture
def hub_id(server, tiny_model):
    """A repository that has a model but no tokenizer."""
    server.repositories["owner/tiny"] = {name: tiny_model / name for name in ("config.json", "model.safetensors")}
    return "owner/tiny"


def assert_detect_error(result, cause):
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert "--model PATH" in line and "--model lite" in line
    assert not result.stdout


@pytest.mark.parametrize("filename", [sources.PUBLISHED_FILE, "pet-dino_swin-t_renamed.pth"])
def test_default_model_is_downloaded_and_converted_once(server, run_petdino, tmp_path, filename):
    torch.save({"state_dict": weights.make_shallow_state_dict()}, tmp_path / "published.pth")
    server.repositories[sources.PUBLISHED_REPOSITORY] = {filename: tmp_path / "published.pth"}
    first = run_petdino(*DETECT)
    assert "Converting" in first.stderr
    assert json.loads(first.stdout)["width"] == 451
    converted_files = {path.name for path in (tmp_path / "cache" / "models" / "swin-t").iterdir()}
    assert converted_files == {"config.json", "model.safetensors", "tokenizer.json"}
    if filename == sources.PUBLISHED_FILE:
        server.requests.clear()
        second = run_petdino(*DETECT)
        assert second.stdout == first.stdout
        assert "Converting" not in second.stderr
        assert not server.requests


@pytest.mark.parametrize("is_mirror", [False, True])
def test_repository_without_tokenizer_is_downloaded_once(server, run_petdino, hub_id, is_mirror):
    server.is_mirror = is_mirror
    first = run_petdino(*DETECT, "--model", hub_id)
    server.requests.clear()
    assert run_petdino(*DETECT, "--model", hub_id).stdout == first.stdout
    assert not server.requests


def test_rate_limit_and_server_errors_are_retried(server, run_petdino, petdino, hub_id, tiny_model):
    server.queued_errors = [(429, None), (503, None), (429, None)]
    result = run_petdino(*DETECT, "--model", hub_id)
    assert not server.queued_errors
    assert result.stdout == petdino(*DETECT, "--model", tiny_model).stdout


@pytest.mark.parametrize(
    ("status", "error_code", "cause"),
    [
        (404, "RepoNotFound", "Hub has no model fuweifu/PET-DINO"),
        (404, None, "Hub lacks fuweifu/PET-DINO"),
        (403, None, "HTTP status 403"),
        (403, "GatedRepo", "fuweifu/PET-DINO is gated"),
        (503, None, "HTTP status 503 (Service Unavailable)"),
    ],
)
def test_persistent_hub_error_reports_cause_and_alternatives(server, run_petdino, status, error_code, cause):
    server.queued_errors = [(status, error_code)] * 20
    assert_detect_error(run_petdino(*DETECT, status=1), cause)


def test_unreachable_hub_reports_cause_and_alternatives(server, run_petdino):
    server.shutdown()
    server.server_close()
    assert_detect_error(run_petdino(*DETECT, status=1), "Cannot reach fuweifu/PET-DINO on the Hugging Face Hub")


def test_invalid_hub_id_is_reported_without_a_request(server, run_petdino):
    result = run_petdino(*DETECT, "--model", "runs/model-", status=1)
    assert_detect_error(result, "'runs/model-' is neither an existing path nor a valid Hugging Face Hub id")
    assert not server.requests


def test_offline_training_suggests_a_local_checkpoint_which_works(server, run_petdino, tiny_model, tmp_path):
    server.shutdown()
    server.server_close()
    annotation_file = synthetic_dataset.write_dataset(tmp_path / "squares")
    train = "train", "finetune", "--data", annotation_file, "--out", "run"
    message = run_petdino(*train, status=1).stderr
    assert "Cannot reach" in message and "--model PATH" in message
    assert "lite" not in message
    settings = "--set", "steps=1", "--set", "validations=0", "--set", "make_bank=false"
    assert "Trained" in run_petdino(*train, *settings, "--model", tiny_model).stderr
