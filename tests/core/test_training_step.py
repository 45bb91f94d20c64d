"""A training step computes what the authors' code computes, and what the paper describes."""

import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from weights import REFERENCE, TINY

from petdino_core.checkpoints.checkpoint import read_tokenizer
from petdino_core.structures.boxes import convert_to_xyxy, normalize_boxes
from petdino_core.tokenization import CaptionTokenizer
from petdino_core.training.batches import PromptedBatch, Target, pad_images
from petdino_core.training.denoising import add_noise
from petdino_core.training.initialization import build_initial_model
from petdino_core.training.loss import LOSS_TERMS
from petdino_core.training.objective import compute_batch_losses
from petdino_core.training.prompting import ClassPrompts, CueBank, enrich_prompts
from petdino_core.training.recipe import Recipe

CPU = torch.device("cpu")
DEVICE = torch.device("cuda:0") if torch.cuda.is_available() else CPU
STEP = json.loads((REFERENCE / "training_step.json").read_text())
BOX_COUNT = sum(len(entry["boxes"]) for entry in STEP["batch"])
PARAMETER_NAMES = {
    "visual_prompt_model.content_embedding.weight": "prompt_encoder.box_token",
    "visual_prompt_encoder.visual_layers.0.cross_attn.sampling_offsets.weight": (
        "prompt_encoder.layers.0.deformable.offsets.weight"
    ),
    "encoder.layers.0.self_attn.sampling_offsets.weight": "enhancer.image_layers.0.deformable.offsets.weight",
    "encoder.layers.5.ffn.layers.1.weight": "enhancer.image_layers.5.ffn.1.weight",
    "encoder.fusion_layers.0.attn.v_proj.weight": "enhancer.fusions.0.image_key.weight",
    "decoder.layers.0.cross_attn.value_proj.weight": "decoder.layers.0.deformable.value.weight",
    "bbox_head.reg_branches.2.4.weight": "decoder.layers.2.head.box_mlp.2.weight",
    "bbox_head.reg_branches.6.4.weight": "selection.head.box_mlp.2.weight",
    "query_embedding.weight": "decoder.query_embedding",
}


@pytest.fixture(scope="module")
def tokenizer():
    return CaptionTokenizer(read_tokenizer(None))


def make_reference_batch(route, tokenizer, reverse=False):
    images, targets = [], []
    for entry in reversed(STEP["batch"]) if reverse else STEP["batch"]:
        image = Image.open(REFERENCE / "images" / entry["image"]).convert("RGB").crop(entry["crop"])
        images.append(image)
        boxes = normalize_boxes(torch.tensor(entry["boxes"]).float(), image.size)
        labels = entry["classes"]
        if route == "text":
            phrases = [tokenizer.tokenize_phrase(name) for name in STEP["class_names"]]
            targets.append(Target(boxes, torch.tensor(labels), list(range(len(phrases))), phrases=phrases))
        else:
            prompt_labels = sorted(set(labels))
            indices = [[row for row in entry["prompt_rows"] if labels[row] == label] for label in prompt_labels]
            targets.append(Target(boxes, torch.tensor(labels), prompt_labels, example_indices=indices))
    return PromptedBatch(*pad_images(images), targets, route == "text")


def make_cue_bank(width=TINY.width):
    return CueBank(len(STEP["class_names"]), 16, width)


def make_reference_cue_bank(width):
    cue_bank = make_cue_bank(width)
    for label, count in ((3, 2), (5, 3)):
        vectors = torch.tensor(np.random.RandomState(label).standard_normal((count, width))).float()
        cue_bank.push(ClassPrompts([label] * count, vectors))
    return cue_bank


def build_network(recipe, use_backend=True, device=CPU):
    """The meta device has no backend, so it selects the stock modules."""
    return build_initial_model(recipe, device if use_backend else torch.device("meta")).network.to(device).train()


@pytest.mark.parametrize("use_backend", [True, False], ids=["backend", "stock_modules"])
@pytest.mark.parametrize("route", ["visual", "text"])
def test_step_matches_reference_in_either_image_order(route, use_backend, authors_file, tokenizer):
    recipe = Recipe(model=str(authors_file("swin-t")), other_rate=0.01, bank_batch_prompts=False)
    network = build_network(recipe, use_backend, DEVICE)
    assert any(".backends." in type(module).__module__ for module in network.modules()) == use_backend
    expected = STEP[route]
    expected_losses = torch.tensor([[stage[term] for term in LOSS_TERMS] for stage in expected["losses"].values()])

    cue_bank = make_reference_cue_bank(256).to(DEVICE)
    batch = make_reference_batch(route, tokenizer)
    losses, denoising_losses = compute_batch_losses(network, batch, recipe, cue_bank, tokenizer)
    torch.testing.assert_close(losses.cpu() / BOX_COUNT, expected_losses, rtol=1e-3, atol=0)
    assert (denoising_losses > 0).all()
    (losses.sum() / BOX_COUNT).backward()
    for reference_name, expected_norm in expected["gradient_norms"].items():
        gradient = network.get_parameter(PARAMETER_NAMES[reference_name]).grad
        assert gradient.norm().item() == pytest.approx(expected_norm, rel=0.01)
    if route == "visual":
        queues = cue_bank.get_queues()
        assert {str(label): len(queue) for label, queue in queues.items()} == expected["bank_sizes_after"]
    unused_module = network.enhancer.fusions if route == "visual" else network.prompt_encoder
    for module in unused_module, network.backbone, network.bert:
        assert all(parameter.grad is None for parameter in module.parameters())

    with torch.no_grad():
        batch = make_reference_batch(route, tokenizer, reverse=True)
        cue_bank = make_reference_cue_bank(256).to(DEVICE)
        reversed_losses, _ = compute_batch_losses(network, batch, recipe, cue_bank, tokenizer)
    torch.testing.assert_close(reversed_losses, losses, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("overrides", "expected_prompt_counts", "expected_class_0_cue_count"),
    [
        ({"bank_batch_prompts": False}, STEP["visual"]["prompts_per_image"], 3),
        ({}, [8, 7, 8], 6),
        ({"ibp": False}, [4, 4, 5], 3),
        ({"dmd": False}, [6, 5, 6], 0),
        ({"ibp": False, "dmd": False}, [2, 2, 3], 0),
        ({"cue_classes": 1}, [7, 6, 7], 6),
    ],
)
def test_prompt_enrichment_follows_recipe(overrides, expected_prompt_counts, expected_class_0_cue_count):
    label_lists = [sorted(set(entry["classes"])) for entry in STEP["batch"]]
    images = [ClassPrompts(row, torch.full((len(row), 4), float(index))) for index, row in enumerate(label_lists)]
    recipe = Recipe(**overrides)
    enriched, new_cues = enrich_prompts(images, recipe, make_reference_cue_bank(4))
    assert [len(prompts.labels) for prompts in enriched] == expected_prompt_counts
    assert sum(prompts.labels.count(0) for prompts in new_cues) == expected_class_0_cue_count
    if recipe.ibp:  # Class 0 is in every image, so image 0 gets the mean of images 1 and 2.
        assert (enriched[0].labels[2], enriched[0].vectors[2, 0]) == (0, 1.5)


def test_cue_bank_keeps_latest_prompts_and_restores_them_exactly():
    torch.manual_seed(0)
    cue_bank = CueBank(5, 3, 2)
    history = defaultdict(list)
    for count in (0, 1, 4, 20, 2):
        labels = torch.randint(5, (count,)).tolist()
        vectors = torch.randn(count, 2)
        cue_bank.push(ClassPrompts(labels, vectors))
        for label, vector in zip(labels, vectors, strict=True):
            history[label].append(vector)
        restored = CueBank(5, 3, 2)
        restored.load_queues(cue_bank.get_queues())
        with torch.random.fork_rng(devices=[]):
            (prompts,) = cue_bank.sample_prompts(40, image_count=1)
        assert torch.equal(restored.sample_prompts(40, image_count=1)[0].vectors, prompts.vectors)
        expected = {label: torch.stack(vectors[-3:]).mean(0) for label, vectors in history.items()}
        torch.testing.assert_close(dict(zip(prompts.labels, prompts.vectors, strict=True)), expected)


def test_denoising_offsets_positives_less_than_negatives():
    torch.manual_seed(0)
    box = torch.tensor([0.5, 0.5, 0.2, 0.1])
    targets = [Target(box.repeat(count, 1), torch.full((count,), 9), [4, 9]) for count in (3, 1, 0)]
    denoising = add_noise(targets, 1000, 256, CPU)
    is_valid = denoising.weights > 0
    is_positive = denoising.matches >= 0
    is_negative = is_valid & ~is_positive
    assert is_positive.sum(1).tolist() == is_negative.sum(1).tolist() == [999, 333, 0]
    assert (denoising.weights * is_positive).sum(1).tolist() == pytest.approx([3, 1, 0], rel=1e-4)
    offsets = (convert_to_xyxy(denoising.queries.boxes) - convert_to_xyxy(box)).abs() / box[[2, 3, 2, 3]]
    assert offsets[is_positive].max() <= 0.51
    negative_offsets = offsets[is_negative & (denoising.queries.boxes[..., 2:] > 0.01).all(-1)]
    assert 0.49 <= negative_offsets.min() <= negative_offsets.max() <= 1.01
    assert (denoising.queries.labels[is_valid] != 1).float().mean().item() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("route", ["visual", "text"])
def test_activation_checkpointing_preserves_gradients(route, tiny_model, tokenizer):
    gradients = []
    for checkpointing in (False, True):
        rates = {"backbone_rate": 1, "bert_rate": 1, "other_rate": 1}
        recipe = Recipe(model=str(tiny_model), activation_checkpointing=checkpointing, **rates)
        network = build_network(recipe)
        torch.manual_seed(0)
        batch = make_reference_batch(route, tokenizer)
        losses = compute_batch_losses(network, batch, recipe, make_cue_bank(), tokenizer)
        sum(terms.sum() for terms in losses).backward()
        gradients.append({name: tensor.grad for name, tensor in network.named_parameters() if tensor.grad is not None})
    assert "backbone.stages.0.blocks.0.position_bias" in gradients[0]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("route", ["visual", "text"])
def test_images_without_boxes_have_no_box_loss(route, tiny_model, tokenizer):
    recipe = Recipe(model=str(tiny_model))
    empty_target = Target(torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64), [])
    batch = replace(make_reference_batch(route, tokenizer), targets=[empty_target] * 3)
    network = build_network(recipe)
    losses, denoising_losses = compute_batch_losses(network, batch, recipe, make_cue_bank(), tokenizer)
    assert losses.isfinite().all()
    assert not losses[:, 1:].any()
    assert not denoising_losses.any()
    # An empty caption still has [CLS] and [SEP], which are negatives. The visual route has no prompt at all.
    assert (losses[:, 0] > 0).tolist() == [route == "text"] * len(losses)
    losses.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.grad is not None)
