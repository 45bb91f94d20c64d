"""Loading checkpoints in each supported layout, and rejecting invalid ones."""

import json
import shlex
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
import synthetic_dataset
import torch
import weights
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import petdino_core
from petdino_core import PetDinoError
from petdino_core.checkpoints import sources

IMAGE = weights.REFERENCE / "images" / "chelsea.png"


@pytest.fixture(scope="module")
def state():
    return weights.make_shallow_state_dict()


class HistoryBuffer:
    """A mock of mmengine's log buffer."""

    def __init__(self):
        self.history, self.eta = np.arange(3.0), np.float64(1)


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copyfile, (__file__, str(self.path))


def test_mmengine_checkpoint_loads_without_mmengine(tmp_path, state):
    with pytest.MonkeyPatch.context() as patch:
        module = "mmengine.logging.history_buffer"
        for name in ("mmengine", "mmengine.logging", module):
            patch.setitem(sys.modules, name, types.SimpleNamespace(HistoryBuffer=HistoryBuffer))
        patch.setattr(HistoryBuffer, "__module__", module)
        content = {"state_dict": state, "message_hub": {"loss": HistoryBuffer()}}
        torch.save(content, tmp_path / "run.pth")
    network = petdino_core.load(tmp_path / "run.pth", device="cpu", precision="fp32").network
    assert torch.equal(network.enhancer.level_embedding, state["level_embed"])
    assert (network.config.decoder_layers, network.config.swin.depths) == (1, (1, 1, 1, 1))


def test_real_mmengine_file_is_unpickled_before_validation():
    with pytest.raises(PetDinoError, match=r"tensor backbone\.stages\S+ is missing"):
        petdino_core.load(weights.REFERENCE / "mmengine_wrapper.pth")


def test_pickled_code_does_not_run(tmp_path, state):
    torch.save({"state_dict": state, "meta": CreatesFileWhenUnpickled(tmp_path / "marker")}, tmp_path / "run.pth")
    assert petdino_core.load(tmp_path / "run.pth").prompt_kinds == {"text", "visual"}
    assert not (tmp_path / "marker").exists()


def test_non_zip_checkpoint_is_rejected_without_running_its_code(tmp_path):
    content = {"state_dict": {}, "meta": CreatesFileWhenUnpickled(tmp_path / "marker")}
    torch.save(content, tmp_path / "legacy.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(PetDinoError, match=r"legacy\.pth is in PyTorch's legacy non-zip format"):
        petdino_core.load(tmp_path / "legacy.pth")
    assert not (tmp_path / "marker").exists()


def test_suggested_command_converts_a_non_zip_checkpoint(tmp_path, state):
    path = tmp_path / "user's legacy file.pth"
    torch.save({"state_dict": state}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(PetDinoError) as raised:
        petdino_core.load(path)
    arguments = shlex.split(str(raised.value).partition(": python ")[2])
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)
    checkpoint = sources.read_checkpoint(tmp_path / "converted.pth")
    assert torch.equal(checkpoint.tensors["enhancer.level_embedding"], state["level_embed"])


def test_mm_grounding_dino_checkpoint_supports_only_text_prompts(tmp_path, state):
    text_only = {name: tensor for name, tensor in state.items() if not name.startswith("visual_")}
    text_only["language_model.language_backbone.body.model.embeddings.position_ids"] = torch.arange(512)[None]
    torch.save({"state_dict": text_only}, tmp_path / "mm.pth")
    assert petdino_core.load(tmp_path / "mm.pth").prompt_kinds == {"text"}


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda tensors: tensors.pop("decoder.norm.bias"), "decoder.norm.bias is missing"),
        (lambda tensors: tensors.update(extra=torch.zeros(1)), "extra is unexpected"),
        (lambda tensors: tensors.update({"decoder.norm.bias": torch.zeros(3)}), r"shape \[3\], expected \[32\]"),
    ],
)
def test_mismatched_tensor_is_rejected_by_name(tmp_path, tiny_model, mutate, message):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    tensors = load_file(tiny_model / "model.safetensors")
    mutate(tensors)
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(PetDinoError, match=message):
        petdino_core.load(directory)


def test_fingerprint_depends_only_on_the_weights(tmp_path, tiny_model):
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    weights.make_random_checkpoint(seed=1).save(tmp_path / "other")
    fingerprint = petdino_core.load(tiny_model, precision="fp32").fingerprint
    assert petdino_core.load(moved, precision="bf16").fingerprint == fingerprint
    assert weights.make_random_checkpoint().fingerprint == fingerprint
    assert petdino_core.load(tmp_path / "other").fingerprint != fingerprint


def test_checkpoint_round_trips(tiny_model):
    reopened = sources.read_checkpoint(tiny_model)
    original = weights.make_random_checkpoint()
    assert len({path.stat().st_mode for path in tiny_model.iterdir()}) == 1
    assert reopened.config == original.config
    torch.testing.assert_close(reopened.tensors, original.tensors, rtol=0, atol=0)


def test_tokenizer_is_copied_unchanged_and_its_padding_and_truncation_are_ignored(petdino, tmp_path, tiny_model):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.enable_padding(length=8)
    tokenizer.enable_truncation(1)
    tokenizer.save(str(source / "tokenizer.json"), pretty=False)
    sources.read_checkpoint(source).save(tmp_path / "copy")
    assert (tmp_path / "copy/tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    detect = "detect", IMAGE, "--text", "traffic light", "--threshold", 0, "--out", "-", "--model"
    assert petdino(*detect, tmp_path / "copy").stdout == petdino(*detect, tiny_model).stdout


def dump_config(**network):
    return json.dumps({"plugin": "pet-dino", "format_version": 1, "network": network})


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", json.dumps({"plugin": "pet-dino", "format_version": 2}), "upgrade petdino"),
        ("config.json", json.dumps({"plugin": "pet-dino", "format_version": 1}), "invalid network=None"),
        ("config.json", dump_config(widht=32), "invalid network.widht=32"),
        ("config.json", dump_config(swin={"windows": 7}), "invalid network.swin.windows=7"),
        ("config.json", dump_config(queries="many"), "invalid network.queries='many'"),
        ("config.json", dump_config(heads=3), "heads must be even"),
        ("config.json", json.dumps({"plugin": "absent"}), "No plugin 'absent'"),
        ("config.json", json.dumps({"model_type": "bert"}), "model_type='bert'"),
        ("config.json", "{", "not a JSON object"),
        ("model.safetensors", "truncated", "corrupt or incomplete"),
        ("tokenizer.json", "truncated", "not a valid tokenizer"),
    ],
)
def test_invalid_model_directory_gives_one_line_error(petdino, tmp_path, tiny_model, file, content, message):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    (directory / file).write_text(content)
    result = petdino("detect", IMAGE, "--text", "cat", "--model", directory, "--out", "-", status=1)
    assert message in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04 truncated"])
def test_invalid_checkpoint_file_is_named_in_error(tmp_path, content):
    (tmp_path / "download.pth").write_bytes(content)
    with pytest.raises(PetDinoError, match=r"download\.pth is not a checkpoint"):
        petdino_core.load(tmp_path / "download.pth")


@pytest.mark.parametrize("model", ["swin_t", "runs/best.pth", "./no/such/directory"])
def test_unknown_model_error_lists_the_choices(model):
    with pytest.raises(PetDinoError, match=r"No checkpoint .*swin-t.*--model lite"):
        petdino_core.load(model)


def test_train_does_not_list_lite_as_a_choice(petdino, tmp_path):
    annotation_file = synthetic_dataset.write_dataset(tmp_path / "squares")
    arguments = "--data", annotation_file, "--model", "lite", "--out", tmp_path / "run"
    message = petdino("train", "finetune", *arguments, status=1).stderr
    choices = message.partition("No checkpoint 'lite': ")[2].strip()
    assert choices == "expected swin-t, a .pth file, a model directory or a Hub id."
