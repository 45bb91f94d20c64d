"""Adapted banks. Except in the last test, patches of pixels stand in for DINOv2's tokens."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fake_detector import FakeDetector, write_image
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import petdino_core
from petdino_adaptation import DenseAdaptation
from petdino_adaptation.features import ViewFeatures
from petdino_core import Bank, Example, Mark, PetDinoError
from petdino_core.hub import HubError
from petdino_core.structures import compute_iou

COLOURS = {"jar": "#f01000", "lid": "#1030f0"}
EXTRACT_DINOV2_FEATURES = DenseAdaptation.extract_features
PROJECTION = torch.randn(3 * 4 * 4, 384, generator=torch.Generator().manual_seed(0))


class NoisyBoxDetector(FakeDetector):
    """Each side is displaced by up to a fifth of the box, which no linear correction can undo."""

    def predict(self, encoded, prompts):
        generator = torch.Generator().manual_seed(int(encoded.sum()))
        for output in super().predict(encoded, prompts):
            sizes = (output.boxes[:, 2:] - output.boxes[:, :2]).tile(2)
            noise = 0.4 * torch.rand(sizes.shape, generator=generator) - 0.2
            yield replace(output, boxes=output.boxes + noise * sizes)


def extract_patch_features(method, image, encoding):
    size = [4 * max(1, side // 10) for side in image.size]
    pixels = torch.from_numpy(np.array(image.resize(size, Image.Resampling.BOX))) / 255 - 0.2
    return ViewFeatures.from_image(
        image, F.normalize(pixels.unfold(0, 4, 4).unfold(1, 4, 4).flatten(2) @ PROJECTION, dim=2)
    )


def make_example(directory, seed, extra_shapes=()):
    random = np.random.default_rng(seed)
    marks = []
    for index, (x, y) in enumerate(random.permutation([(x, y) for x in (0, 70, 140) for y in (0, 70)]).tolist()):
        margins = random.integers(8, 20, 4) * [1, 1, -1, -1]
        marks.append(Mark(list(COLOURS)[index % 2], tuple((margins + np.array([x, y, x + 70, y + 70])).tolist())))
    shapes = [(COLOURS[mark.name], mark.box) for mark in marks]
    return Example(write_image(directory / f"{seed}.png", [*shapes, *extra_shapes], (280, 140)), marks)


def compute_ious(detections, marks):
    """Return each mark's highest IoU with a detection of its class."""
    ious = compute_iou(torch.tensor([mark.box for mark in marks])[:, None], torch.from_numpy(detections.boxes))
    return (ious * torch.tensor([[name == mark.name for name in detections.names] for mark in marks])).amax(1)


@pytest.fixture(scope="module", autouse=True)
def enable_adaptation():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PETDINO_ADAPTATION")
        patch.setattr(DenseAdaptation, "extract_features", extract_patch_features)
        patch.setattr(DenseAdaptation, "step_count", 60)
        yield


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    background = Example(write_image(directory / "background.png", [], (280, 140)), [])
    return [*(make_example(directory, seed) for seed in range(3)), background]


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return make_example(tmp_path_factory.mktemp("unseen"), 9)


@pytest.fixture(scope="module")
def bank(enable_adaptation, examples):
    return NoisyBoxDetector().make_bank(examples, ["unused", *COLOURS], fit=True)


def test_adaptation_corrects_boxes_on_unseen_image(bank, unseen):
    detections = NoisyBoxDetector().detect(unseen.image, bank)
    unadapted = NoisyBoxDetector().detect(unseen.image, bank.remove_adaptation())
    assert bank.kind == "adapted" and len(detections) == len(unadapted) == 6
    assert compute_ious(detections, unseen.marks).min() > 0.8 > compute_ious(unadapted, unseen.marks).mean()


def test_removing_adaptation_gives_bank_made_without_it(bank, examples):
    expected = NoisyBoxDetector().make_bank(examples, ["unused", *COLOURS], fit=True, adapt=False)
    actual = bank.remove_adaptation()
    assert actual.kind == expected.kind != "adapted" and torch.equal(actual.prompts, expected.prompts)
    assert actual.thresholds == expected.thresholds != bank.thresholds


def test_only_adapted_bank_is_saved_as_version_3(bank, unseen, tmp_path):
    detector = NoisyBoxDetector()
    fingerprints = set()
    for version, saved in ("3", bank), ("2", bank.remove_adaptation()):
        saved.save(tmp_path / version)
        loaded = Bank.load(tmp_path / version)
        assert safe_open(tmp_path / version, "pt").metadata()["version"] == version
        assert loaded.describe() == saved.describe()
        assert np.array_equal(*(detector.rank(unseen.image, each).boxes for each in (saved, loaded)))
        fingerprints |= {detector.prepare(bank=each).fingerprint for each in (saved, loaded)}
    assert len(fingerprints) == 2


@pytest.mark.parametrize("damage", [lambda tensor: tensor[1:], lambda tensor: tensor * torch.nan])
def test_damaged_adaptation_is_rejected(bank, unseen, tmp_path, damage):
    bank.save(tmp_path / "bank")
    tensors = load_file(tmp_path / "bank")
    tensors["adaptation.probe.weights"] = damage(tensors["adaptation.probe.weights"])
    save_file(tensors, tmp_path / "damaged", safe_open(tmp_path / "bank", "pt").metadata())
    with pytest.raises(PetDinoError, match="damaged"):
        NoisyBoxDetector().detect(unseen.image, Bank.load(tmp_path / "damaged"))


def test_added_class_and_negative_take_effect_without_refit(bank, tmp_path):
    leaf, distractor = (225, 10, 265, 50), (225, 80, 265, 120)
    example = make_example(tmp_path, 10, [("lime", leaf), ("#c81000", distractor)])
    detector = NoisyBoxDetector()
    assert detector.detect(example.image, bank).names.count("jar") == 4
    extended = detector.make_bank([Example(example.image, [Mark("leaf", leaf), Mark(None, distractor)])], base=bank)
    detections = detector.detect(example.image, extended)
    assert extended.kind == "adapted" and compute_ious(detections, example.marks).min() > 0.8
    assert compute_ious(detections, [Mark("leaf", leaf)]) > 0.5
    assert compute_ious(detections, [Mark("jar", distractor)]) == 0


def test_tiles_and_batches_give_boxes_in_image_coordinates(bank, unseen):
    detector = NoisyBoxDetector()
    detector.max_batch_size = 2
    for detections in detector.detect([unseen.image] * 2, detector.prepare(bank=bank, tile=160)):
        assert compute_ious(detections, unseen.marks).min() > 0.8


@pytest.mark.parametrize("size", [(280, 140), (1, 1), (400, 3)])
def test_blank_image_has_no_detections(bank, size):
    assert not len(NoisyBoxDetector().detect(Image.new("RGB", size), bank))


def test_folds_never_train_on_their_images_and_harmful_adaptation_is_dropped(tmp_path, monkeypatch):
    examples = [make_example(tmp_path, seed) for seed in range(5)]
    crowd = Mark("jar", (220, 10, 270, 60), crowd=True)
    examples[0] = Example(examples[0].image, [*examples[0].marks, crowd, Mark(None, (220, 70, 270, 120))])

    def fit(method, views, class_count):
        assert sorted(len(view.boxes) for view in views) == [6] * 4
        assert all(view.ignored_boxes.tolist() in ([], [list(crowd.box)]) for view in views)
        return {"seen": torch.stack([view.features.tokens for view in views])}

    def load_refiner(method, tensors, class_count):
        def refine_detections(features, detections):
            assert not any(torch.equal(features.tokens, tokens) for tokens in tensors["seen"])
            return detections.boxes + 15, F.one_hot(detections.labels, class_count) * detections.scores[:, None]

        return refine_detections

    monkeypatch.setattr(DenseAdaptation, "fit", fit)
    monkeypatch.setattr(DenseAdaptation, "load_refiner", load_refiner)
    bank = FakeDetector().make_bank(examples, fit=True)
    assert bank.adaptation is None and bank.estimate.ap_by_kind["adapted"] < 10 < bank.estimate.ap_by_kind[bank.kind]


def test_failed_download_leaves_unadapted_bank_with_note(examples, monkeypatch):
    monkeypatch.setattr(DenseAdaptation, "extract_features", Mock(side_effect=HubError("Cannot reach the Hub.")))
    bank = NoisyBoxDetector().make_bank(examples, fit=True)
    assert bank.adaptation is None and bank.thresholds and "not adapted" in bank.notes[0]


def test_other_models_get_the_tokens_that_lite_shares(unseen, monkeypatch):
    monkeypatch.setattr(DenseAdaptation, "extract_features", EXTRACT_DINOV2_FEATURES)
    lite = petdino_core.load("lite", "cpu", "fp32")
    lite.detr = Mock(return_value=(torch.zeros(1, 1, 4), torch.zeros(1, 1, 91)))
    image = Image.open(unseen.image)
    method = DenseAdaptation(lite.runtime)
    shared = method.extract_features(image, lite.encode(image))
    assert "_dinov2" not in vars(method)
    torch.testing.assert_close(method.extract_features(image, None).tokens, shared.tokens)
