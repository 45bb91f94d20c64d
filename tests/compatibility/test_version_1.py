"""Every format that commit 9e0c851 wrote still opens and gives the same results. Use only released names here."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from compatibility import clients
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.modules.module import register_module_forward_pre_hook

import petdino_core
from petdino_core.checkpoints.sources import locate, read_checkpoint

FIXTURE_DIRECTORY = Path(__file__).parent / "version_1"
SCORE_TOLERANCE = 2e-3
BOX_TOLERANCE_PIXELS = 0.15
WEIGHT_TOLERANCE = 1e-4


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A copy of the fixtures, which refer to their models by relative paths."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "version_1"))


def read_expected(name):
    return json.loads((FIXTURE_DIRECTORY / "expected" / f"{name}.json").read_text())


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def load_detector(model):
    return petdino_core.load(model, "cpu", precision="fp32")


def assert_same_detections(actual, expected):
    """Ignore the order, which rounding can change between nearly equal scores."""
    assert len(actual) == len(expected)
    for detection in expected:
        score = pytest.approx(detection["score"], abs=SCORE_TOLERANCE)
        box = pytest.approx(detection["box"], abs=BOX_TOLERANCE_PIXELS)
        assert detection | {"score": score, "box": box} in actual


def assert_same_lines(actual, expected):
    assert any(line["detections"] for line in expected)
    for actual_line, expected_line in zip(actual, expected, strict=True):
        assert_same_detections(actual_line.pop("detections"), expected_line.pop("detections"))
        assert actual_line == expected_line


def assert_same_knowledge_base(actual_path, expected_path, tolerance):
    assert json.loads(read_metadata(actual_path)["agentdet"]) == json.loads(read_metadata(expected_path)["agentdet"])
    torch.testing.assert_close(load_file(actual_path), load_file(expected_path), rtol=0, atol=tolerance)


def test_model_gives_same_fingerprints_and_detections(petdino):
    expected = read_expected("model")
    detector = load_detector("model")
    assert detector.fingerprint == expected["fingerprint"]
    assert detector.prepare(clients.CLASS_NAMES).fingerprint == expected["prompts_fingerprint"]
    assert_same_lines(clients.detect_images(petdino, *clients.TEXT_OPTIONS, "--model", "model"), expected["detections"])


def test_model_without_stored_fingerprint_hashes_to_same_value():
    save_file(load_file(FIXTURE_DIRECTORY / "model/model.safetensors"), "model/model.safetensors")
    assert read_checkpoint(locate("model")).fingerprint == read_expected("model")["fingerprint"]


def test_interrupted_training_resumes_to_same_weights(petdino):
    settings = [f"--set={name}={json.dumps(value)}" for name, value in clients.TRAINING_SETTINGS.items()]
    options = ["--data", "dataset", "--model", "model", *settings, *clients.FP32_OPTIONS]
    petdino("train", "finetune", "--out", "training_run", *options)

    # A restart would reach the same weights, but would also log steps 1 to 4.
    events = EventAccumulator("training_run/logs").Reload()
    assert {event.step for tag in events.Tags()["scalars"] for event in events.Scalars(tag)} == {5, 6, 7}
    expected_weights = load_file("expected/resumed_weights.safetensors")
    actual_weights = load_file("training_run/model.safetensors")
    torch.testing.assert_close(actual_weights, expected_weights, rtol=0, atol=WEIGHT_TOLERANCE)


@pytest.mark.parametrize(("name", "model"), clients.BANK_MODELS.items())
def test_bank_gives_same_description_fingerprint_and_detections(petdino, name, model):
    expected = read_expected(f"bank_{name}")
    path = f"banks/{name}.safetensors"
    assert json.loads(petdino("show-bank", path, "--json").stdout) == expected["description"]
    prompts = load_detector(model).prepare([], petdino_core.Bank.load(path))
    assert prompts.fingerprint == expected["prompts_fingerprint"]
    assert_same_lines(clients.detect_images(petdino, "--bank", path), expected["detections"])


def read_version_1_content(path):
    """Return an output's text, without the last column of counts.csv, which was added after version 1."""
    if path.name != "counts.csv":
        return path.read_text()
    return "".join(line.rpartition(",")[0] + "\n" for line in path.read_text().splitlines())


@pytest.mark.parametrize("run_name", clients.RUN_PROMPT_OPTIONS)
def test_detection_run_is_reused_without_inference(petdino, run_name):
    run_directory = Path("detection_runs", run_name)
    output_paths = [run_directory / name for name in ("detections.jsonl", "counts.csv", "coco.json")]
    expected_outputs = [(FIXTURE_DIRECTORY / path).read_text() for path in output_paths]
    called_modules = []
    with register_module_forward_pre_hook(lambda module, _: called_modules.append(module)):
        clients.run_detection(petdino, run_name)
        assert list(map(read_version_1_content, output_paths)) == expected_outputs

        for path in output_paths:
            path.unlink()
        clients.run_detection(petdino, run_name)
        assert list(map(read_version_1_content, output_paths)) == expected_outputs
        assert not called_modules

        # The hook does observe inference: a changed image is a cache miss.
        shutil.copy("unlabelled/0.png", clients.IMAGE_PATHS[0])
        clients.run_detection(petdino, run_name)
        assert called_modules


def test_studio_serves_same_classes_marks_and_detections():
    expected = read_expected("studio")
    with clients.start_studio() as request_json:
        actual = clients.read_studio_state(request_json)
    assert_same_detections(actual.pop("detections"), expected.pop("detections"))
    assert actual == expected


def test_agentdet_model_gives_same_fingerprint_and_detections(petdino):
    expected = read_expected("agentdet")
    assert load_detector("agentdet/model").fingerprint == expected["fingerprint"]
    lines = clients.detect_images(petdino, *clients.TEXT_OPTIONS, "--model", "agentdet/model")
    assert_same_lines(lines, expected["detections"])


def test_agentdet_model_and_knowledge_base_round_trip(petdino):
    knowledge_path = "agentdet/knowledge_plain.safetensors"
    petdino("agentdet", "variant", "agentdet/model", "--kb", knowledge_path, "--out", "copy")
    assert_same_knowledge_base("copy/knowledge.safetensors", knowledge_path, tolerance=0)
    assert json.loads(Path("copy/config.json").read_text()) == json.loads(
        Path("agentdet/model/config.json").read_text()
    )
    expected_weights = load_file("agentdet/model/model.safetensors")
    torch.testing.assert_close(load_file("copy/model.safetensors"), expected_weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["plain", "attributes"])
def test_knowledge_base_update_gives_same_entries(petdino, name):
    clients.update_knowledge_base(petdino, f"agentdet/knowledge_{name}.safetensors", "updated.safetensors")
    expected_path = f"expected/updated_knowledge_{name}.safetensors"
    assert_same_knowledge_base("updated.safetensors", expected_path, tolerance=SCORE_TOLERANCE)
