"""`Detector.detect`, from every kind of prompt."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_detector import BLUE_BOX, BRIGHT_RED_BOX, DARK_RED_BOX, FakeDetector, write_image
from PIL import Image, ImageDraw
from torchvision.ops import batched_nms, box_iou, nms

import petdino_core
from petdino_core import Example, Mark, PetDinoError
from petdino_core.detector import Candidates
from petdino_core.errors import UsageError
from petdino_core.inference.tiling import MIN_OVERLAP, make_windows
from petdino_core.structures.boxes import apply_nms, compute_iou


@pytest.fixture
def image_path(tmp_path):
    return write_image(tmp_path / "image_path.png")


@pytest.fixture(scope="module")
def tiny_detector(tiny_model):
    return petdino_core.load(tiny_model, precision="fp32")


def list_detections(detections):
    return sorted(zip(detections.names, map(tuple, detections.boxes.round().tolist()), strict=True))


def draw_rectangles(boxes, size):
    image = Image.new("RGB", size)
    for x1, y1, x2, y2 in boxes:
        ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), fill="red")
    return image


def test_box_prompt_detects_similar_objects_with_one_encoding(image_path):
    detector = FakeDetector()
    detections = detector.detect(image_path, {"jar": BRIGHT_RED_BOX})
    assert (
        list_detections(detections) == [("jar", BRIGHT_RED_BOX), ("jar", DARK_RED_BOX)]
        and detections.scores[0] > detections.scores[1]
    )
    assert detector.encodings == 1


def test_boxes_on_exif_rotated_image_are_upright(tmp_path):
    detections = FakeDetector().detect(write_image(tmp_path / "phone.png", is_rotated=True), {"lid": [BLUE_BOX]})
    assert list_detections(detections) == [("lid", BLUE_BOX)]


def test_names_and_boxes_on_another_image_mix(image_path, tmp_path):
    detector, example = FakeDetector(), write_image(tmp_path / "example.png", [("blue", BRIGHT_RED_BOX)])
    prompts = detector.prepare(["red"], boxes={"lid": [BRIGHT_RED_BOX]}, example=example)
    assert list_detections(detector.detect(image_path, prompts)) == [
        ("lid", BLUE_BOX),
        ("red", BRIGHT_RED_BOX),
        ("red", DARK_RED_BOX),
    ]


def test_image_without_objects_has_zero_count(image_path):
    detector = FakeDetector()
    prompts = detector.prepare(boxes={"lid": BLUE_BOX}, example=image_path)
    detections = detector.detect(draw_rectangles([BRIGHT_RED_BOX], (160, 120)), prompts)
    assert detections.counts() == {"lid": 0} and detections.boxes.shape == (0, 4)


@pytest.mark.parametrize("path_type", [str, Path])
def test_bank_path_is_loaded_as_a_bank(image_path, tmp_path, path_type):
    detector, bank_path = FakeDetector(), tmp_path / "bank.safetensors"
    detector.prepare(boxes={"lid": BLUE_BOX}, example=image_path).bank.save(bank_path)
    assert list_detections(detector.detect(image_path, path_type(bank_path))) == [("lid", BLUE_BOX)]


def test_negative_box_removes_similar_object(image_path):
    detector = FakeDetector()
    prompts = detector.prepare(boxes={"jar": BRIGHT_RED_BOX}, negatives=[DARK_RED_BOX], example=image_path)
    assert list_detections(detector.detect(image_path, prompts)) == [("jar", BRIGHT_RED_BOX)]


def test_threshold_precedence_is_argument_then_bank_then_model(image_path):
    detector = FakeDetector()
    bank = detector.prepare(boxes={"jar": BRIGHT_RED_BOX, "lid": BLUE_BOX}, example=image_path).bank
    strict = bank.with_thresholds({"jar": 0.9})
    assert detector.detect(image_path, bank).counts() == {"jar": 2, "lid": 1}
    assert detector.detect(image_path, strict).counts() == {"jar": 1, "lid": 1}
    assert detector.detect(image_path, strict, threshold=0.55).counts() == {"jar": 2, "lid": 1}


def test_fingerprint_depends_on_prompts_but_not_thresholds(image_path):
    detector = FakeDetector()
    jar, moved = (
        detector.prepare(boxes={"jar": box}, example=image_path).bank for box in (BRIGHT_RED_BOX, DARK_RED_BOX)
    )

    def get_fingerprint(**options):
        return detector.prepare(**options).fingerprint

    assert get_fingerprint(bank=jar) == get_fingerprint(bank=jar.with_thresholds({"jar": 0.9}))
    assert get_fingerprint(names=["a", "b"]) == get_fingerprint(names=["b", "a"])
    others = [{"bank": moved}, {"bank": jar, "tile": 64}, {"bank": jar, "names": ["a"]}, {"names": ["a"]}]
    others.append({"bank": jar, "negatives": [DARK_RED_BOX], "example": image_path})
    assert len({get_fingerprint(**options) for options in [{"bank": jar}, *others]}) == 6


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"jar": (40, 10, 10, 50)}, "x1 < x2"),
        ({"jar": (0.1, 0.2, 0.5, 0.6)}, "not fractions"),
        ({"jar": (150, 10, 400, 50)}, "outside its image, which is 160x120"),
        ({"jar": (1, 2, float("nan"), 9)}, "other than a number"),
        ({"jar": (1, 2, 3)}, "four numbers"),
        ({"jar": [(1, 2, 30, 40), (1, 2)]}, "four numbers"),
        ({"jar": "left"}, "four numbers"),
        ({"jar": []}, "no example box"),
        ({" ": BRIGHT_RED_BOX}, "needs a class name"),
        (["red", "red"], "given twice"),
        (["red", ""], "blank"),
        ([], "Nothing to look for"),
    ],
)
def test_invalid_prompts_raise_usage_error(image_path, prompts, message):
    with pytest.raises(UsageError, match=message):
        FakeDetector().detect(image_path, prompts)


def test_unsupported_prompt_kind_is_rejected(image_path):
    detector = FakeDetector()
    detector.prompt_kinds = frozenset({"text"})
    with pytest.raises(PetDinoError, match="example boxes"):
        detector.detect(image_path, {"jar": BRIGHT_RED_BOX})
    detector.prompt_kinds = frozenset({"visual"})
    with pytest.raises(PetDinoError, match="reads no names"):
        detector.detect(image_path, ["red"])


def test_image_handle_caches_encodings_and_prompts(image_path):
    detector = FakeDetector()
    handle = detector.open(image_path)
    examples = [Example(handle, [Mark("jar", BRIGHT_RED_BOX), Mark(None, DARK_RED_BOX)])]
    detector.detect(handle, {"lid": BLUE_BOX})
    before = detector.make_bank(examples)
    handle.clear_cache()
    assert torch.equal(detector.make_bank(examples).vectors, before.vectors) and detector.encodings == 1
    with pytest.raises(UsageError, match="another detector"):
        FakeDetector().detect(handle, before)


def test_detections_are_independent_of_name_order(tiny_detector, image_path):
    names = ["car", "taxi", "tricycle", "St. Bernard", "Bat (Animal)", "bat (sport)"]
    detections, reversed_order = (
        tiny_detector.detect(image_path, order, threshold=0) for order in (names, names[::-1])
    )
    assert detections.names == reversed_order.names and np.array_equal(detections.scores, reversed_order.scores)
    assert len(detections) and set(detections.names) <= set(names)
    assert box_iou(*[torch.from_numpy(detections.boxes)] * 2).fill_diagonal_(0).max() <= 0.7


@pytest.mark.parametrize("tile", [0, 100])
def test_filtering_later_equals_detecting_at_that_threshold(tiny_detector, image_path, tile):
    prompts = tiny_detector.prepare(["cat"], boxes={"jar": BRIGHT_RED_BOX}, example=image_path, tile=tile)
    everything = tiny_detector.detect(image_path, prompts, threshold=0)
    middle = float(np.median(everything.scores))
    assert list_detections(tiny_detector.detect(image_path, prompts, middle)) == list_detections(
        everything[everything.scores >= middle]
    )


def test_last_of_257_classes_is_found_under_any_name(image_path):
    detector, names = FakeDetector(), [*(f"class {number}" for number in range(256)), "瓶子"]
    bank = detector.make_bank(
        [Example(image_path, [*(Mark(name, BLUE_BOX) for name in names[:-1]), Mark(names[-1], BRIGHT_RED_BOX)])]
    )
    counts = detector.detect(image_path, bank).counts()
    assert list(counts) == names and counts["瓶子"] == 2 and sum(counts.values()) == 3


@pytest.mark.parametrize("count", [0, 1, 900])
def test_iou_and_nms_equal_torchvision(count):
    values = torch.rand(count, 6, generator=torch.Generator().manual_seed(0))
    boxes = torch.cat([values[:, :2], values[:, :2] + values[:, 2:4]], 1) * 100
    scores, labels = values[:, 4], (values[:, 5] * 3).long()
    assert torch.allclose(compute_iou(boxes[:, None], boxes), box_iou(boxes, boxes), atol=1e-6)
    assert torch.equal(apply_nms(boxes, scores, labels, 0.5, 1.0), batched_nms(boxes, scores, labels, 0.5))
    assert torch.equal(apply_nms(boxes, scores, labels, 0.5, 0.5), nms(boxes, scores, 0.5))


def test_tiles_cover_any_image_with_the_stated_overlap():
    for width, height, tile in np.random.default_rng(0).integers(64, 3000, (200, 3)).tolist():
        tiles = np.array(make_windows((width, height), tile))
        assert (tiles[:, 2:] - tiles[:, :2] == tile).all()
        for starts, length in (np.unique(tiles[:, 0]), width), (np.unique(tiles[:, 1]), height):
            assert starts[0] == 0 and starts[-1] + tile == max(length, tile)
            assert (np.diff(starts) <= tile * (1 - MIN_OVERLAP) + 1).all()


@pytest.mark.parametrize("seed", range(5))
def test_objects_across_tile_edges_are_detected_whole_and_once(seed):
    random, detector = np.random.default_rng(seed), FakeDetector()
    cells = [(x, y) for x in range(0, 900, 150) for y in range(0, 600, 150)]
    boxes = []
    for x, y in cells:
        width, height = random.integers(4, 140, 2).tolist()
        left, top = x + int(random.integers(145 - width)), y + int(random.integers(145 - height))
        boxes.append((left, top, left + width, top + height))
    detections = detector.detect(
        draw_rectangles(boxes, (900, 600)), detector.prepare(["red"], tile=int(random.integers(90, 300)))
    )
    assert list_detections(detections) == sorted(("red", box) for box in boxes)


class LimitedQueryDetector(FakeDetector):
    """Returns no more than 100 candidates, as a network does."""

    def predict(self, encoded, prompts):
        for detections in super().predict(encoded, prompts):
            rows = torch.arange(100).clamp(max=len(detections.boxes) - 1)
            yield Candidates(
                detections.boxes[rows], detections.scores[rows], detections.labels, detections.features[rows]
            )


def make_box_grid(columns, rows, side=10):
    return [(x, y, x + side, y + side) for x in range(5, 40 * columns, 40) for y in range(5, 40 * rows, 40)]


def test_small_examples_choose_tiles_so_that_500_objects_are_all_counted():
    detector, boxes = LimitedQueryDetector(), make_box_grid(25, 20)
    image = draw_rectangles(boxes, (1000, 800))
    prompts = detector.prepare(boxes={"dot": boxes[0]}, example=image)
    assert prompts.tile_size and list_detections(detector.detect(image, prompts)) == [("dot", box) for box in boxes]
    assert detector.prepare(boxes={"dot": (0, 0, 100, 100)}, example=image).tile_size == 0


def test_crowded_image_is_repeated_with_tiles_or_logs_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("petdino_core"), "propagate", True)
    detector, image = LimitedQueryDetector(), draw_rectangles(make_box_grid(12, 12), (480, 480))
    assert len(detector.detect(image, ["red"])) == 144 and not caplog.records
    assert len(detector.detect(image, detector.prepare(["red"], tile=0))) == 100 and "smaller --tile" in caplog.text


def test_list_of_images_gives_each_single_result(tmp_path):
    detector = FakeDetector()
    paths = [write_image(tmp_path / "a.png"), write_image(tmp_path / "b.png", [("#ff0000", BLUE_BOX)])]
    pixels = torch.from_numpy(np.array(Image.open(paths[1]))).permute(2, 0, 1)
    images = [paths[0], Image.open(paths[1]), pixels, pixels / 255]
    results = detector.detect(images, {"red": [BRIGHT_RED_BOX]}, threshold=0.9)
    assert [result.boxes.tolist() for result in results] == [[list(BRIGHT_RED_BOX)], *[[list(BLUE_BOX)]] * 3]
    assert detector.encodings == len(images)
    assert detector.detect([], ["red"]) == []
    with pytest.raises(PetDinoError, match=r"missing\.png"):
        detector.detect([paths[0], tmp_path / "missing.png"], ["red"])


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.zeros(20, 30, 3), r"not \[20, 30, 3\]"),
        (torch.zeros(2, 3, 20, 30), r"list\(tensor\)"),
        (torch.full((3, 20, 30), -2.0), "floats from 0 to 1"),
        (torch.full((3, 20, 30), torch.nan), "floats from 0 to 1"),
    ],
)
def test_tensor_of_another_layout_or_range_is_refused(tensor, message):
    with pytest.raises(UsageError, match=message):
        FakeDetector().detect(tensor, ["red"])
