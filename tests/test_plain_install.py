"""`make test-install`: the package installed without extras in a new environment, and run outside the checkout.

That environment has tokenizers 1.0 and no transformers. The development environment supplies the expected results.
"""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import synthetic_dataset
import torch
import weights
from safetensors.torch import load_file

import petdino_core

pytestmark = pytest.mark.plain_install

ROOT = Path(__file__).parents[1]
IMAGE = weights.REFERENCE / "images" / "chelsea.png"
PROMPT_ARGUMENTS = {"text": ["--text", "cat", "traffic light"], "box": ["--box", "cat=0,0,420,300"]}


def run_command(*arguments, cwd):
    # The installation compiles nothing, so without a bytecode cache every command would compile torch again.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    result = subprocess.run(list(map(str, arguments)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_package(environment, *arguments):
    pip_install = sys.executable, "-m", "pip", "--python", environment / "bin/python", "install"
    constraints = "--constraint", ROOT / "constraints/plain.txt", "--build-constraint", ROOT / "constraints/dev.txt"
    run_command(*pip_install, "--only-binary", ":all:", "--no-compile", *constraints, *arguments, cwd=environment)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A virtual environment that holds the wheel and its required dependencies."""
    directory = tmp_path_factory.mktemp("plain-install")
    venv.create(directory, symlinks=True)
    run_command(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", directory, ROOT, cwd=directory)
    install_package(directory, *directory.glob("*.whl"))
    return directory


@pytest.fixture
def run_installed(environment, tmp_path):
    return lambda *arguments: run_command(environment / "bin/petdino", *arguments, cwd=tmp_path)


@pytest.fixture(scope="module")
def shallow_checkpoint(tmp_path_factory):
    """Swin-T in the published layout, with one layer of each kind."""
    path = tmp_path_factory.mktemp("shallow") / "shallow.pth"
    torch.save({"state_dict": weights.make_shallow_state_dict()}, path)
    return path


@pytest.fixture(scope="module")
def annotation_file(tmp_path_factory):
    return synthetic_dataset.write_dataset(tmp_path_factory.mktemp("dataset") / "squares", 3)


@pytest.fixture
def assert_same_detections(petdino, run_installed):
    """Run `detect` with a prompt of each kind in both environments, and compare the results."""

    def compare(model):
        for prompt in PROMPT_ARGUMENTS.values():
            arguments = "detect", IMAGE, *prompt, "--model", model, "--threshold", 0, "--out", "-"
            expected = json.loads(petdino(*arguments).stdout)["detections"]
            assert expected
            assert json.loads(run_installed(*arguments))["detections"] == expected

    return compare


def test_environment_has_tokenizers_1_and_no_transformers(environment):
    listing = run_command(
        sys.executable, "-m", "pip", "--python", environment, "list", "--format=json", cwd=environment
    )
    versions = {package["name"]: package["version"] for package in json.loads(listing)}
    assert int(versions["tokenizers"].split(".")[0]) >= 1
    assert "transformers" not in versions


def test_wheel_detects_by_name_and_by_box(assert_same_detections, shallow_checkpoint):
    assert_same_detections(shallow_checkpoint)


def test_wheel_extracts_prompts(petdino, run_installed, annotation_file, tiny_model, tmp_path):
    arguments = "extract-prompts", annotation_file, "--model", tiny_model, "--tile", 0, "--out"
    run_installed(*arguments, tmp_path / "actual.safetensors")
    petdino(*arguments, tmp_path / "expected.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "actual.safetensors"), load_file(tmp_path / "expected.safetensors"))


def test_wheel_evaluates(petdino, run_installed, annotation_file, tiny_model, tmp_path):
    arguments = "eval", annotation_file, "--protocol", "text", "--model", tiny_model, "--out"
    run_installed(*arguments, tmp_path / "actual")
    petdino(*arguments, tmp_path / "expected")
    expected = json.loads((tmp_path / "expected/coco_results.json").read_text())
    assert {row["image_id"] for row in expected} == {0, 1, 2}
    assert json.loads((tmp_path / "actual/coco_results.json").read_text()) == expected


def test_wheel_trains_a_model_that_tokenizers_0_23_loads(run_installed, annotation_file, tiny_model, tmp_path):
    """One visual step and one text step."""
    settings = "steps=2", "visual_steps=1", "batch=2", "validations=0", "make_bank=false"
    options = [part for setting in settings for part in ("--set", setting)]
    run_installed("train", "finetune", "--data", annotation_file, "--model", tiny_model, "--out", "run", *options)
    initial = load_file(tiny_model / "model.safetensors")
    trained = load_file(tmp_path / "run/model.safetensors")
    assert not torch.equal(trained["decoder.norm.weight"], initial["decoder.norm.weight"])
    assert set(petdino_core.load(tmp_path / "run").detect(IMAGE, ["cat"], threshold=0).names) == {"cat"}


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git clone")
def test_git_install_detects_by_name_and_by_box(environment, assert_same_detections, shallow_checkpoint):
    """This test is last because it replaces the wheel with the HEAD commit."""
    install_package(environment, "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
    assert_same_detections(shallow_checkpoint)
