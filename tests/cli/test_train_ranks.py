"""Eight real processes from `accelerate launch`, over gloo.

Importing torch eight times is most of the cost, so each of the two launches runs several commands.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import synthetic_dataset
import torch

RANK_SCRIPT = """
import gc
gc.disable()  # Imports allocate many objects, and little garbage.
import json, os, signal, sys, torch
from datetime import timedelta
from petdino_cli.main import app
from petdino_core.training.loop import _TrainingLoop

run_step = _TrainingLoop.run_step

def run_checked_step(loop, *arguments):
    if loop.run_directory.path.name == "killed" and loop.result.steps_done == int(os.environ["KILL_AFTER_STEP"]):
        os.kill(os.getpid(), signal.SIGKILL)
    report = run_step(loop, *arguments)
    assert torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout == timedelta(days=1)
    checksums = torch.stack([parameter.detach().double().sum() for parameter in loop.parameters.values()])
    assert (loop.accelerator.gather(checksums[None]) == checksums).all(), "the ranks' weights differ"
    return report

_TrainingLoop.run_step = run_checked_step
os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"  # The launcher's store would keep the last command's addresses.
for os.environ["MASTER_PORT"], arguments in json.loads(sys.argv[1]):
    try:
        app(arguments)
    except SystemExit as error:
        assert not error.code
os._exit(0)
"""
RUNTIME_OPTIONS = ["--device=cpu", "--precision=fp32"]


def launch_eight_ranks(*commands, kill_after_step=-1):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(1 + len(commands))]
        launcher_port, *ports = [str(server.getsockname()[1]) for server in servers]
    # `--multi_gpu` selects the launcher that starts several local processes, with or without GPUs.
    launcher = ["accelerate.commands.launch", "--multi_gpu", "--num_processes=8", "--main_process_port", launcher_port]
    command = [sys.executable, "-m", *launcher, "rank.py", json.dumps(list(zip(ports, commands, strict=True)))]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "KILL_AFTER_STEP": str(kill_after_step)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


def assert_same_weights(directory, expected_directory, tolerance):
    """Compare the last step's weights: `finetune` may export earlier ones."""
    actual, expected = (torch.load(f"{name}/checkpoint.pt")["parameters"] for name in (directory, expected_directory))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def test_eight_ranks_train_cycle_resume_after_kill_evaluate_and_detect(petdino, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rank.py").write_text(RANK_SCRIPT)
    # Most images are empty, so some ranks get no box. Nine micro-batches do not divide evenly among eight ranks.
    synthetic_dataset.write_dataset(tmp_path / "data", images=20, empty=range(6, 20))
    synthetic_dataset.write_dataset(tmp_path / "val", images=9, seed=1)
    train = ["train", "--data=data", "--val=val", f"--model={tiny_model}", *RUNTIME_OPTIONS]
    train += ["--set=batch=18", "--set=images_per_device=2", "--set=trackers=[]", "--set=validations=1"]
    cycle = [*train, "swin-t-o365", "--set=steps=9", "--set=validations=0", "--set=checkpoint_minutes=0"]
    stateless = [*train, "finetune", "--set=steps=3", "--set=visual_steps=2", "--set=dmd=false", "--set=rate=5e-5"]
    stateless += ["--set=background=true", "--set=make_bank=false", "--set=warmup_steps=50"]

    commands = [*stateless, "--out=stateless"], [*cycle, "--out=uninterrupted"], [*cycle, "--out=killed"]
    killed = launch_eight_ranks(*commands, kill_after_step=4)
    assert "SIGKILL" in killed.stderr and killed.stderr.count("8 x cpu") == 3, killed.stderr
    checkpoint = torch.load("killed/checkpoint.pt")
    assert (checkpoint["outcome"]["steps_done"], len(checkpoint["ranks"])) == (4, 8)

    model_options = ["--model=killed", *RUNTIME_OPTIONS]
    evaluate = ["eval", "val", "--protocol=visual-g", "--prompts-from=data", *model_options]
    detect = ["detect", "val", "--text", "red square", "--threshold=0", *model_options]
    resumed = launch_eight_ranks([*cycle, "--out=killed"], [*evaluate, "--out=eval-8"], [*detect, "--out=detect-8"])
    assert resumed.returncode == 0 and resumed.stderr.count("Resuming after step 4 of 9") == 1, resumed.stderr
    assert_same_weights("killed", "uninterrupted", tolerance=0)

    petdino(*evaluate, "--out=eval-1")
    petdino(*detect, "--out=detect-1")
    petdino(*stateless, "--out=single-rank")
    actual, expected = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("eval-8", "eval-1"))
    assert actual["images"] == 9 and actual["AP50"] == pytest.approx(expected["AP50"], abs=0.01)
    counts = (tmp_path / "detect-8/counts.csv").read_text()
    assert counts == (tmp_path / "detect-1/counts.csv").read_text() and len(counts.splitlines()) == 10
    # Apart from the cue banks, which are each rank's own, the number of devices does not affect the weights.
    assert_same_weights("stateless", "single-rank", tolerance=5e-6)
    actual, expected = (
        json.loads((tmp_path / x / "validation.json").read_text()) for x in ("stateless", "single-rank")
    )
    assert actual and actual == pytest.approx(expected, abs=0.01)
