import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from fake_detector import BLUE_BOX, BRIGHT_RED_BOX, DARK_RED_BOX, FakeDetector, write_image

import petdino_core
from petdino_core import Detections, PetDinoError, open_dataset
from petdino_core.labelling import FORMATS, LabelStore, UserAnnotations
from petdino_select import choose_regions, find_classes, order_images


def make_clusters(sizes):
    """Return descriptors in tight clusters, and each one's cluster."""
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    return np.eye(16)[clusters] + np.random.default_rng(0).normal(0, 0.02, (len(clusters), 16)), clusters


def test_first_images_come_from_each_cluster_largest_first():
    descriptors, clusters = make_clusters([5, 30, 10, 20])
    order = order_images(np.zeros(65), descriptors, np.zeros(65, bool), 4)
    assert clusters[order].tolist() == [1, 3, 2, 0]


def test_images_like_reviewed_ones_come_after_the_others():
    descriptors, clusters = make_clusters([30, 10, 5])
    order = order_images(np.zeros(45), descriptors, np.arange(45) == 0)
    assert sorted(order) == list(range(1, 45))
    assert clusters[order[:2]].tolist() == [1, 2]


def test_most_uncertain_image_of_a_cluster_is_chosen_without_its_duplicate():
    descriptors, _ = make_clusters([10, 10])
    descriptors[4] = descriptors[3]
    uncertainties = np.zeros(20)
    uncertainties[[3, 4, 17]] = 0.9, 0.8, 0.2
    assert order_images(uncertainties, descriptors, np.zeros(20, bool), 2).tolist() == [3, 17]


def test_image_with_more_distinct_regions_comes_first():
    descriptors = np.zeros((4, 3, 3))
    descriptors[:3, 0] = descriptors[3] = np.eye(3)
    assert order_images(np.zeros(4), descriptors, np.zeros(4, bool), 1).tolist() == [3]


def test_images_of_underrepresented_classes_come_first():
    has_class = np.eye(3, dtype=bool)[[0, 0, 0, 1, 1, 2, 2]]
    is_reviewed = np.arange(7) < 2
    order = order_images(np.zeros(7), np.eye(7), is_reviewed, has_class=has_class)
    classes = has_class[order].argmax(1).tolist()
    assert sorted(classes[:2]) == sorted(classes[2:4]) == [1, 2]
    assert classes[4] == 0


def test_low_scoring_candidates_are_regions_but_predict_no_class():
    boxes = np.array([[0, 0, 9, 9], [10, 0, 19, 9], [20, 0, 29, 9], [30, 0, 30, 9]], float)
    candidates = Detections(boxes, np.array([0.9, 0.45, 0.02, 0.01]), np.array([0, 2, 1, 1]), ("a", "b", "c"))
    assert choose_regions(candidates).tolist() == boxes[:3].tolist()
    assert find_classes(candidates, np.full(3, 0.5)).tolist() == [True, False, True]


def test_class_array_of_another_length_is_rejected():
    with pytest.raises(PetDinoError, match=r"N = 2, not \(3, 1\)"):
        order_images([0, 0], np.eye(2), [False, False], has_class=np.ones((3, 1)))


@pytest.mark.parametrize("value", [0, 1])
def test_identical_descriptors_are_ordered_by_uncertainty(value):
    assert order_images([0.1, 0.7, 0.4], np.full((3, 8), value), [False] * 3).tolist() == [1, 2, 0]


def test_order_is_seeded_and_count_gives_its_prefix():
    random = np.random.default_rng(0)
    arrays = random.random(600), random.normal(size=(600, 4, 8)), random.random(600) < 0.1
    order = order_images(*arrays, seed=1)
    assert order[:20].tolist() == order_images(*arrays, 20, seed=1).tolist()
    assert order[:20].tolist() != order_images(*arrays, 20, seed=2).tolist()


@pytest.mark.parametrize("count", [0, 3])
def test_order_is_empty_without_unreviewed_images(count):
    assert order_images(np.zeros(count), np.ones((count, 4)), np.ones(count, bool), 5).tolist() == []


@pytest.mark.parametrize(
    ("uncertainties", "value", "message"),
    [([0, 0, 0], 1, r"not \(3,\)"), ([0, 2], 1, "from 0 to 1"), ([0, 0], np.nan, "finite")],
)
def test_invalid_arrays_are_rejected(uncertainties, value, message):
    with pytest.raises(PetDinoError, match=message):
        order_images(uncertainties, np.full((2, 4), value), [False, False])


@pytest.fixture
def detector(tmp_path, monkeypatch):
    """Work beside `photos`, with three red images, two blue ones and a borderline green one."""
    detector = FakeDetector()
    monkeypatch.setattr(petdino_core, "load", lambda *_, **__: detector, raising=False)
    monkeypatch.chdir(tmp_path)
    for number in range(3):
        write_image(tmp_path / f"photos/red{number}.png", [("#ff0000", BRIGHT_RED_BOX)], size=(160 + number, 120))
    for number in range(2):
        write_image(tmp_path / f"photos/nested/blue{number}.png", [("#0000ff", BLUE_BOX)], size=(160 + number, 120))
    write_image(tmp_path / "photos/green.png", [("#008800", DARK_RED_BOX)])
    return detector


@pytest.fixture
def run_directory(petdino, detector):
    petdino("detect", "photos", "--out", "found", "--text", "red", "lime", "blue", "--no-pictures")
    return Path("found")


def parse_colours(result):
    return [Path(line.split()[-1]).stem.rstrip("012") for line in result.stdout.splitlines()]


def mark_reviewed(run_directory, names):
    LabelStore(run_directory).save(Path("photos"), dict.fromkeys(names, UserAnnotations([], (), True)))


def test_select_exports_distinct_images_with_predictions(petdino, run_directory):
    result = petdino("select", run_directory, "--count", 3, "--out", "next")
    assert sorted(parse_colours(result)) == ["blue", "green", "red"]
    assert "0.500  green.png" in result.stdout.splitlines()
    assert "Using the run's model, painted." in result.stderr
    coco = json.loads(Path("next/coco.json").read_text())
    assert {image["file_name"] for image in coco["images"]} == {path.name for path in Path("next/images").iterdir()}
    assert sorted(box["bbox"][:2] for box in coco["annotations"]) == [[10, 10], [60, 20], [110, 70]]


def test_reviewed_images_and_those_like_them_are_not_selected(petdino, run_directory):
    mark_reviewed(run_directory, ["red0.png", "green.png"])
    assert parse_colours(petdino("select", run_directory, "--count", 1, "--out", "next")) == ["blue"]
    result = petdino("select", run_directory, "--count", 9, "--out", "all")
    assert sorted(parse_colours(result)) == ["blue", "blue", "red", "red"]
    assert "--count is 9" in result.stderr


def test_fully_reviewed_run_is_rejected(petdino, run_directory):
    mark_reviewed(run_directory, [path.relative_to("photos").as_posix() for path in Path("photos").rglob("*.png")])
    assert "has been reviewed" in petdino("select", run_directory, "--count", 1, "--out", "next", status=1).stderr
    assert not Path("next").exists()


def test_accepted_selection_is_excluded_from_the_next_one(petdino, run_directory):
    first = petdino("select", run_directory, "--count", 2, "--out", "first", "--format", "voc")
    petdino("accept", "first", "--run", run_directory)
    second = petdino("select", run_directory, "--count", 6, "--out", "second")
    assert len(second.stdout.splitlines()) == 4
    assert not set(first.stdout.splitlines()) & set(second.stdout.splitlines())


def test_each_of_several_formats_has_a_subdirectory(petdino, run_directory):
    petdino("select", run_directory, "--count", 2, "--out", "next", "--format", *FORMATS)
    for name in FORMATS:
        assert len(list(Path("next", name).rglob("*.png"))) == 2
    with pytest.raises(PetDinoError, match="only predictions"):
        open_dataset("next/yolo")


@pytest.mark.parametrize("prompt_kinds", [{"text", "visual"}, {"text"}])
def test_first_images_are_chosen_from_a_plain_directory(petdino, detector, prompt_kinds):
    detector.prompt_kinds = frozenset(prompt_kinds)
    result = petdino("select", "photos", "--count", 3, "--out", "photos/first", "--format", "labelme")
    assert sorted(parse_colours(result)) == ["blue", "green", "red"]
    assert [json.loads(path.read_text())["shapes"] for path in Path("photos/first").glob("[!.]*.json")] == [[]] * 3
    assert ("compared by colour" in result.stderr) == ("visual" not in prompt_kinds)


def test_names_only_model_orders_a_run_without_encoding(petdino, detector, run_directory):
    detector.prompt_kinds = frozenset({"text"})
    detector.encodings = 0
    result = petdino("select", run_directory, "--count", 3, "--out", "next")
    assert sorted(parse_colours(result)) == ["blue", "green", "red"]
    assert detector.encodings == 0


def test_descriptors_are_reused_until_pixels_or_model_change(petdino, detector):
    first = petdino("select", "photos", "--count", 6, "--out", "first")
    assert petdino("select", "photos", "--count", 6, "--out", "second").stdout == first.stdout
    assert detector.encodings == 6
    write_image(Path("photos/green.png"))
    petdino("select", "photos", "--count", 6, "--out", "third")
    assert detector.encodings == 7
    detector.configuration = "another input size"
    petdino("select", "photos", "--count", 6, "--out", "fourth")
    assert detector.encodings == 13


def test_changed_and_deleted_images_are_skipped(petdino, run_directory):
    write_image(Path("photos/green.png"), size=(20, 20))
    shutil.rmtree("photos/nested")
    result = petdino("select", run_directory, "--count", 6, "--out", "next", status=3)
    assert parse_colours(result) == ["red"] * 3
    assert "green.png has changed since the run" in result.stderr


def test_unreadable_image_is_skipped_and_one_pixel_image_is_usable(petdino, detector):
    Path("photos/broken.png").write_text("not an image")
    write_image(Path("photos/pixel.png"), size=(1, 1))
    result = petdino("select", "photos", "--count", 8, "--out", "next", status=3)
    assert "pixel.png" in result.stdout
    assert "broken.png" in result.stderr
    assert "broken.png" not in result.stdout


def test_non_empty_output_directory_is_rejected_before_encoding(petdino, detector):
    assert "is not empty" in petdino("select", "photos", "--count", 1, "--out", "photos", status=2).stderr
    assert detector.encodings == 0


def test_select_runs_on_pet_dino_in_batches(petdino, tiny_model, tmp_path):
    for number in range(3):
        write_image(tmp_path / f"photos/{number}.png", [("#ff0000", BRIGHT_RED_BOX), (f"#00{number}0ff", BLUE_BOX)])
    petdino("detect", tmp_path / "photos", "--out", tmp_path / "found", "--text", "cat", "--model", tiny_model)
    for name in "photos", "found":
        output_directory = tmp_path / f"next-{name}"
        options = "--model", tiny_model, "--batch-size", 2, "--workers", 1, "--seed", 1
        petdino("select", tmp_path / name, "--count", 2, "--out", output_directory, *options)
        assert len(list(output_directory.glob("images/*.png"))) == 2
