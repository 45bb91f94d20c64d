"""Start-up imports, and the demo from an installed package. test_plain_install.py also installs the dependencies."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def run_with_import_log(*arguments):
    result = run_python("-X", "importtime", "-m", "petdino_cli", *arguments)
    return result, {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_help_does_not_import_torch_or_numpy():
    result, imported = run_with_import_log("--help")
    assert "extract-prompts" in result.stdout and "cannot be loaded" not in result.stdout
    assert "typer" in imported and not imported & {"torch", "numpy", "transformers"}


def test_detect_does_not_import_training_dependencies(tiny_model, tmp_path):
    command = "detect", ROOT / "examples/images/coins.png", "--box", "coin=181,101,229,147", "--model", tiny_model
    _, imported = run_with_import_log(*command, "--out", tmp_path / "output")
    assert "torch" in imported and not imported & {"scipy", "transformers", "torchvision", "accelerate"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_the_demo(tmp_path, source):
    if source == "wheel":
        run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git clone")
    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, package)
    assert (site / "petdino_core" / "training" / "recipes" / "small.toml").exists()

    shutil.copytree(ROOT / "examples" / "images", tmp_path / "examples" / "images")
    (demo,) = (line for line in (ROOT / "Makefile").read_text().splitlines() if "petdino detect" in line)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run_python("-c", "import petdino_lite; print(petdino_lite.__file__)", **options).stdout.startswith(str(site))
    run_python(site / "bin" / "petdino", *shlex.split(demo)[1:], **options)
    assert 22 <= len(json.loads((tmp_path / "out" / "demo" / "detections.jsonl").read_text())["detections"]) <= 26


def test_class_name_outside_the_terminal_encoding_is_escaped(tiny_model, tmp_path):
    command = "detect", ROOT / "examples/images/coins.png", "--box", "café=181,101,229,147", "--model", tiny_model
    result = run_python(
        "-m", "petdino_cli", *command, "--out", tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert "caf\\xe9" in result.stdout
