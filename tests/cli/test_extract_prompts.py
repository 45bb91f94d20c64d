import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from synthetic_dataset import COLORS, write_dataset

from petdino_core import Bank


@pytest.fixture
def annotation_file(tmp_path):
    return write_dataset(tmp_path / "set", images=5, empty=(4,))


@pytest.fixture
def extract(petdino, tiny_model, tmp_path):
    def run_command(dataset, *options, status=0):
        out = tmp_path / "bank.safetensors"
        return petdino("extract-prompts", dataset, "--out", out, "--model", tiny_model, *options, status=status), out

    return run_command


def test_bank_is_extracted_shown_and_used(petdino, extract, tmp_path):
    annotation_file = write_dataset(tmp_path / "set", images=9, empty=(8,))
    result, out = extract(annotation_file)
    assert petdino("show-bank", out).stdout == result.stdout
    assert all(text in result.stdout for text in (*COLORS, "Threshold", "AP50", "left out: 1"))
    described = json.loads(petdino("show-bank", out, "--json").stdout)
    assert sorted(origin["name"] for origin in described["origins"]) == [f"{index}.png" for index in range(8)]
    lines = petdino("detect", annotation_file.parent / "0.png", "--bank", out, "--out", "-", "--threshold", 0).stdout
    assert {detection["label"] for detection in json.loads(lines)["detections"]} <= set(COLORS)


def test_plain_bank_has_no_estimate_and_replacing_needs_overwrite(extract, annotation_file):
    _, out = extract(annotation_file, "--plain")
    before = out.read_bytes()
    assert Bank.load(out).is_plain_mean and Bank.load(out).estimate is None
    assert "--overwrite" in extract(annotation_file, status=1)[0].stderr and out.read_bytes() == before
    extract(annotation_file, "--plain", "--overwrite", "--tile", 64)
    assert Bank.load(out).tile == 64


def test_negative_class_and_add_to(extract, annotation_file, tmp_path):
    _, out = extract(annotation_file, "--plain", "--negative", "blue square")
    bank = Bank.load(out)
    assert bank.class_names == ("red square", "green square") and len(bank.negatives)
    extract(write_dataset(tmp_path / "more", images=3, seed=1), "--plain", "--add-to", out, "--overwrite")
    extended = Bank.load(out)
    assert extended.class_names == tuple(COLORS) and len(extended.origins) == len(bank.origins) + 3


def test_unreadable_image_is_skipped_and_listed(extract, annotation_file):
    image = annotation_file.parent / "1.png"
    image.write_bytes(image.read_bytes()[:80])
    result, out = extract(annotation_file, "--plain", status=3)
    assert "1.png" in result.stdout and len(Bank.load(out).origins) == 3


def test_input_errors_print_one_line(petdino, extract, annotation_file, tmp_path):
    empty_dataset = write_dataset(tmp_path / "empty_dataset", images=2, empty=(0, 1))
    results = {
        "no class 'dust'": extract(annotation_file, "--negative", "dust", status=2)[0],
        "too small": extract(annotation_file, "--tile", 5, status=2)[0],
        "box": extract(empty_dataset, status=1)[0],
        "is a directory": petdino("extract-prompts", annotation_file, "--out", tmp_path, status=2),
        "no such bank": petdino("show-bank", tmp_path / "absent", status=1),
        "not a bank": petdino("show-bank", annotation_file, status=1),
    }
    for text, result in results.items():
        assert result.stderr.splitlines()[-1].startswith("Error: ") and text in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("is_model_in_job", [True, False])
def test_moved_job_gives_same_bank_without_absolute_paths(petdino, tiny_model, tmp_path, monkeypatch, is_model_in_job):
    job = tmp_path / "job"
    write_dataset(job / "first", images=5)
    write_dataset(job / "second", images=2, seed=1)
    (job / "first/4.png").write_bytes((job / "first/4.png").read_bytes()[:80])
    model = tiny_model.copy(job / "model") if is_model_in_job else tiny_model
    petdino("extract-prompts", job / "first", "--model", model, "--out", job / "bank.safetensors", status=3)
    assert b'"/' not in load_file(job / "bank.safetensors")["description"].numpy().tobytes()
    assert str(tmp_path.parent).encode() not in (job / "bank.safetensors").read_bytes()

    def add_to_bank(job):
        petdino("extract-prompts", job / "second", "--add-to", job / "bank.safetensors", "--out", job / "new")
        description = json.loads(petdino("show-bank", job / "new", "--json").stdout)
        assert Bank.load(job / "new").model == str(job / "model" if is_model_in_job else tiny_model)
        (job / "new").unlink()
        return description | {"model": None}

    expected = add_to_bank(job)
    monkeypatch.setenv("PETDINO_CACHE", str(tmp_path / "empty-cache"))
    (tmp_path / "other").mkdir()
    assert add_to_bank(job.move(tmp_path / "other/renamed")) == expected
    assert expected["estimate"]["images"] == 6


def test_adding_reviewed_run_equals_fresh_extraction(petdino, extract, tiny_model, tmp_path):
    _, out = extract(write_dataset(tmp_path / "first", images=4))
    corrected = write_dataset(tmp_path / "all", images=7)
    document = json.loads(corrected.read_text())
    document["annotations"] = [box | {"category_id": min(box["category_id"], 2)} for box in document["annotations"]]
    document["annotations"][0]["bbox"][0] += 3
    corrected.write_text(json.dumps(document))
    petdino("detect", corrected.parent, "--bank", out, "--keep-labels", corrected, "--out", tmp_path / "found")
    extract(tmp_path / "found", "--add-to", out, "--overwrite")
    petdino("extract-prompts", tmp_path / "found", "--model", tiny_model, "--out", tmp_path / "fresh")
    assert Bank.load(out).describe() == Bank.load(tmp_path / "fresh").describe()
    assert torch.equal(Bank.load(out).prompts, Bank.load(tmp_path / "fresh").prompts)


def test_two_ranks_match_one(extract, tiny_model, tmp_path):
    annotation_file = write_dataset(tmp_path / "set", images=9)
    image = annotation_file.parent / "1.png"
    image.write_bytes(image.read_bytes()[:80])
    options = ["--device", "cpu", "--precision", "fp32", "--batch-size", "2", "--workers", "1"]
    single_result, single_path = extract(annotation_file, *options, status=3)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "-m", "petdino_cli", "extract-prompts", annotation_file, "--model", tiny_model]
    command += ["--out", tmp_path / "ranks.safetensors", *options]
    result = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert result.stdout.count(single_result.stdout.splitlines()[0]) == 1, result.stderr
    expected = Bank.load(single_path)
    actual = Bank.load(tmp_path / "ranks.safetensors")
    assert len(actual.origins) == 8 and len(actual.skipped) == 1 and actual.estimate.images == 8
    assert actual.describe() == expected.describe()
    torch.testing.assert_close(actual.vectors, expected.vectors, atol=1e-4, rtol=0)
