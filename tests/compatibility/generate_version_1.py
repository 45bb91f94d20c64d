"""Write `version_1/`. This runs only at commit 9e0c851, whose internal names and test modules it imports.

It is a record of how the fixtures were made: see README.md.
"""

import json
import os
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from clients import (
    BANK_MODELS,
    CLASS_NAMES,
    FP32_OPTIONS,
    RUN_PROMPT_OPTIONS,
    TEXT_OPTIONS,
    TRAINING_SETTINGS,
    detect_images,
    read_studio_state,
    run_detection,
    start_studio,
    update_knowledge_base,
)
from drawn import write_set
from plugins.test_agentdet import SIZES, VISION, saved
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner
from weights import TINY, random_checkpoint

import petdino_core
from petdino_cli.main import app
from petdino_core.training import Trainer

BUILD_DIRECTORY = Path("/tmp/petdino-v1")
OUTPUT_DIRECTORY = Path(__file__).resolve().parent / "version_1"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", ".", "red", "green", "blue", "square"]
FP32_KEYWORDS = {"device": "cpu", "precision": "fp32"}


def run_command(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def write_expected(name, value):
    Path(f"expected/{name}.json").write_text(json.dumps(value, indent=1) + "\n")


def copy_files(source_directory, output_directory, names):
    Path(output_directory).mkdir(parents=True)
    for name in names:
        shutil.copy(Path(source_directory, name), output_directory)


def write_model():
    """Train the network first, because a bank is fitted only if the model detects its examples."""
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(VOCABULARY)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("temporary/tokenizer.json")
    swin = replace(TINY.swin, width=4, depths=(1, 2, 1, 1))
    bert = replace(TINY.bert, vocabulary=len(VOCABULARY), positions=16)
    config = replace(TINY, swin=swin, bert=bert, ffn_width=32, decoder_layers=1, denoising_labels=16)
    checkpoint = replace(random_checkpoint(config), tokenizer_file=Path("temporary/tokenizer.json"))
    checkpoint.save(Path("temporary/untrained"))
    settings = TRAINING_SETTINGS | {"steps": 240, "rate": 4e-3, "visual_steps": 1, "other_rate": 1, "decay_at": [0.9]}
    options = {"model": "temporary/untrained", "settings": settings, **FP32_KEYWORDS}
    petdino_core.train("finetune", "dataset", "temporary/trained", **options)
    copy_files("temporary/trained", "model", ["config.json", "model.safetensors", "tokenizer.json"])
    detector = petdino_core.load("model", **FP32_KEYWORDS)
    expected = {
        "fingerprint": detector.fingerprint,
        "prompts_fingerprint": detector.prepare(CLASS_NAMES).fingerprint,
        "detections": detect_images(run_command, *TEXT_OPTIONS, "--model", "model"),
    }
    write_expected("model", expected)


def write_training_run():
    def interrupt_after_step_4(report):
        if report.steps_done == 4:
            signal.raise_signal(signal.SIGINT)

    options = {"model": "model", "settings": TRAINING_SETTINGS | {"trackers": []}, **FP32_KEYWORDS}
    assert not Trainer("finetune", "dataset", "training_run", **options).run(interrupt_after_step_4).finished
    shutil.copytree("training_run", "temporary/resumed")
    petdino_core.train("finetune", "dataset", "temporary/resumed", **options)
    shutil.copy("temporary/resumed/model.safetensors", "expected/resumed_weights.safetensors")


def write_padded_dataset():
    """Boxes with a margin, which the box correction learns, so that the fitted bank beats the plain one."""
    labels_path = shutil.copytree("dataset", Path("temporary/padded")) / "labels.json"
    labels = json.loads(labels_path.read_text())
    for annotation in labels["annotations"]:
        x, y, width, height = annotation["bbox"]
        annotation["bbox"] = [x - 2, y - 2, width + 10, height + 10]
    labels_path.write_text(json.dumps(labels))


def write_banks():
    options_by_bank = {
        "plain": ["dataset", "--plain"],
        "fitted": ["temporary/padded", "--negative", "blue square", "--tile", 0],
        "tiled": ["dataset", "--plain", "--tile", 64, "--shots", 2],
        "lite": ["dataset", "--shots", 2, "--tile", 0],
    }
    for name, model in BANK_MODELS.items():
        path = f"banks/{name}.safetensors"
        options = [*options_by_bank[name], "--model", model, *FP32_OPTIONS]
        run_command("extract-prompts", *options, "--out", path)
        prompts = petdino_core.load(model, **FP32_KEYWORDS).prepare(bank=petdino_core.Bank.load(path))
        expected = {
            "description": json.loads(run_command("show-bank", path, "--json").stdout),
            "prompts_fingerprint": prompts.fingerprint,
            "detections": detect_images(run_command, "--bank", path),
        }
        write_expected(f"bank_{name}", expected)
    fitted = petdino_core.Bank.load("banks/fitted.safetensors")
    assert fitted.kind == "fitted" and fitted.box_fit is not None
    assert fitted.thresholds and fitted.estimate and len(fitted.negatives)


def write_studio_work():
    def run_job(path, body):
        request_json(path, body)
        while (job := request_json("/api/job"))["state"] == "running":
            time.sleep(0.1)
        assert job["state"] == "done", job

    with start_studio() as request_json:
        run_job("/api/open", {"path": "banks/fitted.safetensors"})
        overview = request_json("/api/overview")
        work = overview["work"]
        image_ids = {name: image_id for image_id, name in overview["images"]}
        work["classes"][0]["threshold"] = 0.35
        work["classes"].append({"id": "named", "name": "blue"})
        class_id = work["classes"][0]["id"]
        x, y, width, height = json.loads(Path("dataset/labels.json").read_text())["annotations"][0]["bbox"]
        example_marks = [
            {"kind": "example", "owner": class_id, "box": [x, y, x + width, y + height]},
            {"kind": "not", "box": [70.5, 2, 95, 20]},
        ]
        correction_marks = [
            {"kind": "accepted", "owner": class_id, "box": [5, 5, 30.25, 30]},
            {"kind": "accepted", "owner": "named", "box": [40, 40, 90, 90], "crowd": True},
            {"kind": "removed", "box": [60, 5, 85, 30]},
        ]
        work["sheets"] = {
            image_ids["0.png"]: {"marks": example_marks},
            image_ids["1.png"]: {"marks": correction_marks, "done": True},
        }
        request_json("/api/work", work)
        run_job("/api/run", {"path": "temporary/studio_run", "formats": []})
    with start_studio() as request_json:
        write_expected("studio", read_studio_state(request_json))


def write_pretrained_models():
    torch.manual_seed(0)
    dino_config = transformers.Dinov2Config(**VISION, initializer_range=0.1)
    saved(transformers.Dinov2Model(dino_config), Path("agentdet/pretrained/dino"))
    language_config = transformers.Qwen3Config(**SIZES, num_key_value_heads=1, head_dim=16, vocab_size=11)
    saved(transformers.Qwen3ForCausalLM(language_config), Path("agentdet/pretrained/language"))
    text_config = SIZES | {"vocab_size": 11, "bos_token_id": 0, "eos_token_id": 10}
    clip_config = transformers.CLIPConfig(text_config=text_config, vision_config=VISION, projection_dim=4)
    saved(transformers.CLIPModel(clip_config), Path("agentdet/pretrained/clip"))


# `anchored` makes local paths absolute. Without it they are stored as given, as Hub ids are, so the fixtures can move.
@patch("petdino_agentdet.pretrained.anchored", str)
@patch("petdino_agentdet.training.anchored", str)
def write_agentdet():
    Path("temporary/attributes.txt").write_text("red square: red corner, red side\nblue square: blue corner\n")
    attribute_options = ["--attributes", "temporary/attributes.txt", "--clip", "agentdet/pretrained/clip"]
    options_by_name = {"plain": [], "attributes": [*attribute_options, "--novel", "blue square", "--shots", 1]}
    for name, options in options_by_name.items():
        path = f"agentdet/knowledge_{name}.safetensors"
        common_options = ["--dino", "agentdet/pretrained/dino", "--side", 64, "--capacity", 1000, *FP32_OPTIONS]
        run_command("agentdet", "build-kb", "dataset", "--out", path, *options, *common_options)
        update_knowledge_base(run_command, path, f"expected/updated_knowledge_{name}.safetensors")

    settings = [
        "steps=200",
        "rate=0.01",
        "alignment_epochs=30",
        "alignment_rate=0.01",
        "qformer_rate_multiple=0.3",
        "trackers=[]",
        "parts.language=agentdet/pretrained/language",
        "parts.vision=agentdet/pretrained/dino",
        "parts.side=64",
        "parts.qformer_width=32",
        "parts.qformer_layers=1",
    ]
    options = ["--data", "dataset", "--kb", "agentdet/knowledge_plain.safetensors", *FP32_OPTIONS]
    options += [f"--set={setting}" for setting in settings]
    run_command("agentdet", "train", "small", "--out", "temporary/agentdet", *options)
    copy_files("temporary/agentdet", "agentdet/model", ["config.json", "model.safetensors", "knowledge.safetensors"])
    expected = {
        "fingerprint": petdino_core.load("agentdet/model", **FP32_KEYWORDS).fingerprint,
        "detections": detect_images(run_command, *TEXT_OPTIONS, "--model", "agentdet/model"),
    }
    write_expected("agentdet", expected)


def main():
    BUILD_DIRECTORY.mkdir()
    os.chdir(BUILD_DIRECTORY)
    for name in "temporary", "expected", "banks":
        Path(name).mkdir()
    write_set(Path("dataset"), 12)
    write_set(Path("unlabelled"), 2, seed=2).unlink()
    write_model()
    write_training_run()
    write_padded_dataset()
    write_banks()
    for run_name in RUN_PROMPT_OPTIONS:
        run_detection(run_command, run_name)
    write_studio_work()
    write_pretrained_models()
    write_agentdet()
    shutil.copytree(BUILD_DIRECTORY, OUTPUT_DIRECTORY, ignore=shutil.ignore_patterns("temporary", "*.lock"))


if __name__ == "__main__":
    main()
