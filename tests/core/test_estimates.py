"""A bank's accuracy estimate, on images with a known fraction of detectable objects."""

import re

import numpy as np
import pytest
from fake_detector import FakeDetector, write_image
from PIL import Image

from petdino_core import Detections, Example, Mark
from petdino_core.bank import ExampleRecord
from petdino_core.extraction.estimation import estimate_aps
from petdino_core.extraction.matching import RankedMatches, match_detections
from petdino_core.extraction.thresholds import choose_thresholds

GRID_BOXES = [(x, y, x + 30, y + 30) for x in range(10, 400, 50) for y in range(10, 200, 50)]


def make_bank(directory, image_count, object_count, visible, seed=0, names=("jar",), rare_names=()):
    """Every object is marked, and drawn with probability `visible`, which is therefore the true AP50."""
    random = np.random.default_rng(seed)
    examples = []
    for index in range(image_count):
        boxes = [GRID_BOXES[cell] for cell in random.choice(len(GRID_BOXES), object_count, replace=False)]
        shapes = [("red", box) for box in boxes if random.random() < visible]
        path = write_image(directory / f"{index}.png", shapes, (400 + index, 200))
        examples.append(Example(path, [Mark("jar", box) for box in boxes]))
    if rare_names:
        path = write_image(directory / "rare.png", [("blue", box) for box in GRID_BOXES[: len(rare_names)]], (400, 200))
        examples.append(Example(path, list(map(Mark, rare_names, GRID_BOXES, strict=False))))
    return FakeDetector().make_bank(examples, names, fit=True, tile=0)


def get_interval_width(bank):
    return bank.estimate.ap50.high - bank.estimate.ap50.low


@pytest.mark.parametrize("visible", [0.3, 0.6, 0.9])
def test_estimate_converges_to_true_ap50(tmp_path, visible):
    ap50 = make_bank(tmp_path, 60, 12, visible).estimate.ap50
    assert ap50.low < 100 * visible < ap50.high and ap50.value == pytest.approx(100 * visible, abs=4)


@pytest.mark.parametrize("seed", range(6))
def test_intervals_are_ordered_and_recall_equals_visible_fraction(tmp_path, seed):
    bank = make_bank(tmp_path, 3 + seed, 4 + seed, seed / 5, seed)
    ap, ap50 = ([interval.low, interval.value, interval.high] for interval in (bank.estimate.ap, bank.estimate.ap50))
    assert ap == sorted(ap) and ap50 == sorted(ap50) and np.less_equal(ap, ap50).all()
    images = [np.asarray(Image.open(record.path)) for record in bank.origins]
    visible_count = sum(image.any(2).sum() for image in images) / 30**2
    mark_count = sum(len(record.marks) for record in bank.origins)
    detections = [FakeDetector().detect(image, bank) for image in images]
    assert sum(map(len, detections)) == visible_count
    assert bank.estimate.recall.value == pytest.approx(100 * visible_count / mark_count, abs=0.05)


def test_zero_recall_gives_plain_bank_and_zero_estimate(tmp_path):
    bank = make_bank(tmp_path, 5, 3, 0)
    assert bank.kind == "plain" and bank.estimate.ap50.low == 0 and bank.estimate.ap50.value < 5


def test_interval_narrows_with_more_images_or_objects(tmp_path):
    few, crowded, many = (make_bank(tmp_path, *sizes, 0.7) for sizes in ((5, 2), (5, 20), (30, 20)))
    assert get_interval_width(few) > get_interval_width(crowded) > get_interval_width(many)


def test_classes_without_examples_lower_estimate_and_widen_interval(tmp_path):
    ap50 = make_bank(tmp_path, 30, 4, 1, names=["jar", *"abcdefghi"]).estimate.ap50
    assert ap50.value == pytest.approx(10, abs=1) and ap50.high > 45


@pytest.mark.parametrize(("image_count", "object_count"), [(3, 1), (4, 2), (9, 1)])
def test_estimate_is_withheld_until_the_requested_images_are_labelled(tmp_path, image_count, object_count):
    bank = make_bank(tmp_path, image_count, object_count, 1)
    missing_count = int(re.search(r"label about (\d+) more image", bank.notes[0])[1])
    assert bank.estimate is None and set(bank.thresholds) == {"jar"}
    assert make_bank(tmp_path, image_count + missing_count, object_count, 1).estimate.ap50.value == 100


def test_untested_class_is_unknown(tmp_path):
    bank = make_bank(tmp_path, 10, 8, 1, rare_names=["lid"])
    assert bank.estimate.ap50.low < 50 and bank.estimate.ap50.high == 100 and set(bank.estimate.classes) == {"jar"}
    assert bank.notes[0].endswith("unknown: lid.")


def test_estimate_is_withheld_if_most_classes_are_untested(tmp_path):
    bank = make_bank(tmp_path, 10, 8, 1, rare_names="abcdefghijkl")
    assert bank.estimate is None and "about 6 more images" in bank.notes[0] and "j and 2 more" in bank.notes[1]


def test_thresholds_and_estimate_for_500_classes():
    """Odd classes have higher scores, both true and false, so no shared threshold separates them all."""
    random = np.random.default_rng(0)
    names = tuple(map(str, range(500)))
    boxes = np.array(GRID_BOXES[:20], np.float32)
    images = []
    for index in range(400):
        labels = np.tile(np.arange(10 * index, 10 * index + 10) % 500, 2)
        scores = (np.repeat([0.45, 0.2], 10) + 0.25 * (labels % 2) + random.normal(0, 0.01, 20)).astype(np.float32)
        order = np.argsort(-scores)
        marks = tuple(Mark(names[label], box) for label, box in zip(labels[:10], GRID_BOXES, strict=False))
        detections = Detections(boxes, scores, labels, names)[order]
        images.append(match_detections(detections, ExampleRecord("", None, "", marks), np.ones(500, bool)))
    held_out = RankedMatches(images)
    detected, correct = held_out.count_detections(choose_thresholds(held_out, 0.9))
    assert 2 * correct.sum() / (detected.sum() + 4000) > 0.95
    assert estimate_aps(held_out, np.full(500, 8))[0].value == 100
