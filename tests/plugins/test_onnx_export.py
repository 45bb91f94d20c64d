"""`petdino export` on a tiny model. test_onnx_reference.py has Swin-T and ONNX Runtime."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import weights
from onnx_helpers import BOXES, IMAGE, assert_example_matches, assert_same_detections, make_full_bank
from PIL import Image

import petdino_core
from petdino_core.bank import Adaptation
from petdino_core.model import SwinConfig
from petdino_export import conversion, openvino_runtime

# Tracing time grows with the number of layers and levels.
CONFIG = replace(weights.TINY, swin=SwinConfig(width=8, depths=(1, 2), heads=(1, 2), window=4), decoder_layers=1)
NAMES = ["tea spoon", "café"]


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    weights.make_random_checkpoint(CONFIG).save(directory)
    return directory


@pytest.fixture(scope="module")
def source(source_directory):
    return petdino_core.load(source_directory, "cpu", "fp32")


@pytest.fixture(scope="module")
def bank(source):
    return make_full_bank(source)


@pytest.fixture(scope="module")
def bank_file(bank, tmp_path_factory):
    path = tmp_path_factory.mktemp("bank") / "bank.safetensors"
    bank.save(path)
    return path


@pytest.fixture(scope="module", params=[False, pytest.param(True, marks=pytest.mark.onnx)], ids=["visual", "both"])
def has_text_route(request):
    """The text route takes a third of the tracing time, so only `make test-onnx` includes it."""
    return request.param


@pytest.fixture(scope="module")
def export_directory(petdino, bank_file, has_text_route, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    text_arguments = ["--text", *NAMES] if has_text_route else ["--no-text"]
    petdino("export", "--bank", bank_file, *text_arguments, "--out", directory)
    return directory


@pytest.fixture(scope="module")
def exported(export_directory):
    return petdino_core.load(export_directory, "cpu")


@pytest.fixture
def export_copy(export_directory, tmp_path):
    return shutil.copytree(export_directory, tmp_path / "copy")


@pytest.fixture
def skip_tracing(monkeypatch, export_directory):
    """Exports copy their graphs from `export_directory`, and still verify them."""
    monkeypatch.setattr(conversion, "_write_graph", lambda _, __, path: shutil.copy(export_directory / path.name, path))


def test_graphs_have_only_standard_operators_and_no_local_paths(export_directory, has_text_route):
    paths = list(export_directory.glob("*.onnx"))
    assert len(paths) == (6 if has_text_route else 4)
    for path in paths:
        model = onnx.load(path)
        onnx.checker.check_model(model)
        assert not model.functions and {node.domain for node in model.graph.node} == {""}
        assert os.fsencode(Path(conversion.__file__).parent) not in path.read_bytes()


@pytest.mark.parametrize("size_wh", [(600, 400), (131, 257), (700, 20)], ids=["landscape", "portrait", "few-tokens"])
@pytest.mark.parametrize("prompt_count", [1, 5])
def test_any_image_shape_and_prompt_count_matches_torch(source, exported, has_text_route, size_wh, prompt_count):
    image = Image.open(IMAGE).resize(size_wh)
    names = ["cat", "red car", "bus", "traffic light", "sun"][:prompt_count]
    boxes = {name: [[index, 2, 20 + 9 * index, 18]] * (1 + index % 2) for index, name in enumerate(names)}
    for prompts in (names, boxes) if has_text_route else (boxes,):
        assert_same_detections(exported.detect(image, prompts, 0), source.detect(image, prompts, 0))


def test_source_models_bank_works_with_tiles(source, exported, bank):
    actual, expected = (model.detect(IMAGE, model.prepare(bank=bank, tile=400), 0) for model in (exported, source))
    assert_same_detections(actual, expected)


def test_detect_command_runs_an_export(petdino, source_directory, export_directory, bank_file):
    arguments = "detect", IMAGE, "--bank", bank_file, "--out", "-", "--precision", "fp32", "--model"
    actual, expected = (json.loads(petdino(*arguments, model).stdout) for model in (export_directory, source_directory))
    assert len(actual["detections"]) == len(expected["detections"]) > 0


def test_example_matches_torch(source, export_directory, has_text_route, bank):
    expected = source.detect(IMAGE, source.prepare(NAMES if has_text_route else [], bank))
    assert_example_matches(sys.executable, export_directory, expected)


def test_prompts_only_replaces_one_file(petdino, source, export_copy, has_text_route, tmp_path):
    names = [f"the object number {index}" for index in range(60 if has_text_route else 0)]  # Two captions
    text_arguments = [f"--text={name}" for name in names]
    bank = source.prepare(boxes=BOXES, example=IMAGE, tile=0).bank.with_thresholds({"cup": 0, "other": 0})
    bank.save(tmp_path / "new.safetensors")
    (export_copy / "notes.txt").write_text("a user's file")
    before = {path.name: path.read_bytes() for path in export_copy.iterdir()}
    petdino("export", "--prompts-only", "--bank", tmp_path / "new.safetensors", *text_arguments, "--out", export_copy)
    assert [path.name for path in export_copy.iterdir() if path.read_bytes() != before[path.name]] == ["prompts.json"]
    assert len(json.loads((export_copy / "prompts.json").read_text())["passes"]) == (3 if has_text_route else 1)
    assert_example_matches(sys.executable, export_copy, source.detect(IMAGE, source.prepare(names, bank)))


def test_tiled_bank_is_stored_with_a_warning(petdino, bank, export_copy, tmp_path):
    replace(bank, tile=256).save(tmp_path / "tiled.safetensors")
    result = petdino("export", "--prompts-only", "--bank", tmp_path / "tiled.safetensors", "--out", export_copy)
    assert "tiles of 256 pixels" in result.stderr
    assert json.loads((export_copy / "prompts.json").read_text())["tile_size"] == 256


def test_adapted_bank_is_stored_with_its_prompts_own_thresholds(petdino, bank, export_copy, tmp_path):
    adaptation = Adaptation(method="dense", labels=(0, 1), prompt_thresholds={0: 0.25})
    adapted = replace(bank, adaptation=adaptation, thresholds=dict.fromkeys(bank.class_names, 0.9))
    adapted.save(tmp_path / "adapted.safetensors")
    result = petdino("export", "--prompts-only", "--bank", tmp_path / "adapted.safetensors", "--out", export_copy)
    assert "cannot hold the bank's adaptation" in result.stderr
    assert json.loads((export_copy / "prompts.json").read_text())["thresholds"] == [0.25, 0.3]


def test_bank_of_other_weights_is_rejected(petdino, bank_file, tiny_model, bank, export_copy, tmp_path):
    result = petdino("export", "--model", tiny_model, "--bank", bank_file, "--out", tmp_path / "out", status=1)
    assert "other weights" in result.stderr and not (tmp_path / "out").exists()
    replace(bank, fingerprint="0" * 16).save(tmp_path / "other.safetensors")
    before = (export_copy / "prompts.json").read_bytes()
    petdino("export", "--prompts-only", "--bank", tmp_path / "other.safetensors", "--out", export_copy, status=1)
    assert (export_copy / "prompts.json").read_bytes() == before


def test_graph_that_differs_from_torch_is_not_kept(petdino, skip_tracing, tmp_path):
    checkpoint = weights.make_random_checkpoint(CONFIG)
    checkpoint.tensors["neck.coarsest_norm.bias"][0] += 0.05
    checkpoint.save(tmp_path / "model")
    result = petdino("export", "--model", tmp_path / "model", "--out", tmp_path / "out", status=1)
    assert "backbone.onnx does not match the torch model" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_export_without_text_route_takes_no_names(petdino, skip_tracing, source_directory, tmp_path):
    petdino("export", "--model", source_directory, "--no-text", "--out", tmp_path)
    file_stems = {path.stem for path in tmp_path.iterdir()}
    assert file_stems == {"config", "backbone", "enhancer", "prompt_encoder", "decoder"}
    assert "reads no names" in petdino("export", "--prompts-only", "--text", "cat", "--out", tmp_path, status=2).stderr


@pytest.mark.parametrize(("arguments", "status"), [([], 2), (["--prompts-only", "--text", "cat"], 1)])
def test_users_directory_is_left_unchanged(petdino, tmp_path, arguments, status):
    (tmp_path / "prompts.json").write_text("a user's file")
    petdino("export", *arguments, "--out", tmp_path, status=status)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["a user's file"]


@pytest.mark.parametrize(
    "model", ["lite", "agentdet", Path(__file__).parents[1] / "compatibility/version_1/agentdet/model"]
)
def test_other_models_are_rejected(petdino, tmp_path, model):
    result = petdino("export", "--model", model, "--out", tmp_path / "out", status=1)
    assert "PET-DINO" in result.stderr and not any(tmp_path.iterdir())


def test_working_directory_is_not_replaced(petdino, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert "a directory inside it" in petdino("export", "--out", ".", status=2).stderr


def test_missing_extra_is_named(petdino, monkeypatch, tmp_path):
    monkeypatch.setattr(openvino_runtime, "find_spec", lambda name: None)
    assert '".[export]"' in petdino("export", "--out", tmp_path, status=1).stderr


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"plugin": "onnx", "format_version": 2}', "format version 2"),
        ("config.json", '{"plugin": "onnx", "format_version": 1}', "invalid fingerprint"),
        ("backbone.onnx", "truncated", "cannot load"),
    ],
)
def test_damaged_export_is_reported(export_copy, name, content, message):
    (export_copy / name).write_text(content)
    with pytest.raises(petdino_core.PetDinoError, match=message):
        petdino_core.load(export_copy, "cpu").detect(np.zeros((8, 8, 3), np.uint8), {"cat": [[1, 1, 6, 6]]})


def test_no_classes_give_no_prompts(exported):
    assert exported.embed(exported.encode(Image.new("RGB", (8, 8))), []).shape == torch.Size([0, CONFIG.width])


def test_openvino_sends_no_telemetry(export_directory, tmp_path):
    """The script clears every opt-out, and replaces the sender, so that a failure sends nothing either."""
    script = """
import os, pathlib, sys
for key in "OPENVINO_TELEMETRY_OPTOUT", "CI", "TF_BUILD", "JENKINS_URL":
    os.environ.pop(key, None)
import openvino_telemetry.utils.sender as sender
messages = []
sender.TelemetrySender.send = lambda self, *arguments: messages.append(arguments)
from petdino_export.openvino_runtime import GraphRunner
GraphRunner(pathlib.Path(sys.argv[1])).compile_graph("prompt_encoder")
print("openvino.tools.ovc" in sys.modules, len(messages))
"""
    command = sys.executable, "-c", script, export_directory
    result = subprocess.run(command, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert result.stdout.split() == ["True", "0"], result.stderr
    assert not (tmp_path / "intel").exists()
