import re
import shutil
import subprocess
import sys

import layouts
import pytest
from evaluation_helpers import assert_same_results, read_json, write_mixed_size_dataset
from fake_detector import FakeDetector
from layouts import CLASSES, SPLITS
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import petdino_core
from petdino_datasets import odinw

KILLED_COMMAND = """
import itertools, os, signal
from petdino_cli.main import main
from petdino_core.pet_dino import PetDino

predict_batch = PetDino.predict_batch
call_counter = itertools.count()

def predict_or_kill(*arguments):
    if next(call_counter) == 2 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return predict_batch(*arguments)

PetDino.predict_batch = predict_or_kill
main()
"""


def launch_two_ranks(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


@pytest.fixture
def fake_model(monkeypatch):
    """Load a `FakeDetector` for any --model."""
    monkeypatch.setattr(petdino_core, "load", lambda name, *_, **__: type("Named", (FakeDetector,), {"name": name})())


@pytest.mark.parametrize("protocol", ["visual-g", "visual-i", "text"])
def test_default_precision_is_float32_and_ap_matches_pycocotools(protocol, petdino, tiny_model, tmp_path):
    out = tmp_path / "out"
    petdino("eval", layouts.write_voc(tmp_path / "set"), "--protocol", protocol, "--model", tiny_model, "--out", out)
    metrics = read_json(out / "metrics.json")
    assert (metrics["precision"], metrics["split"], metrics["seed"], metrics["images_missing"]) == ("fp32", "val", 0, 0)
    assert len(read_json(out / "coco_results.json")) == 2 * 40 * (2 if protocol == "visual-i" else 3)
    ground_truth = COCO(out / "coco_ground_truth.json")
    scorer = COCOeval(ground_truth, ground_truth.loadRes(str(out / "coco_results.json")), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    assert [metrics["AP"], metrics["AP50"]] == pytest.approx(100 * scorer.stats[:2])


def test_bank_selects_its_model_and_its_kind_is_reported(petdino, tiny_model, tmp_path):
    root, bank = layouts.write_voc(tmp_path / "set"), tmp_path / "bank.safetensors"
    petdino_core.load(tiny_model).extract_prompts(petdino_core.open_dataset(root), fit=False, tile=128).save(bank)
    result = petdino("eval", root, "--protocol", "visual-g", "--bank", bank, "--out", tmp_path / "out")
    assert read_json(tmp_path / "out/metrics.json")["model"] == str(tiny_model)
    assert "Bank: plain (the paper's mean), in tiles of 128 px." in result.stdout


def test_other_dataset_needs_overwrite(petdino, fake_model, tmp_path):
    options = "--protocol", "text", "--out", tmp_path / "out"
    petdino("eval", layouts.write_coco(tmp_path / "first"), *options)
    second = layouts.write_coco(tmp_path / "second", {"val": SPLITS["train"]})
    assert "differs in dataset" in petdino("eval", second, *options, status=1).stderr
    petdino("eval", second, *options, "--overwrite")
    assert read_json(tmp_path / "out/metrics.json")["dataset"] == "second"


def test_model_remarks_are_printed(petdino, fake_model, tmp_path, monkeypatch):
    monkeypatch.setattr(FakeDetector, "remarks", lambda self: [f"Looked at {self.encodings} images."])
    result = petdino("eval", layouts.write_coco(tmp_path), "--protocol", "text", "--out", tmp_path / "out")
    assert "Looked at 2 images." in result.stderr


def test_results_keep_source_ids(petdino, fake_model, tmp_path):
    root = layouts.write_roboflow(tmp_path / "set")
    result = petdino("eval", root, "--protocol", "visual-i", "--out", tmp_path / "out")
    best = [r for r in read_json(tmp_path / "out/coco_results.json") if r["score"] > 0.9]
    boxes = read_json(root / "valid/_annotations.coco.json")["annotations"]
    actual, expected = (sorted((r["image_id"], r["category_id"], r["bbox"]) for r in rows) for rows in (best, boxes))
    assert actual == expected
    for text in ("Example object ignored", "100 detections per image and class", "lime"):
        assert text in result.stdout


def test_report_shows_worst_image_and_escapes_class_names(petdino, fake_model, tmp_path):
    root = layouts.write_coco(tmp_path / "set")
    file = root / "annotations/instances_val2017.json"
    file.write_text(file.read_text().replace("lime", "<b>lime[/b]"))
    result = petdino("eval", root, "--protocol", "visual-g", "--out", tmp_path / "out")
    page = (tmp_path / "out/evaluation.html").read_text()
    assert "No prompt, so AP 0: <b>lime[/b]" in result.stderr
    assert "&lt;b&gt;lime" in page and "<b>" not in page
    assert (page.count("<svg"), page.count("<img")) == (4, 1)
    assert "1 found, 0 false, 1 missed" in page and "d.png" in page and "the paper&#39;s mean" in page


def test_missing_and_corrupt_images_are_excluded_and_reported(petdino, fake_model, tmp_path):
    root = layouts.write_coco(tmp_path / "set", {"val": SPLITS["train"] | SPLITS["val"]})
    (root / "val2017/a.png").unlink()
    corrupt = root / "val2017/b.png"
    corrupt.write_bytes(corrupt.read_bytes()[:100])
    result = petdino("eval", root, "--protocol", "text", "--out", tmp_path / "out", status=3)
    metrics = read_json(tmp_path / "out/metrics.json")
    assert (metrics["AP"], metrics["images"], metrics["images_missing"]) == (100, 2, 1)
    assert "b.png" in metrics["images_unreadable"][0] and "a.png" in result.stderr and "b.png" in result.stderr


def test_suite_prints_every_dataset_and_paper_result(petdino, fake_model, tmp_path):
    root = layouts.write_odinw(tmp_path / "odinw", odinw.FOLDERS.values())
    lines = petdino("eval", root, "--protocol", "visual-i", "--out", tmp_path / "out").stdout.splitlines()
    rows = [" ".join(line.split()) for line in lines]
    assert {f"{name} 2 100.0 100.0" for name in odinw.FOLDERS} <= set(rows)
    assert {"Mean COCO AP 100.0 100.0 100.0", "The paper (ODinW35, Table 1) 38.8"} <= set(rows)
    assert 'href="pothole/evaluation.html"' in (tmp_path / "out/evaluation.html").read_text()
    assert list(read_json(tmp_path / "out/pothole/metrics.json")["per_class"]) == CLASSES


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("{}/annotations/instances_val2017.json --protocol visual-g", 2, "give --bank or --prompts-from"),
        ("{} --protocol text --bank b", 2, "require --protocol visual-g"),
        ("{} --protocol visual-g --bank b --prompts-from c", 2, "not both"),
        ("{} --protocol visual-g --bank {}/absent", 1, "no such bank"),
        ("{} --protocol text --split test", 2, "has no test split"),
        ("{}/absent --protocol text", 1, "does not exist"),
    ],
)
def test_invalid_arguments_are_rejected_before_loading_model(arguments, status, message, petdino, tmp_path):
    arguments = arguments.replace("{}", str(layouts.write_coco(tmp_path))).split()
    result = petdino("eval", *arguments, "--model", tmp_path / "no-model", "--out", tmp_path / "out", status=status)
    assert message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("protocol", ["visual-g", "visual-i"])
def test_two_ranks_equal_one_after_kill_and_resume(protocol, petdino, tiny_model, tmp_path):
    root = write_mixed_size_dataset(tmp_path / "dataset")
    arguments = ["eval", root, "--protocol", protocol, "--model", tiny_model, "--device", "cpu", "--out"]
    expected = petdino(*arguments, tmp_path / "expected")
    killed = launch_two_ranks(layouts.write_file(tmp_path / "killed.py", KILLED_COMMAND), *arguments, tmp_path / "two")
    assert "SIGKILL" in killed.stderr
    assert not (tmp_path / "two/metrics.json").exists()
    shutil.copytree(tmp_path / "two", tmp_path / "one")

    resumed = petdino(*arguments, tmp_path / "one", "--batch-size", 2, "--workers", 1)
    assert 2 <= int(re.search(r"(\d) of 8 images were already done", resumed.stderr)[1]) <= 6
    assert_same_results(tmp_path / "one", tmp_path / "expected")

    resumed = launch_two_ranks("-m", "petdino_cli", *arguments, tmp_path / "two")
    assert (resumed.returncode, resumed.stdout) == (0, expected.stdout), resumed.stderr
    assert_same_results(tmp_path / "two", tmp_path / "expected")
    assert "8 of 8 images were already done" in petdino(*arguments, tmp_path / "two").stderr


def test_error_on_main_process_is_printed_once(tiny_model, tmp_path):
    arguments = ["eval", layouts.write_coco(tmp_path), "--protocol", "text", "--model", tiny_model, "--device", "cpu"]
    result = launch_two_ranks("-m", "petdino_cli", *arguments, "--out", layouts.write_file(tmp_path / "file", ""))
    assert result.returncode == 1
    assert result.stderr.count("Not a directory") == 1
    assert not re.search(r'File ".*petdino_(cli|core)', result.stderr)


def test_images_without_boxes_are_counted(petdino, fake_model, tmp_path):
    root = layouts.write_yolo(tmp_path / "set")
    (root / "val/labels/d.txt").unlink()
    result = petdino("eval", root, "--protocol", "text", "--out", tmp_path / "out")
    assert "Images without a box, where every detection is a false positive: 1." in result.stdout
