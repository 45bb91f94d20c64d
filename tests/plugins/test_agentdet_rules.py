"""Unit tests of AgentDet's components, against expected values that are computed by hand."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from synthetic_dataset import write_dataset
from torchvision.ops import box_iou

from petdino_agentdet.blackboard import Blackboard, ImageFeatures
from petdino_agentdet.box_tokens import END, TEXT_OFFSET, ParseFailure, compute_frame, encode_boxes, parse_box
from petdino_agentdet.curator import Gate, read_attributes
from petdino_agentdet.few_shot import NOVEL_SPLITS, FewShotSplit
from petdino_agentdet.knowledge_base import Entries
from petdino_agentdet.network import splice_visual_tokens
from petdino_agentdet.regions import SlicProposer, compute_coverage, pool_regions
from petdino_agentdet.training_samples import crop_boxes, crop_maps, sample_window
from petdino_core import PetDinoError, open_dataset

LANDSCAPE_FRAME = compute_frame((400, 200))


@pytest.fixture
def blackboard():
    return Blackboard(ImageFeatures(Image.new("RGB", (8, 8))), ["jar"])


def test_splicing_keeps_delimiters_and_masks_visual_tokens():
    text = torch.arange(6.0)[:, None]
    labels = torch.tensor([10, 11, 12, 13, 14, 15])
    spliced, spliced_labels = splice_visual_tokens(text, labels, torch.tensor([[7.0], [8.0], [9.0]]), start=1, end=3)
    assert spliced[:, 0].tolist() == [0, 1, 7, 8, 9, 3, 4, 5]
    assert spliced_labels.tolist() == [10, 11, -100, -100, -100, 13, 14, 15]


def test_top_k_is_per_class_and_stable():
    labels = torch.tensor([1, 0, 0, 1, 0, 0, 2])
    scores = torch.tensor([0.3, 0.5, 0.9, 0.1, 0.5, 0.2, 0.05])
    entries = Entries(labels, torch.zeros(7, 2), labels, scores, torch.zeros(7, 4), image_digests=torch.arange(7))
    assert entries.keep_top_k(2).image_digests.tolist() == [2, 1, 0, 3, 6]
    assert entries.keep_top_k(1).image_digests.tolist() == [2, 0, 6]


def test_gate_requires_all_three_thresholds():
    entry_scores = torch.tensor([0.8, 0.79, 0.9, 0.9])
    mean_scores = torch.tensor([0.7, 0.9, 0.69, 0.9])
    attribute_scores = torch.tensor([0.22, 0.3, 0.3, 0.21])
    assert Gate().compute_mask(entry_scores, mean_scores, attribute_scores).tolist() == [True, False, False, False]
    assert Gate().compute_mask(entry_scores, mean_scores, None).tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    ("tokens", "expected"), [([10, 5, 60, 45], [0.1, 0.1, 0.6, 0.9]), ([0, 0, 100, 54], [0, 0, 1, 1])]
)
def test_valid_tokens_parse_to_normalized_box(tokens, expected):
    assert parse_box(tokens, LANDSCAPE_FRAME).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([0, 0, 100, 56], ParseFailure.OUT_OF_FRAME),
        ([0, 50, 100, 53], ParseFailure.OUT_OF_FRAME),
        ([60, 5, 10, 45], ParseFailure.MALFORMED),
        ([10, 5, 60, 5], ParseFailure.MALFORMED),
        ([10, 5, 60], ParseFailure.MALFORMED),
        ([10, 5, 60, END], ParseFailure.MALFORMED),
        ([10, 5, TEXT_OFFSET + 7, 45], ParseFailure.MALFORMED),
    ],
)
def test_invalid_tokens_parse_to_failure(tokens, expected):
    assert parse_box(tokens, LANDSCAPE_FRAME) is expected


def test_boxes_round_trip_within_quantization_error():
    rng = np.random.default_rng(0)
    for _ in range(500):
        frame = compute_frame(tuple(rng.integers(8, 3000, 2).tolist()))
        box = torch.tensor(np.sort(rng.random((2, 2)) ** rng.choice([0.01, 1, 9]), 0)).float().flatten()
        parsed = parse_box(encode_boxes(box[None], frame)[0].tolist(), frame)
        assert ((parsed - box) * frame).abs().max() <= 0.0151


def test_augmentation_keeps_patches_and_boxes_aligned():
    rng = np.random.default_rng(0)
    boxes = torch.tensor([[0.25, 0.3, 0.55, 0.7]])
    for _ in range(30):
        window = sample_window(rng)
        expected = compute_coverage(crop_boxes(boxes, window), 100)
        assert (crop_maps(compute_coverage(boxes, 100), window) - expected).abs().mean() < 0.01


def test_region_proposals_include_uniform_shape():
    image = Image.new("RGB", (200, 100), "grey")
    ImageDraw.Draw(image).rectangle([110, 10, 149, 39], "red")
    regions = SlicProposer().propose_regions(image, torch.tensor([0.5, 0, 1, 1]))
    assert box_iou(regions, torch.tensor([[0.55, 0.1, 0.75, 0.4]])).max() > 0.8


def test_pooling_weights_patches_by_coverage():
    patches = torch.tensor([[[3.0, 0], [9, 9]], [[0, 8], [9, 9]]])
    assert pool_regions(patches, torch.tensor([[0, 0, 0.75, 0.5]]))[0].tolist() == pytest.approx([0.6, 0.8])


def test_attribute_file_accepts_bom_comments_and_irregular_spacing(tmp_path):
    path = tmp_path / "attributes.txt"
    path.write_bytes("\ufeff# comment\r\n\r\n Horse : a long  mane; hooves, a 2:1 body,.\r\n".encode())
    horse_phrases = ["a photo of a horse", "horse: a long mane", "horse: hooves", "horse: a 2:1 body"]
    expected = ((0, "a photo of a cow"), *((1, phrase) for phrase in horse_phrases))
    assert read_attributes(path, ["cow", "horse"]) == expected


def test_attribute_file_reports_line_of_unknown_class(tmp_path):
    path = tmp_path / "attributes.txt"
    path.write_text("cow: horns\nhorze: a mane\n")
    with pytest.raises(PetDinoError, match="line 2"):
        read_attributes(path, ["cow", "horse"])


@pytest.mark.parametrize("shots", [0, 1, 3])
def test_novel_class_gets_exact_shot_count(tmp_path, shots):
    dataset = open_dataset(write_dataset(tmp_path / "dataset", 24))
    selections = FewShotSplit.from_name("blue square", shots).sample_boxes(dataset)
    assert list(selections) == [2]
    assert [label for index, rows in selections[2].items() for label in dataset[index].labels[rows]] == [2] * shots
    if shots:
        reseeded = FewShotSplit.from_name("blue square", shots, seed=1).sample_boxes(dataset)
        assert reseeded[2].keys() != selections[2].keys()


@pytest.mark.parametrize("split", NOVEL_SPLITS)
def test_standard_splits_match_dataset_class_names(shared, split):
    dataset = open_dataset(shared / "data" / split.rstrip("123"), "val")
    assert len(FewShotSplit.from_name(split, 1).sample_boxes(dataset)) == (20 if split == "coco" else 5)


@pytest.mark.parametrize("order", ["blackboard", "chain"])
def test_agent_error_propagates_without_deadlock(blackboard, order):
    with pytest.raises(ZeroDivisionError):
        blackboard.run_agents(order, cues=lambda _: 1 / 0, detections=lambda _: blackboard.cues.result())


def test_blackboard_runs_agents_concurrently(blackboard):
    blackboard.run_agents(cues=lambda _: blackboard.references.result(timeout=30), references=lambda _: "posted")
    assert blackboard.cues.result() == "posted"
