"""lite, with its real weights, on scikit-image's photos."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from torchvision.ops import box_iou

import petdino_core
from petdino_core import Bank, Example, Mark, PetDinoError
from petdino_core.inference import detect_batch
from petdino_lite import detector

COIN, NEIGHBOUR = (181, 101, 229, 147), (245, 96, 296, 144)


@pytest.fixture(scope="module")
def lite():
    return petdino_core.load("lite", "cpu", "fp32")


@pytest.fixture(scope="module")
def coins(lite):
    return lite.open(skimage.data.coins())


def compute_best_iou(detections, box):
    return float(box_iou(torch.from_numpy(detections.boxes), torch.tensor([box])).max())


@pytest.mark.parametrize("box", [COIN, (305, 16, 365, 73), (20, 35, 67, 75)])
def test_one_box_detects_all_coins(lite, coins, box):
    detections = lite.detect(coins, {"coin": box})
    assert len(detections) == 24 and compute_best_iou(detections, NEIGHBOUR) > 0.75


def test_bfloat16_matches_float32(lite, coins):
    detections = petdino_core.load("lite", "cpu", "bf16").detect(skimage.data.coins(), {"coin": COIN})
    expected = lite.detect(coins, {"coin": COIN})
    assert len(detections) == 24 and min(compute_best_iou(detections, box) for box in expected.boxes.tolist()) > 0.8


def test_prompts_transfer_to_other_images_by_class(lite, coins):
    portrait = lite.open(skimage.data.astronaut())
    assert len(lite.detect(portrait, lite.prepare(boxes={"coin": COIN}, example=coins))) == 0
    person = lite.prepare(boxes={"person": (0, 60, 335, 510)}, example=skimage.data.camera())
    assert compute_best_iou(lite.detect(portrait, person, threshold=0)[0], (20, 15, 365, 511)) > 0.8


def test_added_class_lowers_no_score(lite, coins):
    alone = lite.detect(coins, {"coin": COIN})
    together = lite.detect(coins, {"coin": COIN, "large coin": (305, 16, 365, 73)})
    ious = box_iou(torch.from_numpy(alone.boxes), torch.from_numpy(together.boxes))
    assert len(together) == 24 and set(together.labels) == {0, 1} and ious.amax(1).min() > 0.6
    assert (together.scores[ious.argmax(1)] > alone.scores - 0.01).all()


def test_scene_box_needs_an_example_of_similar_size(lite, coins):
    encoding = lite.encode(coins.load_pixels())
    scene = (0, 0, *coins.size)
    encoding.proposals = torch.cat([encoding.grid[:2] / 2, encoding.grid[:2]])[None], torch.eye(91)[1:2]
    for box, is_detected in (COIN, False), (scene, True):
        (candidates,) = lite.predict(encoding, lite.prepare(boxes={"thing": box}, example=coins, tile=0).bank.prompts)
        assert (candidates.scores[0, 0] > 0) == is_detected


def test_bank_keeps_its_scoring_when_saved_or_extended(lite, coins, tmp_path):
    examples = [Example(coins, [Mark("coin", COIN), Mark("neighbour", NEIGHBOUR)])]
    direct = lite.make_bank(examples)
    vectors = lite.embed(lite.encode(coins.load_pixels()), torch.tensor([[COIN], [NEIGHBOUR]]))
    mean_scores = []
    for bank in direct, replace(direct, vectors=vectors):
        bank.save(tmp_path / "bank.safetensors", overwrite=True)
        extended = lite.make_bank(examples, base=Bank.load(tmp_path / "bank.safetensors"))
        scores = lite.detect(coins, bank).scores
        np.testing.assert_allclose(lite.detect(coins, extended).scores, scores, atol=1e-5)
        mean_scores.append(scores.mean())
    assert mean_scores[0] > mean_scores[1] + 0.05  # Only the second bank divides its scores between the classes.


def test_example_box_is_not_a_candidate(lite, coins):
    gap = (70, 78, 130, 100)
    detections = lite.detect(coins, {"nothing": gap}, threshold=0)
    assert not np.isclose(detections.boxes, gap, atol=0.5).all(1).any()
    prepared = lite.prepare(boxes={"nothing": gap}, example=coins)
    assert np.array_equal(lite.detect(coins, prepared, threshold=0).boxes, detections.boxes)


def test_hundreds_of_classes_are_scored_and_suppressed(lite, coins):
    encoding = lite.encode(coins.load_pixels())
    coin = lite.embed(encoding, [torch.tensor([COIN])])
    others = coin.repeat(300, 1)
    others[:, :384] = torch.randn(300, 384, generator=torch.Generator().manual_seed(0))
    prompts = torch.cat([others, coin])
    (candidates,) = lite.predict(encoding, prompts)
    assert candidates.scores.shape[1] == 301 and (candidates.scores[:, -1] > lite.threshold).sum() == 24
    ious = box_iou(candidates.boxes, candidates.boxes).fill_diagonal_(0)
    assert all(ious[kept][:, kept].max() <= 0.45 for kept in (candidates.scores > 0).T)


@pytest.mark.parametrize("size", [(7350, 150), (8, 8)])
def test_blank_images_of_extreme_sizes_give_valid_boxes(lite, size):
    image = lite.open(Image.new("RGB", size))
    prompts = lite.prepare(boxes={"thing": (1, 1, 7, 7)}, example=image, tile=0)
    detections = lite.detect(image, prompts, threshold=0)
    assert (
        np.isfinite(detections.scores).all() and (detections.boxes >= 0).all() and (detections.boxes <= size * 2).all()
    )


def test_text_prompts_are_rejected(lite, coins):
    with pytest.raises(PetDinoError, match="reads no names"):
        lite.detect(coins, ["coin"])


def test_networks_match_transformers(lite):
    pytest.importorskip("timm", reason="transformers' DETR needs it")
    from transformers import DetrForObjectDetection, Dinov2Model

    pixels = torch.from_numpy(skimage.data.chelsea()[::2, ::2][:140, :224] / 64 - 2).float()[None].permute(0, 3, 1, 2)
    with torch.no_grad():
        tokens = Dinov2Model.from_pretrained(detector.DINOV2)(pixels).last_hidden_state[0, 1:]
        expected = DetrForObjectDetection.from_pretrained(detector.DETR)(pixels)
    boxes, probabilities = lite.detr(pixels)
    assert torch.allclose(lite.dinov2(pixels).flatten(0, 2), tokens, atol=2e-3)
    assert torch.allclose(boxes, expected.pred_boxes, atol=1e-3)
    assert torch.allclose(probabilities, expected.logits.softmax(2)[..., :-1], atol=1e-3)


def test_loads_offline_without_slow_imports(lite):
    code = "import sys, petdino_core; petdino_core.load('lite'); "
    code += "assert not {'transformers', 'torchvision'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)


def test_batch_runs_each_network_once_and_matches_single_images(lite, coins, monkeypatch):
    prompts = lite.prepare(boxes={"coin": COIN}, example=coins)
    pixels = skimage.data.coins()
    images = [coins, lite.open(pixels[::-1].copy()), lite.open(Image.fromarray(255 - pixels).resize((768, 606)))]
    expected = [detect_batch([image], prompts)[0] for image in images]
    assert lite.max_batch_size == 1

    monkeypatch.setattr(lite, "runtime", replace(lite.runtime, batch_size=3))
    for name in "dinov2", "detr":
        monkeypatch.setattr(lite, name, Mock(wraps=getattr(lite, name)))
    actual = detect_batch([lite.open(image.load_pixels()) for image in images], prompts)
    assert [len(call.args[0]) for network in (lite.dinov2, lite.detr) for call in network.call_args_list] == [3, 3]
    for batched, single in zip(actual, expected, strict=True):
        np.testing.assert_allclose(batched.scores[:24], single.scores[:24], atol=1e-3)
        assert min(compute_best_iou(batched, box) for box in single.boxes[:24].tolist()) > 0.99
