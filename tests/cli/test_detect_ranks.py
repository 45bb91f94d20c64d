"""`detect` in several real processes, over gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from fake_detector import FakeDetector, write_image

import petdino_core

IMAGE_COUNT = 9
OPTIONS = "--text", "red", "blue", "--format", "coco", "yolo"

CLI_SCRIPT = """
import os, signal, time
from pathlib import Path
import fake_detector, petdino_core
from petdino_cli.main import main
from petdino_core.labelling import ranks

class FailingDetector(fake_detector.FakeDetector):
    def encode(self, image):
        if os.environ["FAILURE"] == "kill" and self.encodings == 2:
            Path(f"blocked-{os.environ['RANK']}").touch()
            while not (os.environ["RANK"] == "1" and Path("blocked-0").exists()):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().encode(image)

def load(*arguments, **options):
    if os.environ["FAILURE"] == "load" and os.environ["RANK"] == "1":
        raise petdino_core.PetDinoError("Rank 1 has no model.")
    return FailingDetector()

ranks.CHUNK_SIZE = 3
petdino_core.load = load
main()
"""

API_SCRIPT = """
import fake_detector, petdino_core
from petdino_core import distributed

with distributed.join_process_group("cpu"):
    if distributed.get_rank() == 1:
        assert petdino_core.detect_folder(fake_detector.FakeDetector(), "images", ["red"], "unshared").image_count == 9
    detector = fake_detector.FakeDetector()
    summary = petdino_core.detect_folder(detector, "images", ["red"], "shared", share_ranks=True)
    assert (summary.image_count, summary.counts) == (9, {"red": 9})
    assert detector.encodings == [5, 4][distributed.get_rank()]
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath / "tests"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("cli.py").write_text(CLI_SCRIPT)
    for index in range(IMAGE_COUNT):
        shapes = [("red", (index, 0, 20, 20)), ("blue", (40, index, 60, 30))]
        write_image(tmp_path / f"images/{index}.png", shapes, (160 - 30 * (index % 3), 120))


def run_module(*arguments, failure=""):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"FAILURE": failure}, capture_output=True, text=True, timeout=600)


def run_torchrun(rank_count, *arguments, failure=""):
    rendezvous = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    return run_module("torch.distributed.run", "--nproc-per-node", rank_count, *rendezvous, *arguments, failure=failure)


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".petdino-run.sqlite")
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.parametrize("rank_count", [1, 2, 3])
def test_killed_ranks_resume_to_single_process_output(rank_count):
    petdino_core.detect_folder(FakeDetector(), "images", ["red", "blue"], "expected", formats=["coco", "yolo"])
    arguments = "cli.py", "detect", "images", "--out", "actual", *OPTIONS
    assert "SIGKILL" in run_torchrun(2, *arguments, failure="kill").stderr

    result = run_torchrun(rank_count, *arguments)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("18 found in 9 images; 4 already done.") == 1
    assert read_files("actual") == read_files("expected")


def test_ranks_write_ordered_lines_to_standard_output_and_report_skipped_file_once():
    Path("images/0_empty.png").touch()  # In the shard of rank 1.
    petdino_core.detect_folder(FakeDetector(), "images", ["red"], "expected")
    result = run_torchrun(2, "cli.py", "detect", "images", "--out", "-", "--text", "red")
    assert result.stdout == Path("expected/detections.jsonl").read_text()
    assert result.stderr.count("Skipped 0_empty.png") == result.stderr.count("1 not read") == 1
    assert "exitcode: 3" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "failure", "message", "status"),
    [
        (["missing", "--text", "red"], "", "No such image", 2),
        (["images", "--text", "blue"], "", "holds results from other prompts", 1),
        (["images", "--text", "red"], "load", "Rank 1 has no model", 1),
    ],
)
def test_input_error_is_reported_once_without_rank_traceback(arguments, failure, message, status):
    petdino_core.detect_folder(FakeDetector(), "images", ["red"], "out")
    expected_files = read_files("out")
    result = run_torchrun(2, "cli.py", "detect", *arguments, "--out", "out", failure=failure)
    assert result.stderr.count(message) == 1
    assert f"failed (exitcode: {status}) local_rank: 0" in result.stderr
    assert "petdino_core" not in result.stderr
    assert read_files("out") == expected_files


def test_detect_folder_shares_images_only_when_requested():
    Path("api.py").write_text(API_SCRIPT)
    result = run_torchrun(2, "api.py")
    assert result.returncode == 0, result.stderr
    assert read_files("shared") == read_files("unshared")
    assert len(Path("shared/detections.jsonl").read_text().splitlines()) == IMAGE_COUNT
