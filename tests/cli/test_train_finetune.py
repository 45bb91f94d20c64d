"""`finetune`: its schedule, its stages, its held-out images and the weights that it returns."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import synthetic_dataset
import torch
from compatibility.clients import TRAINING_SETTINGS
from safetensors.torch import load_file

import petdino_core
from petdino_core.model.config import NetworkConfig
from petdino_core.training import Trainer, read_settings
from petdino_core.training.pet_dino_task import PetDinoTask
from petdino_core.training.recipe import RECIPE_DIRECTORY, Recipe

SETTINGS = {"steps": 5, "validations": 5, "trackers": [], "make_bank": False, "batch": 2}


@pytest.fixture
def data(tmp_path):
    return synthetic_dataset.write_dataset(tmp_path / "data", images=5)


@pytest.fixture
def make_trainer(data, tiny_model, tmp_path):
    def make(out="run", data=data, val=None, **overrides):
        options = {"model": tiny_model, "settings": SETTINGS | overrides, "precision": "fp32", "device": "cpu"}
        return Trainer("finetune", data, tmp_path / out, val=val, **options)

    return make


@pytest.fixture
def set_scores(monkeypatch):
    """Make the validations return these (visual, text) APs in turn, and then zeros."""

    def set_scores(*scores):
        metrics = iter({"visual-g/AP": visual, "text/AP": text} for visual, text in scores)
        monkeypatch.setattr(PetDinoTask, "validate", lambda _: next(metrics, {}))

    return set_scores


def run_with_snapshots(trainer):
    """Return the result, and the weights after each step from 0."""
    snapshots = []

    def take_snapshot(_=None):
        snapshots.append({name: x.clone() for name, x in trainer.initial_model.network.state_dict().items()})

    take_snapshot()
    return trainer.run(take_snapshot), snapshots


def assert_saved_weights(directory, expected):
    torch.testing.assert_close(load_file(directory / "model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "config", "image_count", "expected"),
    [
        ({}, NetworkConfig(), 4, (1e-4, 100)),
        ({}, NetworkConfig(), 400, (1e-4, 1200)),
        ({}, NetworkConfig(width=128, enhancer_layers=1, decoder_layers=2), 16, (8e-4, 200)),
        ({"rate": 1e-4, "epochs": 12}, NetworkConfig(width=128), 16, (1e-4, None)),
    ],
)
def test_schedule_follows_network_and_image_count_unless_set(overrides, config, image_count, expected):
    recipe = read_settings(Recipe, "finetune", RECIPE_DIRECTORY, overrides).resolve_schedule(config, image_count)
    assert (recipe.rate, recipe.steps) == pytest.approx(expected)


def test_modules_unfreeze_in_stages_and_best_weights_are_kept(make_trainer, set_scores, tmp_path):
    # Step 4 has the highest sum, but its text AP is below the start's. Step 3 ties with step 2.
    set_scores((10, 10), (11, 10), (20, 20), (20, 20), (90, 9), (15, 15))
    result, snapshots = run_with_snapshots(make_trainer())
    assert (result.finished, result.steps_done, result.selected_step) == (True, 5, 3)
    assert_saved_weights(tmp_path / "run", snapshots[3])

    def list_changed_modules(step):
        names = [name for name, tensor in snapshots[step].items() if not torch.equal(tensor, snapshots[0][name])]
        return {name[:17] if name.startswith("backbone") else name.split(".")[0] for name in names}

    heads = {"prompt_encoder", "selection", "decoder"}
    assert list_changed_modules(1) == heads
    assert list_changed_modules(3) == heads | {"neck", "enhancer"}
    assert list_changed_modules(5) == heads | {"neck", "enhancer", "backbone.stages.2", "backbone.stages.3"}


def test_harmful_training_stops_early_and_returns_starting_weights(petdino, data, tiny_model, set_scores, tmp_path):
    set_scores((10, 10))
    settings = "--set=steps=10", "--set=make_bank=false"
    for _ in range(2):  # The rerun trains nothing.
        result = petdino(
            "train", "finetune", "--data", data, "--model", tiny_model, "--out", tmp_path / "run", *settings
        )
        assert "the model has the starting weights" in result.stderr
        assert torch.load(tmp_path / "run/checkpoint.pt")["outcome"]["steps_done"] == 5
        assert_saved_weights(tmp_path / "run", load_file(tiny_model / "model.safetensors"))


def test_run_stopped_at_every_step_equals_uninterrupted_run(make_trainer, monkeypatch, tmp_path):
    def score_weights(task):
        """A function of the weights alone, which rises and falls."""
        checksum = sum(parameter.detach().double().sum().item() for parameter in task.parameters())
        scores.append(checksum * 1e3 % 1 if scores else 0)
        return {"text/AP": scores[-1]}

    monkeypatch.setattr(PetDinoTask, "validate", score_weights)
    scores = []
    expected_result = make_trainer("uninterrupted").run()
    expected_scores = scores
    scores = []
    results = [make_trainer().run(lambda _: signal.raise_signal(signal.SIGINT)) for _ in range(5)]
    assert [result.finished for result in results] == [False] * 4 + [True]
    assert results[-1] == expected_result and scores == expected_scores
    assert_saved_weights(tmp_path / "run", load_file(tmp_path / "uninterrupted/model.safetensors"))


def test_unfinished_run_rejects_other_validation(make_trainer, set_scores, tmp_path):
    set_scores()
    first, second = (synthetic_dataset.write_dataset(tmp_path / f"val{seed}", images=2, seed=seed) for seed in (1, 2))
    make_trainer(val=first).run(lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(petdino_core.PetDinoError, match="differs in validation data"):
        make_trainer(val=second).run()
    with pytest.raises(petdino_core.PetDinoError, match="differs in validations"):
        make_trainer(val=first, validations=2).run()


def test_copies_of_training_images_are_never_held_out(make_trainer, data, tmp_path):
    # With the same seed, the first five images are copies of the training images.
    overlapping = synthetic_dataset.write_dataset(tmp_path / "val", images=7)
    assert [sample.name for sample in make_trainer(val=overlapping).splits.validation] == ["5.png", "6.png"]
    splits = make_trainer(val=data).splits
    assert (splits.is_held_out, len(splits.train[0]), len(splits.validation)) == (True, 4, 1)
    splits = make_trainer(data=[overlapping, data], hold_out=0.9).splits
    assert {sample.name for sample in splits.validation} == {"5.png", "6.png"}
    with pytest.raises(petdino_core.PetDinoError, match="has a copy"):
        make_trainer(data=[data, overlapping])


def test_holding_out_loses_no_class(make_trainer, tmp_path, caplog):
    for seed in range(3):
        splits = make_trainer(seed=seed, hold_out=0.9).splits
        assert splits.train[0].count_boxes_by_class().all() and splits.bank_dataset is splits.train[0]
    data = synthetic_dataset.write_dataset(tmp_path / "distinct", images=3)
    labels = json.loads(data.read_text())
    first_boxes = [box for box in labels["annotations"] if box["category_id"] == box["image_id"] + 1]
    data.write_text(json.dumps(labels | {"annotations": first_boxes}))
    make_trainer(data=data, steps=1, make_bank=True).run()
    assert "is held out, so only the bank learns it" in caplog.text
    assert not petdino_core.Bank.load(tmp_path / "run/bank.safetensors").missing


def test_version_1_run_keeps_its_recipe_and_rejects_changes(tmp_path):
    fixtures = Path(__file__).parents[1] / "compatibility/version_1"
    run_directory = shutil.copytree(fixtures / "training_run", tmp_path / "run")
    (tmp_path / "mine.toml").write_text('base = "finetune"')

    def make_trainer(recipe="finetune", **overrides):
        options = {"model": fixtures / "model", "settings": TRAINING_SETTINGS | overrides, "device": "cpu"}
        return Trainer(recipe, fixtures / "dataset", run_directory, **options)

    for name, value in ("mosaic", 0.5), ("rate", 0.5):
        with pytest.raises(petdino_core.PetDinoError, match=f"differs in {name};"):
            make_trainer(**{name: value})
    assert make_trainer().run(lambda _: signal.raise_signal(signal.SIGINT)).steps_done == 5
    recipe = make_trainer(tmp_path / "mine.toml").recipe
    assert (recipe.keep_best, recipe.mosaic, recipe.crop, recipe.hold_out) == (False, 0, True, 0.1)
