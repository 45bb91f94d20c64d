"""How often a training step makes the host wait for a GPU."""

import warnings

import pytest
import synthetic_dataset
import torch
from accelerate import Accelerator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from petdino_core.training import Trainer
from petdino_core.training.loop import _TrainingLoop
from petdino_core.training.pet_dino_task import PetDinoTask

SETTINGS = {"steps": 3, "batch": 4, "visual_steps": 2, "backbone_rate": 0.1, "other_rate": 1}
HOST_READS = {"item", "cpu", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
needs_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")


class SynchronizationRecorder(TorchFunctionMode):
    """Makes CUDA tensors fake, and records the calls that would wait for the GPU. CPU tensors stay real."""

    def __init__(self):
        super().__init__()
        self.device = torch.device("cuda:0")
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.calls = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        leaves = tree_leaves((arguments, keywords))
        tensors = [value for value in leaves if torch.is_tensor(value)]
        devices = [value for value in leaves if isinstance(value, torch.device)]
        name = function.__name__
        if name == "__get__" or (all(x.is_cpu for x in tensors) and self.device not in devices):
            return function(*arguments, **keywords)
        if name in HOST_READS:
            self.calls.append(name)
            return function(torch.ones(arguments[0].shape, dtype=arguments[0].dtype))
        indices = tree_leaves(arguments[1], lambda x: isinstance(x, list)) if name.endswith("etitem__") else []
        if name == "nonzero" or any(getattr(index, "dtype", None) == torch.bool for index in indices):
            self.calls.append("nonzero")
            return arguments[0]
        has_host_data = any(x.is_cpu and x.ndim for x in tensors) or any(isinstance(x, list) for x in indices)
        if (has_host_data or name.endswith("tensor")) and not keywords.get("non_blocking"):
            self.calls.append("upload")
        with self.fake_mode:  # Any other operator whose result's shape depends on values raises here.
            result = function(*arguments, **keywords)
        if torch.is_tensor(result) and result.is_cpu:
            self.calls.append("download")
        return result


@pytest.fixture(autouse=True)
def expose_tolist(monkeypatch):
    """The fake tensors' own method would bypass the recorder."""
    monkeypatch.delattr(FakeTensor, "tolist")


@pytest.fixture
def make_task(tiny_model, tmp_path):
    def make(device):
        data = synthetic_dataset.write_dataset(tmp_path / "data")
        options = {"model": tiny_model, "settings": SETTINGS, "device": device, "precision": "fp32"}
        trainer = Trainer("swin-t-o365", data, tmp_path / "run", **options)
        return trainer, PetDinoTask(trainer.recipe, trainer.initial_model, trainer.splits, trainer.runtime, True)

    return make


def make_loop(trainer, task):
    return _TrainingLoop(task, trainer.schedule, trainer.run_directory, trainer.accelerator, lambda *_: None)


def load_step(trainer, task, step):
    return [(item.seed, task.load_batch(item)) for item in trainer.schedule.get_micro_batches(step, 0)]


@needs_cuda_build
def test_recorder_detects_each_kind_of_synchronization():
    with SynchronizationRecorder() as recorder:
        values = torch.ones(3).to(recorder.device, non_blocking=True) * 2
        assert values.is_cuda and not recorder.calls
        values.sum().item(), values.cpu(), values.tolist(), values[values > 0], values.nonzero(), values.to("cpu")
        torch.ones(3).to(recorder.device), torch.tensor([1], device=recorder.device), values[[0, 1]]
    assert recorder.calls == ["item", "cpu", "tolist", "nonzero", "nonzero", "download"] + ["upload"] * 3


@needs_cuda_build
def test_step_reads_only_matching_costs_and_logged_scalars(make_task, monkeypatch):
    """Autograd needs a driver even for fake CUDA tensors, so only the test on a real GPU covers the backward pass."""
    recorder = SynchronizationRecorder()
    monkeypatch.setattr("petdino_core.training.initialization.optimize_network", lambda *_: None)
    trainer, task = make_task("cpu")
    monkeypatch.setattr(Accelerator, "device", recorder.device)
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, _: module)  # It cannot swap fake parameters.
    with recorder:
        tensors = {name: tensor.to(recorder.device) for name, tensor in task.state_dict().items()}
        task.load_state_dict(tensors, assign=True)
        task.cue_banks[0].table = task.cue_banks[0].table.to(recorder.device)
    loop = make_loop(trainer, task)

    def assign_gradients(accelerator, loss):
        for parameter in loop.parameters.values():
            parameter.grad = torch.zeros_like(parameter)

    monkeypatch.setattr(Accelerator, "backward", assign_gradients)
    for step in range(3):  # A visual step with an empty cue bank, one that samples from it, and a text step.
        batches = load_step(trainer, task, step)
        recorder.calls.clear()
        with recorder, torch.no_grad():
            loop.run_step(batches, wait_seconds=0)
            loop.get_requests()
        assert recorder.calls == ["cpu", "tolist"]
    assert task.cue_banks[0].push_counts and batches[0][1].is_text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_step_synchronizes_real_gpu_at_most_three_times(make_task):
    trainer, task = make_task("cuda")
    loop = make_loop(trainer, task)
    for step in range(3):
        batches = [(seed, batch.pin_memory()) for seed, batch in load_step(trainer, task, step)]
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                torch.cuda.set_sync_debug_mode("warn")
                loop.run_step(batches, wait_seconds=0)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        locations = [f"{x.filename}:{x.lineno}" for x in caught if "called a synchronizing" in str(x.message)]
        assert 1 <= len(locations) <= 3, locations
