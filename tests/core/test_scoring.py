"""Compares `score` with pycocotools and lvis run directly on the source's annotation file."""

import json
import sys

import layouts
import numpy as np
import pytest
from fake_detector import write_image
from layouts import convert_to_xywh, write_file
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from petdino_core import Detections, PetDinoError, open_dataset
from petdino_core.evaluation import score
from petdino_core.evaluation.scorers import load_lvis

IGNORE_LVIS_WARNING = pytest.mark.filterwarnings("ignore:The 'warn' method is deprecated")
GRID = [(10 * x, 10 * y, 10 * x + 8, 10 * y + 8) for x in range(15) for y in range(10)]


def make_perfect_detections(dataset):
    annotations = (sample.annotations() for sample in dataset)
    return [Detections(t.boxes, np.ones(len(t.labels)), t.labels, dataset.class_names) for t in annotations]


def make_noisy_detections(dataset, random_box_count, levels=1000):
    """Return two jittered copies of each box, and random boxes. Scores are quantized, so that many are tied."""
    rng = np.random.default_rng(0)
    detections = []
    for sample in dataset:
        ground_truth = sample.annotations()
        copies = np.tile(ground_truth.boxes, (2, 1))
        copies += rng.normal(0, 0.06, copies.shape) * np.tile(copies[:, 2:] - copies[:, :2], 2)
        boxes = np.vstack([copies, np.sort(rng.uniform(0, 120, (random_box_count, 2, 2)), axis=1).reshape(-1, 4)])
        random_labels = rng.choice(len(dataset.class_names), random_box_count)
        labels = np.concatenate([ground_truth.labels, ground_truth.labels, random_labels])
        scores = (rng.integers(1, levels, len(labels)) / levels).astype(np.float32)
        detections.append(Detections(boxes.astype(np.float32), scores, labels, dataset.class_names))
    return detections


def convert_to_coco_results(dataset, detections):
    return [
        {
            "image_id": sample.id,
            "category_id": dataset.categories[label].id,
            "bbox": convert_to_xywh(box),
            "score": value,
        }
        for sample, image_detections in sorted(zip(dataset, detections, strict=True), key=lambda pair: pair[0].id)
        for box, value, label in zip(
            image_detections.boxes.tolist(), image_detections.scores.tolist(), image_detections.labels, strict=True
        )
    ]


def run_lvis(file, results, monkeypatch, cap=10_000):
    by_class = {}
    for result in sorted(results, key=lambda result: -result["score"]):
        by_class.setdefault(result["category_id"], []).append(result)
    lvis = load_lvis()
    ground_truth = lvis.LVIS(str(file))
    capped = [result for results in by_class.values() for result in results[:cap]]
    scorer = lvis.LVISEval(ground_truth, lvis.LVISResults(ground_truth, capped, max_dets=-1), "bbox")
    with monkeypatch.context() as patch:
        patch.setattr(np, "float", float, raising=False)
        scorer.run()
    return {name: 100 * value if value > -1 else None for name, value in scorer.results.items() if name[:2] == "AP"}


def get_summary_metrics(scores):
    return {name: value for name, value in scores.metrics.items() if name != "per_class"}


@pytest.mark.parametrize("write_dataset", [layouts.write_roboflow, layouts.write_yolo, layouts.write_lvis])
def test_ground_truth_scores_100_and_no_detections_score_0(write_dataset, tmp_path):
    """Roboflow numbers its annotations from 0."""
    dataset = open_dataset(write_dataset(tmp_path), default_split="val")
    perfect = make_perfect_detections(dataset)
    assert [score(dataset, perfect).metrics[name] for name in ("AP", "AP50", "AP75")] == [100, 100, 100]
    empty = score(dataset, [image_detections[:0] for image_detections in perfect]).metrics
    assert (empty["AP"], empty["APl"], empty["per_class"]["red"]) == (0, None, {"AP": 0, "AP50": 0, "boxes": 2})


@pytest.mark.parametrize("name", ["coco", "voc", "bccd", "aquarium", "chess", "aerial", "fruit"])
def test_real_ground_truth_scores_100(shared, name):
    dataset = open_dataset(shared / "data" / name, default_split="val")
    assert score(dataset, make_perfect_detections(dataset)).metrics["AP"] == 100


def test_150_objects_require_higher_max_detections(tmp_path):
    dataset = open_dataset(layouts.write_coco(tmp_path, {"val": {"a": [("red", box) for box in GRID]}}), "val")
    assert score(dataset, make_perfect_detections(dataset)).metrics["AP"] == pytest.approx(100 * 67 / 101)
    assert score(dataset, make_perfect_detections(dataset), max_detections=150).metrics["AP"] == 100


def test_classes_are_matched_by_name(tmp_path):
    dataset = open_dataset(layouts.write_coco(tmp_path), "val")
    names = ("cat", *dataset.class_names[::-1])
    reordered = [
        Detections(image_detections.boxes, image_detections.scores, 3 - image_detections.labels, names)
        for image_detections in make_perfect_detections(dataset)
    ]
    assert score(dataset, reordered).metrics["AP"] == 100
    with pytest.raises(PetDinoError, match="has 2 images, but there are detections for 1"):
        score(dataset, reordered[:1])


def write_random_dataset(root, images, classes, federated):
    """Include crowd boxes, areas that differ from the boxes' areas, and unsorted image ids."""
    rng = np.random.default_rng(1)
    write_image(root / "0.png")
    document = {"info": {}, "images": [], "annotations": []}
    document["categories"] = [{"id": 2 * c + 1, "name": str(c), "frequency": "rcf"[c % 3]} for c in range(classes)]
    for id in (rng.permutation(images) + 1).tolist():
        (root / f"{id}.png").hardlink_to(root / "0.png")
        image = {"id": id, "file_name": f"{id}.png", "width": 160, "height": 120}
        present, absent, *_ = (2 * rng.permutation(classes) + 1).tolist()
        if federated:
            image |= {"neg_category_ids": [absent], "not_exhaustive_category_ids": [present] * (id % 3 == 0)}
        document["images"].append(image)
        for box in rng.integers(8, 60, (4, 4)).tolist():
            annotation = {"id": len(document["annotations"]) + 1, "image_id": id, "category_id": present, "bbox": box}
            crowd = int(not federated and rng.random() < 0.2)
            document["annotations"].append(annotation | {"area": rng.uniform(9, 12_000), "iscrowd": crowd})
    return write_file(root / "labels.json", json.dumps(document))


def test_coco_ap_equals_pycocotools(tmp_path):
    dataset = open_dataset(file := write_random_dataset(tmp_path, 30, 5, federated=False))
    detections = make_noisy_detections(dataset, random_box_count=20, levels=30)
    ground_truth = COCO(file)
    scorer = COCOeval(ground_truth, ground_truth.loadRes(convert_to_coco_results(dataset, detections)), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    assert 0.02 < scorer.stats[0] < 0.9
    assert list(get_summary_metrics(score(dataset, detections)).values()) == pytest.approx(
        100 * scorer.stats[:6], abs=1e-8
    )


@IGNORE_LVIS_WARNING
def test_fixed_ap_equals_lvis_when_cap_is_exceeded(tmp_path, monkeypatch):
    dataset = open_dataset(file := write_random_dataset(tmp_path, 40, 4, federated=True))
    detections = make_noisy_detections(dataset, random_box_count=1600, levels=50)
    results = convert_to_coco_results(dataset, detections)
    assert min(np.unique([result["category_id"] for result in results], return_counts=True)[1]) > 15_000
    expected = run_lvis(file, results, monkeypatch)
    assert get_summary_metrics(score(dataset, detections)) == pytest.approx(expected, abs=1e-8)
    assert run_lvis(file, results, monkeypatch, cap=None)["AP"] > expected["AP"] + 0.001


@IGNORE_LVIS_WARNING
def test_fixed_ap_equals_lvis_on_real_labels(shared, monkeypatch):
    dataset = open_dataset(file := shared / "data/coco/annotations/lvis_v0.5_val.json")
    detections = make_noisy_detections(dataset, random_box_count=400)
    expected = run_lvis(file, convert_to_coco_results(dataset, detections), monkeypatch)
    assert 5 < expected["AP"] < 90
    assert get_summary_metrics(score(dataset, detections)) == pytest.approx(expected, abs=1e-8)


def test_lvis_loads_without_opencv(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert load_lvis.__wrapped__().LVISEval.__module__ == "lvis.eval"
    assert not [name for name in sys.modules if name.startswith("lvis")]


def test_missing_lvis_error_names_the_extra(monkeypatch):
    monkeypatch.setattr("petdino_core.evaluation.scorers.find_spec", lambda name: None)
    with pytest.raises(PetDinoError, match=r"pip install .*\[lvis\]"):
        load_lvis.__wrapped__()
