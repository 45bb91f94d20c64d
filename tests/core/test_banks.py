"""Building, fitting, calibrating, extending and storing banks."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from fake_detector import BLUE_BOX, BRIGHT_RED_BOX, DARK_RED_BOX, FakeDetector, write_image
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from synthetic_dataset import COLORS, write_dataset

import petdino_core
from petdino_core import Bank, Detections, Example, Mark, PetDinoError, open_dataset
from petdino_core.bank import ExampleRecord
from petdino_core.detector import Candidates
from petdino_core.evaluation import score
from petdino_core.extraction import cross_validation, fitting
from petdino_core.extraction.matching import RankedMatches, match_detections
from petdino_core.extraction.validation import estimate_on_dataset
from petdino_core.progress import no_progress

GRID_BOXES = [(x, y, x + 30, y + 30) for x in range(10, 400, 50) for y in range(10, 200, 50)]


class OversizedBoxDetector(FakeDetector):
    """Scores by a dot product, as PET-DINO does. Its boxes are too large, and its mean scores orange above red."""

    def predict(self, encoded, prompts):
        for output in super().predict(encoded, prompts):
            margins = (output.boxes[:, 2:] - output.boxes[:, :2]) * 0.1
            yield Candidates(
                output.boxes + torch.cat([-margins, margins], 1), output.scores, output.labels, output.features
            )

    def score(self, features, prompts):
        return 4 * features @ prompts.T - 2


def make_examples(directory, labelled=12, image_count=5, colours=("#f01000", "#f0a000")):
    """Each image has 12 jars, of which the first `labelled` are marked, and 12 distractors."""
    random = np.random.default_rng(0)
    examples = []
    for index in range(image_count):
        boxes = [GRID_BOXES[cell] for cell in random.permutation(len(GRID_BOXES))[:24]]
        shapes = [(colours[cell // 12], box) for cell, box in enumerate(boxes)]
        path = write_image(directory / f"{index}.png", shapes, (420, 220))
        examples.append(Example(path, [Mark("jar", box) for box in boxes[:labelled]]))
    return examples


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    file = write_dataset(tmp_path_factory.mktemp("sets") / "squares", images=14, empty=(12, 13))
    for path in file.parent.glob("*.png"):  # FakeDetector needs a black background.
        Image.open(path).point(lambda value: 255 * (value == 255)).save(path)
    return open_dataset(file)


@pytest.fixture(scope="module")
def tiny(tiny_model):
    return petdino_core.load(tiny_model, precision="fp32")


def test_plain_bank_is_mean_of_image_embeddings(tiny, squares):
    bank = tiny.extract_prompts(squares, fit=False)
    for label, indices in enumerate(squares.group_images_by_class()):
        vectors = []
        for index in indices:
            sample = squares[index].load()
            boxes = torch.from_numpy(sample.boxes[sample.labels == label])
            vectors.append(tiny.embed(tiny.encode(sample.image), [boxes])[0])
        assert torch.allclose(bank.prompts[label], torch.stack(vectors).mean(0), atol=1e-4)
    assert bank.is_plain_mean and bank.class_names == tuple(COLORS)


@pytest.mark.parametrize("fit", [False, True])
def test_sampling_follows_seed_and_encodes_each_image_once(squares, fit):
    detector = FakeDetector()
    bank = detector.extract_prompts(squares, shots=3, fit=fit)
    assert bank.labels.bincount().tolist() == [3, 3, 3] and detector.encodings == len(bank.origins)
    assert detector.extract_prompts(squares, shots=3, fit=fit).origins == bank.origins
    assert detector.extract_prompts(squares, shots=3, seed=1, fit=fit).origins != bank.origins


def test_empty_images_are_excluded_unless_background(squares):
    bank = FakeDetector().extract_prompts(squares)
    assert all(origin.marks for origin in bank.origins) and "left out: 2" in bank.notes[0]
    assert sum(not origin.marks for origin in FakeDetector().extract_prompts(squares, background=True).origins) == 2


def test_class_without_examples_is_reported_and_keeps_its_label(tmp_path):
    file = write_dataset(tmp_path / "set")
    labels = json.loads(file.read_text())
    labels["annotations"] = [box for box in labels["annotations"] if box["category_id"] != 1]
    file.write_text(json.dumps(labels))
    detector = FakeDetector()
    bank = detector.extract_prompts(open_dataset(file))
    assert bank.missing == ["red square"] and any("never found: red square" in note for note in bank.notes)
    assert detector.detect(write_image(tmp_path / "a.png", [("blue", BLUE_BOX)]), bank).names == ["blue square"]


def test_examples_are_pooled_by_class_name(tmp_path):
    first, second = write_image(tmp_path / "a.png"), write_image(tmp_path / "b.png", [("blue", BRIGHT_RED_BOX)])
    marks = [Mark("jar", BRIGHT_RED_BOX), Mark("lid", BLUE_BOX)]
    bank = FakeDetector().make_bank([Example(first, marks), Example(second, [Mark("lid", BRIGHT_RED_BOX)])])
    assert [(row["name"], row["images"]) for row in bank.summarize_classes()] == [("jar", 1), ("lid", 2)]


def test_fit_corrects_boxes_and_rejects_background_distractors(tmp_path):
    *examples, test = make_examples(tmp_path, image_count=6)
    examples += [
        Example(write_image(tmp_path / f"empty{n}.png", [("#f0a000", box) for box in GRID_BOXES[n:]]), [])
        for n in (0, 1)
    ]
    detector = OversizedBoxDetector()
    jars = sorted(mark.box for mark in test.marks)
    assert len(detector.detect(test.image, detector.make_bank(examples))) == 24
    bank = detector.make_bank(examples, fit=True)
    output = detector.detect(test.image, bank)
    assert bank.kind == "fitted" and bank.estimate.ap_by_kind["fitted"] > bank.estimate.ap_by_kind["plain"] + 30
    assert np.allclose(sorted(output.boxes.round().tolist()), jars, atol=1)
    assert bank.estimate.ap50.high == 100 and bank.estimate.recall.low < bank.estimate.recall.value == 100


@pytest.mark.parametrize("labelled", [1, 3])
def test_unlabelled_objects_are_not_fitted_as_background(tmp_path, labelled):
    examples = make_examples(tmp_path, labelled, colours=("#f01000", "#2020f0"))
    detector = OversizedBoxDetector()
    bank = detector.make_bank(examples, fit=True)
    output = detector.detect(examples[0].image, bank)
    assert bank.kind == "fitted" and len(output) == 12 and output.scores.min() > 0.7
    assert any("have no label" in note for note in bank.notes)


def test_plain_bank_is_kept_when_fit_does_not_raise_ap(squares):
    bank = FakeDetector().extract_prompts(squares)
    assert bank.kind == "plain" and bank.estimate.ap_by_kind["plain"] == 100 and set(bank.thresholds) == set(COLORS)


def test_cross_validation_excludes_duplicates_of_held_out_image(tmp_path):
    paths = [
        write_image(tmp_path / f"{n}.png", [(colour, box) for box in GRID_BOXES[:4]], (420, 220))
        for n, colour in enumerate(["red", "lime", "blue"])
    ]
    examples = [Example(path, [Mark("jar", box) for box in GRID_BOXES[:4]]) for path in paths * 2]
    detector = FakeDetector()
    bank = detector.make_bank(examples, fit=True)
    assert bank.estimate.images == 3 and bank.estimate.recall.value == 0


def test_fit_is_skipped_with_too_few_examples_or_too_many_classes(tmp_path):
    examples = make_examples(tmp_path)
    many_classes = [
        Example(example.image, [Mark(str(n), BRIGHT_RED_BOX) for n in range(cross_validation.MAX_CLASSES + 1)])
        for example in examples
    ]
    singles = [Example(example.image, [Mark(str(n), BRIGHT_RED_BOX)]) for n, example in enumerate(examples)]
    for case_examples, note in (examples[:2], "Too few"), (singles, "Too few"), (many_classes, "Over 500 classes"):
        bank = OversizedBoxDetector().make_bank(case_examples, fit=True)
        assert bank.is_plain_mean and bank.estimate is None and not bank.thresholds and note in bank.notes[0]


def test_500_classes_are_fitted_on_bounded_candidates_and_all_tested(tmp_path, monkeypatch):
    class_count = cross_validation.MAX_CLASSES
    colours = np.random.default_rng(0).integers(40, 256, (class_count, 3)).tolist()
    boxes = [(x, y, x + 4, y + 4) for x in range(1, 120, 6) for y in range(1, 30, 6)]
    examples = []
    for index in range(10):
        labels = range(index % 5, class_count, 5)
        shapes = [(tuple(colours[label]), box) for label, box in zip(labels, boxes, strict=True)]
        marks = [Mark(str(label), box) for label, box in zip(labels, boxes, strict=True)]
        examples.append(Example(write_image(tmp_path / f"{index}.png", shapes, (121 + index, 31)), marks))
    examples[5:] = examples[6:] + examples[5:6]  # The two images of a class are then in different folds.
    detector = FakeDetector()
    detector.score = Mock(wraps=detector.score)
    monkeypatch.setattr(fitting, "MAX_FITTED_PAIRS", 130 * class_count)
    bank = detector.make_bank(examples, fit=True, tile=0)
    assert len(bank.thresholds) == len(bank.estimate.classes) == class_count and "fitted" in bank.estimate.ap_by_kind
    assert max(len(call.args[0]) for call in detector.score.call_args_list) == 130


def test_notes_report_mislabelled_examples_and_confused_classes(tmp_path):
    shapes = [("red" if cell < 8 else "blue", box) for cell, box in enumerate(GRID_BOXES[:16])]
    examples = []
    for index in range(5):
        marks = [Mark("jar" if colour == "red" else "lid", box) for colour, box in shapes]
        if index < 3:
            marks[:2] = [Mark("lid", box) for box in GRID_BOXES[:2]]
        if index == 4:
            marks.append(Mark("jar", GRID_BOXES[30]))
        examples.append(Example(write_image(tmp_path / f"{index}.png", shapes, (420 + index, 220)), marks))
    notes = "\n".join(FakeDetector().make_bank(examples, fit=True).notes)
    assert "6 of 46 held-out lid were taken for jar" in notes and "the lid at 10,10,40,40 looks like jar" in notes
    notes = "\n".join(FakeDetector().make_bank(examples[2:], fit=True).notes)
    assert "4.png: the jar at 360,110,390,140 is unlike the other examples" in notes


def test_images_beyond_memory_limit_are_fitted_and_encoded_once(tmp_path):
    detector = OversizedBoxDetector()
    detector.encoding_bytes = cross_validation.MAX_RETAINED_BYTES
    bank = detector.make_bank(make_examples(tmp_path, image_count=8), fit=True)
    assert (bank.kind, bank.estimate.images, detector.encodings) == ("fitted", cross_validation.FOLD_COUNT, 8)


def test_tiled_fit_crops_large_images(tmp_path):
    boxes = [(x, y, x + 10, y + 10) for x in range(900, 1200, 60) for y in range(900, 1200, 60)]
    paths = [write_image(tmp_path / f"{n}.png", [("red", box) for box in boxes], (1300 + n, 1300)) for n in range(3)]
    detector = OversizedBoxDetector()
    detector.encoding_bytes = 1_000_000
    bank = detector.make_bank([Example(path, [Mark("dot", box) for box in boxes]) for path in paths], fit=True)
    assert bank.tile == 192 and detector.encodings < 3 * 40 and bank.estimate.recall.value == 100
    assert len(detector.detect(paths[0], bank)) == 25


def test_average_precision_matches_pycocotools(squares):
    random = np.random.default_rng(0)
    bank = FakeDetector().extract_prompts(squares, fit=False)
    predictions, matches = [], []
    for sample in squares:
        annotations = sample.annotations()
        boxes = (annotations.boxes.repeat(4, 0) + random.normal(0, 2, (4 * len(annotations.boxes), 4))).astype(
            np.float32
        )
        labels = np.where(random.random(len(boxes)) < 0.8, annotations.labels.repeat(4), 0)
        predictions.append(Detections(boxes, np.sort(random.random(len(boxes)))[::-1].copy(), labels, bank.class_names))
        marks = [
            Mark(bank.class_names[label], tuple(box))
            for label, box in zip(annotations.labels, annotations.boxes, strict=True)
        ]
        matches.append(match_detections(predictions[-1], ExampleRecord("", None, "", tuple(marks)), np.ones(3, bool)))
    assert 100 * RankedMatches(matches).compute_aps().mean() == pytest.approx(
        score(squares, predictions).metrics["AP"], abs=0.3
    )


def test_pet_dino_held_out_ap_matches_leave_one_out_evaluation(tiny, tmp_path):
    """The untrained model finds no real object, so its own candidates serve as the labels."""
    examples = []
    for index in range(3):
        image = tiny.open(write_image(tmp_path / f"{index}.png", [("red", GRID_BOXES[index]), ("blue", BLUE_BOX)]))
        detections = tiny.detect(image, {"jar": BRIGHT_RED_BOX}, threshold=0)
        examples.append(Example(image, [Mark("jar", tuple(box)) for box in detections.boxes[:4].tolist()]))
    matches = []
    for example in examples:
        others = tiny.make_bank([other for other in examples if other is not example], tile=0)
        record = ExampleRecord("", None, "", example.marks)
        matches.append(match_detections(tiny.rank(example.image, others), record, np.ones(1, bool)))
    expected = 100 * RankedMatches(matches).compute_aps().mean()
    bank = tiny.make_bank(examples, fit=True, tile=0)
    ap_by_kind = bank.estimate.ap_by_kind
    assert expected > 5 and ap_by_kind["plain"] == pytest.approx(expected)
    assert bank.kind == max(ap_by_kind, key=ap_by_kind.get) and bank.estimate.images == 3


@pytest.mark.parametrize("tile", [0, 96])
def test_batched_extraction_matches_single_images(tiny, tiny_model, tmp_path, tile, monkeypatch):
    examples = []
    for index in range(7):  # Two sizes alternate, and the number of classes varies within a batch.
        path = write_image(
            tmp_path / f"{index}.png",
            [("red", BRIGHT_RED_BOX), ((0, 50 * index, 255), BLUE_BOX)],
            (160, 120 + index % 2 * 40),
        )
        examples.append(
            Example(
                path, [Mark("jar", BRIGHT_RED_BOX), Mark("lid", BLUE_BOX), Mark(None, DARK_RED_BOX)][: 1 + index % 3]
            )
        )
    batched = petdino_core.load(tiny_model, precision="fp32", batch_size=3, workers=3)
    encode_batch = Mock(wraps=batched.encode_batch)
    monkeypatch.setattr(batched, "encode_batch", encode_batch)
    expected = tiny.make_bank(examples, fit=True, tile=tile)
    actual = batched.make_bank(examples, fit=True, tile=tile)
    assert max(len(call.args[0]) for call in encode_batch.call_args_list) == 3
    assert actual.origins == expected.origins and actual.kind == expected.kind
    assert actual.labels.tolist() == expected.labels.tolist()
    torch.testing.assert_close(actual.vectors, expected.vectors, atol=1e-4, rtol=0)
    torch.testing.assert_close(actual.negatives, expected.negatives, atol=1e-4, rtol=0)
    assert actual.thresholds == pytest.approx(expected.thresholds, abs=2e-3)
    assert actual.estimate.ap_by_kind == pytest.approx(expected.estimate.ap_by_kind, abs=0.1)


def test_batched_fit_matches_single_images(tmp_path):
    examples = make_examples(tmp_path, image_count=12)
    batched = OversizedBoxDetector()
    batched.max_batch_size = 4
    expected = OversizedBoxDetector().make_bank(examples, fit=True, tile=128)
    actual = batched.make_bank(examples, fit=True, tile=128)
    assert actual.kind == "fitted" and actual.describe() == expected.describe()
    assert torch.equal(actual.fitted, expected.fitted) and torch.equal(actual.box_fit, expected.box_fit)


def test_cached_handle_is_not_decoded_again(tmp_path):
    detector = FakeDetector()
    image = detector.open(write_image(tmp_path / "a.png"))
    marks = [Mark("jar", BRIGHT_RED_BOX), Mark("lid", BLUE_BOX)]
    detector.make_bank([Example(image, marks[:1])])
    image.release_pixels()
    image.path.unlink()
    assert detector.make_bank([Example(image, marks)]).prompts.tolist() == [[1, 0, 0], [0, 0, 1]]
    image.clear_cache()
    assert detector.make_bank([Example(image, marks)]).prompts.tolist() == [[1, 0, 0], [0, 0, 1]]
    assert detector.encodings == 1


@pytest.mark.parametrize("byte_count", [0, 80])
@pytest.mark.parametrize("tile", [None, 0])
def test_unreadable_example_raises(tmp_path, byte_count, tile):
    path = write_image(tmp_path / "truncated.png")
    path.write_bytes(path.read_bytes()[:byte_count])
    examples = [Example(image, [Mark("jar", BRIGHT_RED_BOX)]) for image in (write_image(tmp_path / "a.png"), path)]
    with pytest.raises(PetDinoError, match=r"Cannot read .*truncated\.png"):
        FakeDetector().make_bank(examples, tile=tile)


def test_new_labels_replace_those_of_base(tmp_path):
    detector = FakeDetector()
    photo = write_image(tmp_path / "a.png")
    other = write_image(tmp_path / "b.png", [("lime", BRIGHT_RED_BOX)])
    bank = detector.make_bank([Example(photo, [Mark("jar", BLUE_BOX), Mark(None, DARK_RED_BOX)])])
    corrected = [Example(photo, [Mark("jar", BRIGHT_RED_BOX)]), Example(other, [Mark("leaf", BRIGHT_RED_BOX)])]
    bank = detector.make_bank(corrected, base=bank)
    assert bank.class_names == ("jar", "leaf") and bank.prompts.tolist() == [[1, 0, 0], [0, 1, 0]]
    assert detector.detect(photo, bank).boxes.tolist() == [list(BRIGHT_RED_BOX)]


def test_refit_uses_unchanged_images_of_base(tmp_path):
    detector = OversizedBoxDetector()
    examples = make_examples(tmp_path)
    base = detector.make_bank(examples[:4], fit=True)
    extended = detector.make_bank(examples[4:], base=base)
    assert extended.kind == "fitted" and extended.thresholds == base.thresholds and extended.estimate is None
    examples[0].image.unlink()
    write_image(examples[1].image)
    bank = detector.make_bank(examples[4:], base=base, fit=True)
    assert len(bank.vectors) == 5 and bank.estimate.images == 3 and "only in the means: 2" in bank.notes[0]


def test_save_and_load_round_trip(tmp_path):
    detector = OversizedBoxDetector()
    examples = make_examples(tmp_path)
    examples.append(Example(write_image(tmp_path / "not.png"), [Mark(None, BLUE_BOX)], "naïve ✓"))
    bank = detector.make_bank(examples, ["lid", "jar"], fit=True)
    bank.save(tmp_path / "bank.safetensors")
    loaded = Bank.load(tmp_path / "bank.safetensors")
    assert loaded.describe() == bank.describe() and loaded.origins == bank.origins
    assert detector.prepare(bank=loaded).fingerprint == detector.prepare(bank=bank).fingerprint
    assert np.array_equal(*(detector.detect(examples[0].image, each).boxes for each in (bank, loaded)))
    with pytest.raises(PetDinoError, match="--overwrite"):
        bank.save(tmp_path / "bank.safetensors")


def test_other_weights_newer_versions_and_damaged_files_are_rejected(tiny, squares, tmp_path):
    bank = FakeDetector().extract_prompts(squares, fit=False)
    path = tmp_path / "bank.safetensors"
    with pytest.raises(PetDinoError, match="other weights"):
        tiny.prepare(bank=bank)
    bank.save(path)
    content = path.read_bytes()
    tensors = load_file(path)
    header = safe_open(path, "pt").metadata()
    cases = [
        (tensors, header | {"version": "4"}, "format version 4"),
        ({"weight": torch.zeros(1)}, None, "not a bank"),
        (tensors | {"labels": tensors["labels"] + 3}, header, "damaged"),
        (tensors | {"vectors": tensors["vectors"][1:]}, header, "damaged"),
        (tensors | {"vectors": tensors["vectors"] * torch.nan}, header, "damaged"),
    ]
    for corrupt, metadata, message in cases:
        save_file(corrupt, tmp_path / "corrupt", metadata)
        with pytest.raises(PetDinoError, match=message):
            Bank.load(tmp_path / "corrupt")
    for length in 0, 20, len(content) - 1:
        (tmp_path / "truncated").write_bytes(content[:length])
        with pytest.raises(PetDinoError, match="damaged"):
            Bank.load(tmp_path / "truncated")


def assert_same_bank(actual, expected):
    assert actual.describe() == expected.describe()
    assert torch.equal(actual.vectors, expected.vectors) and torch.equal(actual.prompts, expected.prompts)


def open_jars(directory, examples):
    """Return a data set of the examples, whose images are in `directory`."""
    images = [{"id": n, "file_name": x.image.name, "width": 420, "height": 220} for n, x in enumerate(examples)]
    boxes = [(n, mark.box[:2]) for n, example in enumerate(examples) for mark in example.marks]
    annotations = [{"image_id": n, "category_id": 1, "bbox": [*corner, 30, 30]} for n, corner in boxes]
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "jar"}]}
    path = directory / f"{len(examples)}.json"
    path.write_text(json.dumps(document))
    return open_dataset(path)


@pytest.mark.parametrize("shots", [16, 4])
@pytest.mark.parametrize("fit", [True, False])
def test_adding_corrected_superset_equals_fresh_extraction(tmp_path, shots, fit):
    detector = OversizedBoxDetector()
    examples = make_examples(tmp_path / "first", image_count=9)
    mislabelled = [Example(example.image, [Mark("jar", box) for box in GRID_BOXES[:5]]) for example in examples[:3]]
    base = detector.extract_prompts(open_jars(tmp_path / "first", [*mislabelled, examples[3]]), shots)
    copies = make_examples(tmp_path / "second", image_count=9)
    renamed = [Example(x.image.rename(x.image.with_stem(f"copy-{x.image.stem}")), x.marks) for x in copies]
    renamed[1] = Example(renamed[1].image, [])
    reviewed = open_jars(tmp_path / "second", renamed).select_reviewed(range(9))
    options = {"dataset": reviewed, "shots": shots, "fit": fit}
    assert_same_bank(detector.extract_prompts(**options, base=base), detector.extract_prompts(**options))


def test_adding_keeps_forced_tile_size_and_marks_that_dataset_does_not_label(tmp_path):
    detector = FakeDetector()
    first, second, third = make_examples(tmp_path, image_count=3)
    with_lid = Example(first.image, [Mark("jar", GRID_BOXES[0]), Mark("lid", GRID_BOXES[1])])
    dataset = open_jars(tmp_path, [first, Example(second.image, []), third])
    bank = detector.extract_prompts(dataset, base=detector.make_bank([with_lid, second]))
    marks = {record.name: set(record.marks) for record in bank.origins}
    assert marks == {"0.png": {*first.marks, with_lid.marks[1]}, "1.png": {*second.marks}, "2.png": {*third.marks}}
    assert detector.extract_prompts(dataset, base=detector.make_bank([first], tile=128)).tile == 128


@pytest.mark.parametrize("moved", ["job", "bank", "version 1 job"])
def test_moved_bank_gives_same_refit(tmp_path, moved):
    detector = OversizedBoxDetector()
    path = tmp_path / "job/banks/bank.safetensors"
    base = detector.make_bank(make_examples(tmp_path / "job/images", image_count=4), fit=True)
    base.save(path)
    assert str(tmp_path).encode() not in path.read_bytes()
    if moved == "version 1 job":
        tensors = load_file(path)
        tensors["description"] = torch.tensor(list(json.dumps(base.describe()).encode()), dtype=torch.uint8)
        save_file(tensors, path, safe_open(path, "pt").metadata() | {"version": "1"})
    new_examples = make_examples(tmp_path / "new", image_count=5)[4:]
    expected = detector.make_bank(new_examples, base=Bank.load(path), fit=True)
    destination = tmp_path.with_name(f"{tmp_path.name}-moved") / "deeper"
    destination.mkdir(parents=True)
    if moved == "bank":
        path = path.move_into(destination)
    else:
        path = (tmp_path / "job").move(destination / "renamed") / "banks/bank.safetensors"
    actual = detector.make_bank(new_examples, base=Bank.load(path), fit=True)
    assert actual.estimate.images == 5 and (actual.estimate, actual.notes) == (expected.estimate, expected.notes)
    assert torch.equal(actual.fitted, expected.fitted)


def test_estimate_on_dataset_matches_evaluation_and_omits_own_images(tmp_path):
    detector = OversizedBoxDetector()
    examples = make_examples(tmp_path, image_count=7)
    bank = detector.make_bank(examples[:3], fit=True)
    dataset = open_jars(tmp_path, [*examples[:5], *(Example(x.image, x.marks[:4]) for x in examples[5:])])
    estimate = estimate_on_dataset(detector, bank, dataset, no_progress).estimate
    metrics = petdino_core.evaluate(detector, dataset, "visual-g", bank=bank).metrics
    assert estimate.images == metrics["images"] == 4
    assert [estimate.ap50.value, estimate.ap.value] == pytest.approx([metrics["AP50"], metrics["AP"]], abs=0.1)
    assert estimate.ap50.low < estimate.ap50.value < bank.estimate.ap50.value
    detection_count = sum(len(detector.detect(example.image, bank)) for example in examples[3:])
    assert (estimate.precision.value, estimate.recall.value) == (round(100 * 32 / detection_count, 1), 100)
    assert estimate_on_dataset(detector, bank, dataset.subset(range(4)), no_progress).estimate is None
