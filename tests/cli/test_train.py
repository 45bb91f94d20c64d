"""`petdino train` and `petdino_core.train`, in one process."""

import json
import resource
import signal
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest
import synthetic_dataset
import torch
import weights
from accelerate import PartialState
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import BertConfig, BertForMaskedLM, SwinConfig, SwinForImageClassification

import petdino_core
from petdino_core.checkpoints.checkpoint import Checkpoint
from petdino_core.runtime import Runtime
from petdino_core.training import RunDirectory, Settings, Trainer, start_accelerator
from petdino_core.training.pet_dino_task import PetDinoTask

BASE_SETTINGS = {"steps": 6, "visual_steps": 2, "validations": 0, "trackers": [], "make_bank": False, "rate": 1e-3}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return synthetic_dataset.write_dataset(tmp_path_factory.mktemp("data") / "squares", images=14, empty=[13])


@pytest.fixture
def make_trainer(data, tiny_model, tmp_path):
    def make(out="run", data=data, model=tiny_model, precision="fp32", **overrides):
        options = {"model": model, "settings": BASE_SETTINGS | overrides, "precision": precision, "device": "cpu"}
        return Trainer("finetune", data, tmp_path / out, **options)

    return make


@pytest.fixture
def run_train(petdino, data, tiny_model, tmp_path):
    def run(*extra_arguments, recipe="finetune", status=0, data=data, **overrides):
        set_options = [
            part
            for key, value in (BASE_SETTINGS | overrides).items()
            for part in ("--set", f"{key}={json.dumps(value)}")
        ]
        arguments = "--data", data, "--model", tiny_model, "--out", tmp_path / "run", *set_options, *extra_arguments
        return petdino("train", recipe, *arguments, status=status)

    return run


def load_weights(directory):
    return load_file(directory / "model.safetensors")


def test_fine_tuning_learns_both_routes_and_extracts_bank(run_train, petdino, data, tmp_path):
    overrides = {"steps": 240, "rate": 4e-3, "visual_steps": 1, "warmup_steps": 10, "decay_at": [0.9]}
    # The tiny network starts from random weights, and its classes are colours.
    overrides |= {"unfreeze_enhancer_at": 0, "unfreeze_backbone_at": 0, "zoom": 1, "mosaic": 0, "color_jitter": 0}
    val = synthetic_dataset.write_dataset(tmp_path / "val", seed=1)
    result = run_train(
        "--val", val, "--precision", "fp32", validations=1, make_bank=True, trackers=["tensorboard"], **overrides
    )
    output_directory = tmp_path / "run"
    metrics = json.loads((output_directory / "validation.json").read_text())
    assert metrics["visual-g/AP50"] > 30 and metrics["text/AP50"] > 30, metrics
    assert "visual-g/AP50" in result.stdout and "loss" in result.stderr and "left" in result.stderr
    events = EventAccumulator(str(output_directory / "logs")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 241))
    assert events.Scalars("text/AP50")[-1].value == pytest.approx(metrics["text/AP50"])
    rates, waits = events.Scalars("images per second"), events.Scalars("data wait seconds")
    assert len(rates) == 240 and all(0 < wait.value < 4 / rate.value for wait, rate in zip(waits, rates, strict=True))
    bank_path = output_directory / "bank.safetensors"
    assert petdino_core.Bank.load(bank_path).class_names == petdino_core.open_dataset(data).class_names
    assert petdino_core.Bank.load(bank_path).estimate.images == 12
    petdino("detect", data.parent / "0.png", "--model", output_directory, "--bank", bank_path, "--out", "-")


def test_only_unfrozen_parameters_change(make_trainer, tiny_model, tmp_path):
    make_trainer(other_rate=0, backbone_rate=0).run()
    before, after = load_weights(tiny_model), load_weights(tmp_path / "run")
    changed_names = {name for name in before if not torch.equal(before[name], after[name])}
    assert {name.split(".")[0] for name in changed_names} == {"enhancer", "prompt_encoder", "selection", "decoder"}
    assert not any("fusions" in name or "text_layers" in name for name in changed_names)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_run_resumes_to_same_weights_after_sigint(make_trainer, tmp_path, precision):
    overrides = {"precision": precision, "steps": 7, "backbone_rate": 0.1, "batch": 4, "images_per_device": 2}
    make_trainer("uninterrupted", **overrides).run()
    result = make_trainer(**overrides).run(lambda report: report.steps_done == 4 and signal.raise_signal(signal.SIGINT))
    assert (result.finished, result.steps_done) == (False, 4) and not (tmp_path / "run" / "config.json").exists()
    steps = []
    assert make_trainer(**overrides, checkpoint_minutes=0).run(lambda report: steps.append(report.steps_done)).finished
    assert steps == [5, 6, 7]
    torch.testing.assert_close(load_weights(tmp_path / "run"), load_weights(tmp_path / "uninterrupted"), rtol=0, atol=0)


def test_non_finite_loss_stops_run_and_keeps_checkpoint(make_trainer, tmp_path):
    trainer = make_trainer(checkpoint_minutes=0)

    def inject_nan(report):
        if report.steps_done == 2:
            trainer.initial_model.network.backbone.stages[0].embed[1].bias.fill_(torch.nan)  # It is frozen.

    with pytest.raises(petdino_core.PetDinoError, match="not finite at step 3"):
        trainer.run(inject_nan)
    state = torch.load(tmp_path / "run" / "checkpoint.pt")
    assert state["outcome"]["steps_done"] == 2
    assert all(tensor.isfinite().all() for tensor in state["parameters"].values())
    assert make_trainer().run().finished


def test_unreadable_images_are_skipped_and_counted(run_train, tmp_path):
    data = synthetic_dataset.write_dataset(tmp_path / "damaged", images=6)
    for number in (0, 1):
        (data.parent / f"{number}.png").write_bytes((data.parent / f"{number}.png").read_bytes()[:80])
    result = run_train("--val", data, data=data, status=3, keep_best=False)
    assert "unreadable: 2" in result.stderr
    outcome = torch.load(tmp_path / "run" / "checkpoint.pt")["outcome"]
    assert outcome["steps_done"] == 6
    assert all(f"{number}.png" in message for number, message in zip((0, 1), outcome["skipped"], strict=True))
    assert petdino_core.load(tmp_path / "run").prompt_kinds == {"text", "visual"}


def test_directory_of_another_run_is_rejected(run_train, tmp_path):
    run_train(steps=1)
    before = (tmp_path / "run" / "model.safetensors").read_bytes()
    assert "differs in rate" in run_train(steps=1, rate=0.5, status=1).stderr
    other_data = synthetic_dataset.write_dataset(tmp_path / "other", seed=1)
    assert "differs in data" in run_train(steps=1, data=other_data, status=1).stderr
    (tmp_path / "run" / "training.json").unlink()
    assert "not this run's" in run_train(steps=1, status=1).stderr
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == before


def test_copied_job_resumes_and_replaced_images_are_refused(make_trainer, tmp_path):
    data = synthetic_dataset.write_dataset(tmp_path / "job/data", images=5)
    make_trainer("job/run", data, steps=2).run(lambda _: signal.raise_signal(signal.SIGINT))
    copy = (tmp_path / "job").copy(tmp_path / "copy")
    (copy / "run/.partial-0123456789ab.pt").touch()
    steps = []
    make_trainer("copy/run", copy / "data", steps=2).run(lambda report: steps.append(report.steps_done))
    assert steps == [2] and not list(copy.rglob(".partial-*"))
    for path in (copy / "data").glob("*.png"):
        Image.open(path).convert("L").save(path)
    with pytest.raises(petdino_core.PetDinoError, match="differs in images"):
        make_trainer("copy/run", copy / "data", steps=2).run()


def test_changed_model_configuration_and_deleted_checkpoint_are_refused(make_trainer, tiny_model, tmp_path):
    make_trainer(steps=1).run()
    config_path = tiny_model.copy(tmp_path / "model") / "config.json"
    config = json.loads(config_path.read_text())
    config["network"]["short_side"] += 32
    config_path.write_text(json.dumps(config))
    with pytest.raises(petdino_core.PetDinoError, match="differs in network"):
        make_trainer(model=config_path.parent, steps=1)
    (tmp_path / "run/checkpoint.pt").unlink()
    with pytest.raises(petdino_core.PetDinoError, match="finished model without its checkpoint"):
        make_trainer(steps=1)


def test_finished_run_is_validated_again_on_other_images(run_train, tmp_path, monkeypatch):
    monkeypatch.setattr(PetDinoTask, "validate", lambda task: {"images": len(task.splits.validation)})
    data = synthetic_dataset.write_dataset(tmp_path / "data", images=4)
    bank_path = tmp_path / "run/bank.safetensors"
    for count in (3, 2):
        val = synthetic_dataset.write_dataset(tmp_path / f"val{count}", images=count, seed=count)
        run_train("--val", val, data=data, steps=1, validations=1, make_bank=True)
        assert json.loads((tmp_path / "run/validation.json").read_text()) == {"images": count}
        assert petdino_core.Bank.load(bank_path).estimate.images == count

    petdino_core.Bank.load(bank_path).with_thresholds({"red square": 0.123}).save(bank_path, overwrite=True)
    assert "Kept" in run_train("--val", val, data=data, steps=1, make_bank=True).stderr
    assert petdino_core.Bank.load(bank_path).thresholds["red square"] == 0.123
    assert json.loads((tmp_path / "run/validation.json").read_text()) == {}


@pytest.mark.parametrize(
    ("owner", "method", "message"),
    [(PetDinoTask, "forward", "logs"), (RunDirectory, "save_checkpoint", "checkpoint.pt"), (Checkpoint, "save", "run")],
)
def test_failed_write_gives_one_line_error_and_run_resumes(make_trainer, tmp_path, monkeypatch, owner, method, message):
    """A limit on the size of files, set when `method` is called, makes writes fail as a full disk does."""
    trainer = make_trainer(steps=1, trackers=["tensorboard"])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_method = getattr(owner, method)

    def call_with_limit(*arguments):
        # The last limit admits tokenizer.json and not the weights.
        resource.setrlimit(
            resource.RLIMIT_FSIZE, ({"logs": 100, "checkpoint.pt": 9000, "run": 10**6}[message], limits[1])
        )
        return original_method(*arguments)

    monkeypatch.setattr(owner, method, call_with_limit)
    try:
        with pytest.raises(petdino_core.PetDinoError, match=rf"^Cannot write .*{message}: .*too large.*resume\.$"):
            trainer.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        monkeypatch.undo()
    assert [path.name for path in (tmp_path / "run").glob(".*")] in ([], [".lock"])
    assert make_trainer(steps=1).run().finished


def test_out_of_memory_gives_one_line_error(run_train, monkeypatch):
    monkeypatch.setattr(PetDinoTask, "forward", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.\nMore")))
    assert "out of memory at images_per_device=4" in run_train(status=1).stderr.splitlines()[-1]
    monkeypatch.undo()
    run_train(images_per_device=2)


def test_workers_load_batches_concurrently(run_train, monkeypatch):
    barrier = threading.Barrier(3, timeout=30)
    load = PetDinoTask.load_batch

    def load_after_barrier(task, micro_batch):
        barrier.wait()
        return load(task, micro_batch)

    monkeypatch.setattr(PetDinoTask, "load_batch", load_after_barrier)
    assert "Trained" in run_train("--workers", 3, steps=3).stderr


def test_locked_directory_is_rejected(make_trainer):
    trainer = make_trainer()
    with trainer.run_directory.lock(), pytest.raises(petdino_core.PetDinoError, match="Another process"):
        make_trainer().run()


def test_newer_run_format_is_rejected(run_train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "training.json").write_text('{"format_version": 2}')
    assert "format version 2" in run_train(status=1).stderr


def test_second_run_in_one_process_uses_its_own_device(make_trainer, monkeypatch):
    gpu_stand_in = torch.device("meta")
    monkeypatch.setattr(PartialState, "default_device", gpu_stand_in)
    assert start_accelerator(Settings(), Runtime(gpu_stand_in, "fp32")).device == gpu_stand_in
    assert make_trainer().runtime.device == torch.device("cpu")


@pytest.mark.parametrize(
    ("device", "expected_device"), [(None, "cuda:3"), ("cuda", "cuda:3"), ("cuda:0", "cuda:3"), ("cpu", "cpu")]
)
def test_rank_allocates_first_on_its_own_gpu(device, expected_device, data, tmp_path, monkeypatch):
    def report_allocation(*size, device):
        raise InterruptedError(device)

    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch, "empty", report_allocation)
    with pytest.raises(InterruptedError, match=f"^{expected_device}$"):
        Trainer("finetune", data, tmp_path, device=device)


def test_dry_run_shows_plan_and_writes_nothing(run_train, tiny_model, tmp_path):
    plan = " ".join(run_train("--dry-run").stdout.split())
    assert "10 images" in plan and "1 without a box excluded" in plan and "(held out): 3 images" in plan
    assert "6 of 4 images" in plan and tiny_model.name in plan.replace(" ", "")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "epoch=3"], "no field 'epoch'; did you mean 'epochs'?"),
        (["--set", "scratch.wdth=3"], "did you mean 'width'?"),
        (["--set", "scratch.width=100"], "multiple of 32"),
        (["--set", "rate=fast"], "rate: Input should be a valid number"),
        (["--set", "rate"], "KEY=VALUE"),
        (["--set", "batch=1"], "IBP needs two images"),
        (["--set", "images_per_device=1"], "IBP needs two images"),
        (["--set", 'trackers=["abacus"]'], "'abacus' is not installed"),
    ],
)
def test_invalid_settings_give_one_line_error(run_train, arguments, message):
    result = run_train(*arguments, status=2)
    assert message in result.stderr and len(result.stderr.splitlines()) == 1


def test_mixing_recipe_rejects_one_dataset(run_train):
    assert "min_datasets=3, but --data was given 1 times" in run_train(recipe="swin-l-mix", status=2).stderr


@pytest.mark.parametrize("keep_best", [False, True])
def test_held_out_images_include_one_with_a_box(make_trainer, tmp_path, keep_best):
    data = synthetic_dataset.write_dataset(tmp_path / "sparse", images=10, empty=range(2, 10))
    for seed in range(4):
        splits = make_trainer(data=data, background=True, seed=seed, hold_out=0.1, keep_best=keep_best).splits
        assert (len(splits.train[0]), len(splits.validation), splits.validation.box_counts.any()) == (9, 1, True)


def test_recipe_file_extends_base(run_train, tmp_path):
    (tmp_path / "mine.toml").write_bytes(
        b'\xef\xbb\xbfbase = "finetune"\r\nbatch = 1\r\nibp = false\r\nprompt_source = "neck"\r\n'
    )
    run_train(recipe=tmp_path / "mine.toml", steps=2)
    assert json.loads((tmp_path / "run" / "training.json").read_text())["partial_captions"] == 0.5
    assert petdino_core.load(tmp_path / "run").network.config.prompt_source == "neck"


def test_text_only_model_gains_visual_route(make_trainer, tmp_path):
    weights.make_random_checkpoint(replace(weights.TINY, prompt_layers=0, denoising_labels=0)).save(
        tmp_path / "text-only"
    )
    make_trainer(model=tmp_path / "text-only", steps=1).run()
    assert petdino_core.load(tmp_path / "run").prompt_kinds == {"text", "visual"}


def test_from_scratch_loads_pretrained_swin_and_bert(data, tmp_path):
    swin = SwinForImageClassification(SwinConfig(embed_dim=8, depths=[1, 2, 1, 1], num_heads=[1, 1, 2, 2]))
    bert = BertForMaskedLM(BertConfig(hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2))
    swin.save_pretrained(tmp_path / "swin")
    bert.save_pretrained(tmp_path / "bert")
    scratch = {"backbone": str(tmp_path / "swin"), "bert": str(tmp_path / "bert"), "width": 32, "short_side": 64}
    petdino_core.train("small", data, tmp_path / "run", settings=BASE_SETTINGS | {"scratch": scratch})
    tensors = load_weights(tmp_path / "run")
    assert torch.equal(tensors["bert.word_embedding"], bert.bert.embeddings.word_embeddings.weight)
    assert torch.equal(tensors["backbone.stages.0.embed.1.weight"], swin.swin.embeddings.norm.weight)
    assert all(tensor.isfinite().all() for tensor in tensors.values())
