"""Training with loader processes. It runs on a GPU if there is one, and otherwise forces them on the CPU."""

import multiprocessing
import os
import signal
import subprocess
import sys
from unittest.mock import Mock

import psutil
import pytest
import synthetic_dataset
import torch
from safetensors.torch import load_file

from petdino_core import PetDinoError
from petdino_core.training import Trainer, prefetching
from petdino_core.training.pet_dino_task import PetDinoTask

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="loader processes are forked"),
    pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:This DataLoader will create"),
]

SETTINGS = {"steps": 4, "batch": 4, "images_per_device": 2, "visual_steps": 2, "validations": 0, "trackers": []}
BUSY_WORKERS_SCRIPT = """
import os, time, types, torch
from petdino_core.training import prefetching

def load_forever(micro_batch):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)

prefetching.needs_processes = lambda device: True
task = types.SimpleNamespace(loads_in_processes=True, load_batch=load_forever)
next(prefetching.prefetch_batches(task, range(4), torch.device("cpu"), worker_count=2, depth=2))
"""


@pytest.fixture
def make_trainer(tiny_model, tmp_path, monkeypatch):
    data = synthetic_dataset.write_dataset(tmp_path / "data")
    monkeypatch.setattr(prefetching, "needs_processes", lambda device: True)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(torch.cuda.is_available())  # Some of CUDA's gradients use atomic additions.
    options = {"model": tiny_model, "settings": SETTINGS, "precision": "fp32"}
    yield lambda out, workers=2: Trainer("swin-t-o365", data, tmp_path / out, workers=workers, **options)
    torch.use_deterministic_algorithms(False)
    assert not multiprocessing.active_children()


def test_resumed_run_with_any_worker_count_equals_run_with_threads(make_trainer, tmp_path, monkeypatch):
    def signal_all_processes(report):
        if report.steps_done == 2:
            workers = multiprocessing.active_children()
            assert len(workers) == 3
            for process_id in [*(worker.pid for worker in workers), os.getpid()]:
                os.kill(process_id, signal.SIGTERM)

    result = make_trainer("resumed", workers=3).run(signal_all_processes)
    assert (result.finished, result.steps_done) == (False, 2)
    assert make_trainer("resumed", workers=1).run().finished
    monkeypatch.setattr(prefetching, "needs_processes", lambda device: False)
    make_trainer("threads").run()
    actual, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("resumed", "threads"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("owner", "method", "effect", "message"),
    [
        (PetDinoTask, "load_batch", PetDinoError("0.png is not an image."), r"0\.png is not an image\."),
        (PetDinoTask, "load_batch", lambda _: signal.raise_signal(signal.SIGKILL), "A loader process was killed.*"),
        (torch.Tensor, "share_memory_", RuntimeError("No space left"), r"A loader process .* enlarge /dev/shm.*"),
    ],
)
def test_worker_failure_gives_one_line_error(make_trainer, monkeypatch, owner, method, effect, message):
    monkeypatch.setattr(owner, method, Mock(side_effect=effect))
    with pytest.raises(PetDinoError, match=f"^{message}$"):
        make_trainer("run", workers=1).run()


def test_busy_workers_exit_when_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", BUSY_WORKERS_SCRIPT], stdout=subprocess.PIPE) as parent:
        workers = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        parent.kill()
        try:
            parent.communicate(timeout=60)  # The pipe closes when its last writer exits.
        except subprocess.TimeoutExpired:
            for worker in workers:
                worker.kill()
            raise
