import os
import shutil
from pathlib import Path

import pytest
import torch
import weights
from typer.testing import CliRunner

from petdino_cli.main import app

SHARED = Path(__file__).parents[2] / "shared"

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which any test module may trigger.
# Test processes share the cores, and OpenMP's spinning threads would starve each other. This reaches xdist's workers.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ["PETDINO_ADAPTATION"] = ""  # It downloads DINOv2, and trains for a minute. Its own tests enable it.


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference outputs and labelled images in ../shared")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PETDINO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def petdino():
    """Run the command in this process, and check its exit status. A traceback fails the test."""

    def run_command(*arguments, status=0):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run_command


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a tiny, untrained PET-DINO with both routes."""
    directory = tmp_path_factory.mktemp("tiny-model")
    weights.make_random_checkpoint().save(directory)
    return directory


@pytest.fixture(scope="session")
def authors_file(tmp_path_factory):
    """A function that returns the `.pth` file, in the published layout, of the reference outputs' weights."""
    directory = tmp_path_factory.mktemp("authors")

    def get_checkpoint_file(size):
        if not (path := directory / f"{size}.pth").exists():
            torch.save({"meta": {"epoch": 12}, "state_dict": weights.make_authors_state_dict(size)}, path)
        return path

    yield get_checkpoint_file
    shutil.rmtree(directory)
