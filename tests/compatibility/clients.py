"""The calls that both the generator and the tests make, from a working directory that holds the fixtures."""

import json
import subprocess
import sys
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

CLASS_NAMES = ["red square", "green square", "blue square"]
FP32_OPTIONS = ["--device", "cpu", "--precision", "fp32"]
IMAGE_PATHS = ["dataset/0.png", "dataset/1.png", "dataset/2.png"]
BANK_MODELS = {"plain": "model", "fitted": "model", "tiled": "model", "lite": "lite"}
TEXT_OPTIONS = ["--text", *CLASS_NAMES, "--threshold", "0.1"]
RUN_PROMPT_OPTIONS = {"names": TEXT_OPTIONS, "bank": ["--bank", "banks/fitted.safetensors"]}
TRAINING_SETTINGS = {
    "steps": 7,
    "visual_steps": 2,
    "rate": 1e-3,
    "warmup_steps": 2,
    "decay_at": [],
    "backbone_rate": 0.5,
    "other_rate": 0.25,
    "validations": 0,
    "make_bank": False,
}


def detect_images(petdino, *options):
    """Return the parsed JSON line of each of IMAGE_PATHS."""
    result = petdino("detect", *IMAGE_PATHS, *options, "--out", "-", *FP32_OPTIONS)
    return [json.loads(line) for line in result.stdout.splitlines()]


def run_detection(petdino, run_name):
    options = [*RUN_PROMPT_OPTIONS[run_name], "--format", "coco", "--model", "model", *FP32_OPTIONS]
    petdino("detect", *IMAGE_PATHS, *options, "--out", f"detection_runs/{run_name}")


def update_knowledge_base(petdino, source_path, output_path):
    petdino("agentdet", "update-kb", source_path, "unlabelled", "--out", output_path, *FP32_OPTIONS)


@contextmanager
def start_studio():
    """Serve the `studio` work directory on a free loopback port, and yield a function that makes a JSON request."""
    options = ["--work", "studio", "--model", "model", "--port", "0", *FP32_OPTIONS]
    command = [sys.executable, "-m", "petdino_cli", "studio", "dataset", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            origin, _, query = process.stdout.readline().split()[-1].rpartition("/")

            def request_json(path, body=None):
                data = None if body is None else json.dumps(body).encode()
                request = Request(origin + path + query, data, {"Origin": origin, "Content-Type": "application/json"})
                with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
                    return json.load(response)

            yield request_json
        finally:
            process.kill()


def read_studio_state(request_json):
    """The tests' only dependence on the studio's HTTP API. If that changes, keep the shape of the return value."""
    overview = request_json("/api/overview")
    project = overview["project"]
    image_names = {image["id"]: image["name"] for image in overview["images"]}
    response = request_json(f"/api/images/{overview['images'][0]['id']}/detections")
    for annotations in project["annotations"].values():
        for mark in annotations["marks"]:
            mark["owner"] = mark.pop("class_id")
    return {
        "classes": project["classes"],
        "annotations": {image_names[image_id]: value for image_id, value in project["annotations"].items()},
        "bank_key": project["bank_key"],
        "bank_class_names": response["prompts"]["opened_names"],
        "run_directory": overview["run_directory"],
        "thresholds": response["prompts"]["thresholds"],
        "detections": [
            {"label": detection["name"], "score": detection["score"], "box": detection["box"]}
            for detection in response["detections"]
            if detection["score"] >= 0.1
        ],
    }
