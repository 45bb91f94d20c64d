"""The evaluation protocols, on a fake detector that finds rectangles exactly and on the tiny network."""

import json
import runpy
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import layouts
import numpy as np
import pytest
import torch
from evaluation_helpers import assert_same_results, write_mixed_size_dataset
from fake_detector import FakeDetector, write_image
from layouts import CLASSES, SPLITS, write_file
from PIL import Image

from petdino_core import PetDinoError, evaluate, load, open_dataset
from petdino_core.detector import Candidates
from petdino_core.evaluation import make_plan
from petdino_core.evaluation.paper import get_paper_result
from petdino_core.pet_dino import PetDino
from petdino_datasets import odinw


class RecordingDetector(FakeDetector):
    """Records its prompts, and raises `KeyboardInterrupt` after `interrupt_after` encodings."""

    def __init__(self, interrupt_after=None):
        super().__init__()
        self.prompts = []
        self.example_boxes = []
        self.interrupt_after = interrupt_after

    def encode(self, image):
        if self.encodings == self.interrupt_after:
            raise KeyboardInterrupt
        return super().encode(image)

    def predict(self, encoded, prompts):
        self.prompts.append(prompts)
        return super().predict(encoded, prompts)

    def embed(self, encoded, boxes_by_class):
        self.example_boxes.append([boxes.tolist() for boxes in boxes_by_class])
        return super().embed(encoded, boxes_by_class)


@pytest.mark.parametrize("protocol", ["visual-g", "visual-i", "text"])
@pytest.mark.parametrize("write_dataset", [layouts.write_roboflow, layouts.write_lvis])
def test_perfect_detector_scores_100(protocol, write_dataset, tmp_path):
    metrics = evaluate(FakeDetector(), write_dataset(tmp_path), protocol).metrics
    assert (metrics["AP"], metrics["images"], metrics["protocol"], metrics["paper"]) == (100, 2, protocol, None)
    assert metrics["bank"] == ("plain" if protocol == "visual-g" else None)
    expected = (100, "LVIS Fixed AP") if write_dataset is layouts.write_lvis else (None, "COCO AP")
    assert (metrics.get("APr"), metrics["metric"]) == expected


def test_top_300_pairs_are_kept_without_nms(tmp_path):
    class RepeatedBoxDetector(FakeDetector):
        def predict(self, encoded, prompts):
            scores = torch.arange(1, 601).view(200, 3) / 1e6
            yield Candidates(torch.tensor([[1.0, 1, 9, 9]]).repeat(200, 1), scores, torch.arange(3))

    evaluate(RepeatedBoxDetector(), layouts.write_coco(tmp_path), "text", out=tmp_path / "out")
    results = [r for r in json.loads((tmp_path / "out/coco_results.json").read_text()) if r["image_id"] == 1]
    assert sorted(round(result["score"] * 1e6) for result in results) == list(range(301, 601))
    assert all(result["category_id"] == 1 + (round(result["score"] * 1e6) - 1) % 3 for result in results)


def test_visual_i_prompts_with_one_seeded_box_of_each_class_present(tmp_path):
    dataset = open_dataset(layouts.write_coco(tmp_path, {"val": SPLITS["val"] | {"empty": []}}), "val")

    def get_example_boxes(dataset, seed):
        evaluate(model := RecordingDetector(), dataset, "visual-i", seed=seed)
        return model.example_boxes

    samples = [get_example_boxes(dataset, seed) for seed in range(8)]
    assert {tuple(sample[0][1][0]) for sample in samples} == {(8, 12, 48, 60), (60, 21, 92, 60)}
    assert all([[len(boxes) for boxes in image] for image in sample] == [[1, 1], [1, 1]] for sample in samples)
    assert all(get_example_boxes(dataset.subset([2, 1, 0]), seed)[::-1] == samples[seed] for seed in range(8))


def test_detecting_only_the_example_scores_0_when_it_is_ignored(tmp_path):
    class ExampleOnlyDetector(FakeDetector):
        def embed(self, encoded, boxes_by_class):
            return torch.cat(boxes_by_class)

        def predict(self, encoded, prompts):
            yield Candidates(prompts, torch.eye(len(prompts)), torch.arange(len(prompts)))

    root = layouts.write_coco(tmp_path)
    metrics = evaluate(ExampleOnlyDetector(), root, "visual-i").metrics
    assert (round(metrics["AP"]), metrics["example_ignored"]["AP"]) == (83, 0)
    assert evaluate(FakeDetector(), root, "visual-i").metrics["example_ignored"]["AP"] == 100


def test_class_without_training_box_does_not_shift_labels(tmp_path):
    train = {stem: [shape for shape in shapes if shape[0] != "blue"] for stem, shapes in SPLITS["train"].items()}
    metrics = evaluate(FakeDetector(), layouts.write_coco(tmp_path, SPLITS | {"train": train}), "visual-g").metrics
    assert {name: row["AP"] for name, row in metrics["per_class"].items()} == {"blue": 0, "lime": 100, "red": 100}
    assert metrics["classes_without_prompt"] == ["blue"]


def test_prompts_from_another_dataset_are_matched_by_name(tmp_path):
    other = layouts.write_coco(tmp_path / "other", classes=["red", "cat", "blue", "lime"])
    assert (
        evaluate(FakeDetector(), layouts.write_yolo(tmp_path / "set"), "visual-g", prompts_from=other).metrics["AP"]
        == 100
    )


def write_example_list(path):
    """Use the authors' format: raw category ids, one line per image and class, and unreliable names."""
    boxes = [(stem, name, box) for stem, shapes in SPLITS["train"].items() for name, box in shapes]
    lines = [
        layouts.format_odvg_line(f"{stem}.png", [(CLASSES.index(name) + 1, "x", box)]) for stem, name, box in boxes
    ]
    return write_file(path, "".join(lines))


@pytest.mark.parametrize("write_dataset", [layouts.write_coco, layouts.write_lvis])
def test_example_lists_are_matched_by_id_and_resolve_image_paths(write_dataset, tmp_path):
    file = write_example_list(tmp_path / "repository/images/cocoTrain_odvg_16.json")
    assert evaluate(FakeDetector(), write_dataset(tmp_path / "set"), "visual-g", prompts_from=file).metrics["AP"] == 100


def test_visual_g_over_1203_classes_encodes_each_image_once(tmp_path):
    root = layouts.write_lvis(tmp_path, [f"class {n}" for n in range(1200)] + CLASSES)
    file = root / "annotations/lvis_v1_train.json"
    document = json.loads(file.read_text())
    blank = [{"image_id": 1 + n % 2, "category_id": n + 1, "bbox": [0, 110, 5, 5]} for n in range(1200)]
    write_file(file, document | {"annotations": document["annotations"] + blank})
    metrics = evaluate(model := RecordingDetector(), root, "visual-g").metrics
    assert (model.encodings, metrics["AP"]) == (4, 100)
    assert [len(prompts) for prompts in model.prompts] == ([40] * 30 + [3]) * 2


def test_class_names_are_cleaned_as_in_reference_code(tmp_path):
    root = layouts.write_coco(tmp_path, classes=[*CLASSES, "bow_(weapon)", "bow_(decorative_ribbons)", "teddy_bear"])
    evaluate(model := RecordingDetector(), root, "text")
    assert model.prompts[0][3:] == ["bow ", "bow ", "teddy bear"]


def test_bank_kind_and_tile_size_are_applied(tmp_path):
    train = open_dataset(layouts.write_coco(tmp_path))
    plain = FakeDetector().extract_prompts(train, fit=False)
    for bank, kind, tile in [
        (plain, "plain", 0),
        (replace(plain, fitted=plain.means), "fitted", 0),
        (replace(plain, tile=128), "plain", 128),
    ]:
        metrics = evaluate(model := FakeDetector(), tmp_path, "visual-g", bank=bank).metrics
        assert (metrics["AP50"], metrics["bank"], metrics["tile"], model.encodings > 2) == (100, kind, tile, tile > 0)
    swapped = replace(plain, fitted=plain.means.flip(0))
    assert evaluate(FakeDetector(), tmp_path, "visual-g", bank=swapped).metrics["per_class"]["red"]["AP"] <= 50
    with pytest.raises(PetDinoError, match="belongs to other weights"):
        evaluate(FakeDetector(), tmp_path, "visual-g", bank=replace(plain, fingerprint="other"))
    with pytest.raises(PetDinoError, match="share no class"):
        evaluate(FakeDetector(), tmp_path, "visual-g", bank=replace(plain, class_names=("a", "b", "c")))


@pytest.mark.parametrize(("object_count", "exceeding_count"), [(100, 0), (150, 1), (400, 1)])
def test_images_exceeding_caps_are_counted(object_count, exceeding_count, tmp_path):
    shapes = [
        ("red", (8 * (n % 20) + 1, 6 * (n // 20), 8 * (n % 20) + 6, 6 * (n // 20) + 4)) for n in range(object_count)
    ]
    root = layouts.write_coco(tmp_path, {"val": {"a": shapes}})
    capped = evaluate(FakeDetector(), root, "text").metrics
    assert (capped["caps"]["images_over"], capped["AP"] < 100) == (exceeding_count, exceeding_count)
    raised = evaluate(FakeDetector(), root, "text", max_detections=object_count).metrics
    assert (raised["caps"]["images_over"], raised["AP"]) == (0, 100)


def test_evaluation_resumes_after_interrupt(tmp_path):
    root, out = layouts.write_coco(tmp_path), tmp_path / "out"

    def count_encodings(**options):
        model = RecordingDetector()
        assert evaluate(model, root, "visual-g", out=out, **options).metrics["AP"] == 100
        return model.encodings

    with pytest.raises(KeyboardInterrupt):
        evaluate(RecordingDetector(interrupt_after=3), root, "visual-g", out=out)
    assert not (out / "metrics.json").exists()
    assert [count_encodings(), count_encodings(), count_encodings(max_detections=150)] == [1, 0, 0]
    write_image(root / "val2017/c.png", [*SPLITS["val"]["c"], ("#010101", (0, 0, 2, 2))])
    assert [count_encodings(), count_encodings(seed=1, overwrite=True)] == [1, 4]


def test_copied_evaluation_resumes(tmp_path):
    job = layouts.write_coco(tmp_path / "job")
    expected = evaluate(FakeDetector(), job, "visual-g", out=job / "out").metrics
    copy = job.copy(tmp_path / "copy")
    model = RecordingDetector(interrupt_after=0)
    model.name = "copy/model"
    assert evaluate(model, copy, "visual-g", out=copy / "out").metrics["per_class"] == expected["per_class"]


def test_replaced_training_images_give_fresh_prompts(tmp_path):
    root, out = layouts.write_coco(tmp_path / "set"), tmp_path / "out"
    for stem, shapes in SPLITS["train"].items():
        write_image(root / f"train2017/{stem}.png", [("white", box) for _, box in shapes])
    assert evaluate(FakeDetector(), root, "visual-g", out=out).metrics["AP"] < 100
    for stem, shapes in SPLITS["train"].items():
        write_image(root / f"train2017/{stem}.png", shapes)
    assert evaluate(FakeDetector(), root, "visual-g", out=out).metrics["AP"] == 100


def read_outputs(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


@pytest.mark.parametrize("change", ["dataset", "images", "model", "protocol", "edited", "not known"])
def test_earlier_results_are_replaced_only_with_overwrite(change, tmp_path):
    root, out = layouts.write_coco(tmp_path / "set"), tmp_path / "out"
    evaluate(FakeDetector(), root, "text", out=out)
    model = FakeDetector()
    if change == "dataset":
        root = layouts.write_coco(tmp_path / "other", {"val": SPLITS["train"]})
    elif change == "images":
        for stem, shapes in SPLITS["val"].items():
            write_image(root / f"val2017/{stem}.png", shapes[:1])
    elif change == "model":
        model.configuration = "another input size"
    elif change == "edited":
        (out / "coco_results.json").write_text("[]")
    elif change == "not known":
        (out / ".petdino-eval.json").unlink()
    protocol = "visual-i" if change == "protocol" else "text"
    before = read_outputs(out)
    with pytest.raises(PetDinoError, match=rf"(in|been|is) {change}.*--overwrite"):
        evaluate(model, root, protocol, out=out)
    assert read_outputs(out) == before and model.encodings == 0
    evaluate(model, root, protocol, out=out, overwrite=True)
    assert model.encodings == (0 if change in ("edited", "not known") else 2)
    evaluate(model, root, protocol, out=tmp_path / "fresh")
    assert read_outputs(out) == read_outputs(tmp_path / "fresh")


def test_concurrent_evaluation_is_refused(tmp_path):
    root, out = layouts.write_coco(tmp_path / "set"), tmp_path / "out"

    class ReentrantDetector(FakeDetector):
        def encode(self, image):
            with pytest.raises(PetDinoError, match="Another run is working"):
                evaluate(FakeDetector(), root, "visual-i", out=out, overwrite=True)
            return super().encode(image)

    assert evaluate(ReentrantDetector(), root, "text", out=out).metrics["AP"] == 100


def test_interrupted_write_keeps_earlier_results_and_leaves_no_partial_file(tmp_path, monkeypatch):
    root, out = layouts.write_coco(tmp_path / "set"), tmp_path / "out"
    evaluate(FakeDetector(), root, "text", out=out)
    before = read_outputs(out)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("petdino_core.evaluation.report.write_report", Mock(side_effect=KeyboardInterrupt))
        evaluate(FakeDetector(), root, "visual-i", out=out, overwrite=True)
    assert read_outputs(out) == before
    for directory in [out, *out.glob(".petdino-eval/*/")]:
        (directory / ".partial-0123456789ab.json").touch()
    evaluate(FakeDetector(), root, "text", out=out)
    assert list(out.rglob(".partial-*")) == []


def test_output_inside_yolo_dataset_leaves_it_unambiguous(tmp_path):
    root = layouts.write_yolo(tmp_path)
    for _ in range(2):
        assert evaluate(FakeDetector(), root, "text", out=root / "results").metrics["images"] == 2


@pytest.mark.parametrize("option", ["bank", "prompts_from"])
def test_example_images_are_matched_by_pixels_and_not_scored(option, tmp_path):
    examples = open_dataset(layouts.write_coco(tmp_path / "examples"))
    options = {option: FakeDetector().extract_prompts(examples, fit=False) if option == "bank" else examples}
    root = layouts.write_coco(tmp_path / "set", {"val": {"renamed": SPLITS["train"]["a"], "b": SPLITS["val"]["d"]}})
    Image.open(root / "val2017/renamed.png").copy().save(root / "val2017/renamed.png", compress_level=0)
    for _ in range(2):
        metrics = evaluate(FakeDetector(), root, "visual-g", out=tmp_path / "out", **options).metrics
        assert (metrics["images"], metrics["images_in_prompts"], metrics["per_class"]["red"]["boxes"]) == (1, 1, 0)
    assert "because the prompts come from them: 1." in (tmp_path / "out/evaluation.html").read_text()
    with pytest.raises(PetDinoError, match="none is left to score"):
        evaluate(FakeDetector(), examples, "visual-g", **options)


def test_odinw_reports_each_dataset_and_their_mean(tmp_path):
    root = layouts.write_odinw(tmp_path / "odinw", odinw.FOLDERS.values())
    for name in odinw.FOLDERS:
        write_example_list(tmp_path / f"lists/{name.lower()}_train_odvg_16.json")
    write_image(root / odinw.FOLDERS["Raccoon"] / "valid/d.png", [])
    metrics = evaluate(FakeDetector(), root, "visual-g", prompts_from=tmp_path / "lists").metrics
    assert (len(metrics["sets"]), round(metrics["sets"]["Raccoon"]["AP"], 1)) == (35, 50.2)
    assert metrics["AP"] == pytest.approx((34 * 100 + 50.2) / 35)

    metrics = evaluate(model := RecordingDetector(), f"odinw13:{root}", "text").metrics
    assert tuple(metrics["sets"]) == odinw.THIRTEEN
    captions = {f"{p.prefix}[{p}]{p.suffix}" for prompts in model.prompts for p in prompts if hasattr(p, "prefix")}
    assert captions == {"[hand] of a person", "there is a [package] on the porch", "there are some [holes] on the road"}


def test_paper_result_requires_same_model_benchmark_and_settings(tmp_path):
    root = layouts.write_coco(tmp_path, classes=["person", *CLASSES, *map(str, range(76))])
    file = root / "annotations/instances_val2017.json"
    document = json.loads(file.read_text())
    document["images"] = [document["images"][0] | {"id": id} for id in range(139, 5139)]
    write_file(file, document | {"annotations": [document["annotations"][0] | {"image_id": 139}]})
    published = {"model": "swin-t", "precision": "fp32", "images_unreadable": []}
    assert get_paper_result(make_plan(root, "visual-g"), published) == {"benchmark": "COCO", "table": 2, "AP": 40.3}
    assert get_paper_result(make_plan(root, "text"), published)["AP"] == 49.8
    for other in ({"model": "lite"}, {"precision": "bf16"}, {"images_unreadable": ["a.jpg"]}):
        assert get_paper_result(make_plan(root, "text"), published | other) is None
    part = open_dataset(root, "val").subset(np.arange(100))
    for other in (
        make_plan(root, "visual-g", shots=4),
        make_plan(root, "text", max_detections=300),
        make_plan(part, "text"),
    ):
        assert get_paper_result(other, published) is None


@pytest.mark.parametrize(
    ("protocol", "tile_size"), [("text", None), ("visual-i", None), ("visual-g", None), ("visual-g", 128)]
)
def test_batched_results_equal_single_image_results(protocol, tile_size, tiny_model, tmp_path, monkeypatch):
    root = write_mixed_size_dataset(tmp_path / "dataset")
    single, batched = (load(tiny_model, "cpu", "fp32", batch_size=size) for size in (1, 3))
    bank = tile_size and single.extract_prompts(open_dataset(root), fit=False, tile=tile_size)
    evaluate(single, root, protocol, bank=bank, out=tmp_path / "single")
    batch_sizes = []

    def predict_batch(encodings, prompts):
        batch_sizes.append(len(encodings))
        return PetDino.predict_batch(batched, encodings, prompts)

    monkeypatch.setattr(batched, "predict_batch", predict_batch)
    evaluate(batched, root, protocol, bank=bank, out=tmp_path / "batched")
    assert max(batch_sizes) == 3
    assert_same_results(tmp_path / "batched", tmp_path / "single")


def test_example_script_prints_ap_of_both_visual_protocols(tmp_path, capsys, monkeypatch):
    root = layouts.write_coco(tmp_path)
    write_image(root / "val2017/d.png", [])  # Loses the only lime object and one of the two blue ones.
    monkeypatch.setattr("petdino_core.load", lambda model, precision: FakeDetector())
    runpy.run_path(Path(__file__).parents[2] / "examples/evaluate.py")["main"](root)
    expected_ap = (100 + 100 * 51 / 101 + 0) / 3
    expected = [f"{protocol}: AP {expected_ap:.1f} on 2 images" for protocol in ("visual-i", "visual-g")]
    assert capsys.readouterr().out.splitlines() == expected
