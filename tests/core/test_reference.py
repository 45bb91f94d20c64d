"""The network computes what the authors' code computes."""

import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from weights import REFERENCE

import petdino_core
from petdino_core.checkpoints.checkpoint import read_tokenizer
from petdino_core.model.heads import PromptEmbeddings
from petdino_core.structures.phrases import clean_class_name
from petdino_core.tokenization import CaptionTokenizer

CASES = json.loads((REFERENCE / "cases.json").read_text())


@pytest.fixture(scope="module")
def detectors(authors_file):
    return {size: petdino_core.load(authors_file(size), precision="fp32") for size in ("swin-t", "swin-l")}


def load_expected(name, request):
    directory = REFERENCE if name.endswith("small") else request.getfixturevalue("shared") / "reference"
    return load_file(directory / "expected" / f"{name}.safetensors")


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual.cpu(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_case_matches_reference_outputs(name, detectors, request):
    case, expected = CASES[name], load_expected(name, request)
    detector = detectors[case["checkpoint"]]
    network, device = detector.network, detector.runtime.device
    network.config = replace(network.config, short_side=case["resize"][0], long_side=case["resize"][1])
    encoded = detector.encode(Image.open(REFERENCE / "images" / case["image"]).convert("RGB"))
    if "text" in case:
        inputs = [clean_class_name(name) for name in case["text"]]
    elif "boxes" in case:
        inputs = detector.embed(encoded, [torch.tensor(boxes) for boxes in case["boxes"].values()])
    else:
        inputs = load_expected(case["prompts_from"], request)["prompts"]

    # End to end: each of the authors' detections is among ours, whatever its rank.
    (candidates,) = detector.predict(encoded, inputs)
    same_box = torch.cdist(expected["detections.boxes"], candidates.boxes, p=torch.inf) <= 1.5
    errors = candidates.scores.T[expected["detections.labels"]] - expected["detections.scores"][:, None]
    assert (same_box & (errors.abs() <= 2e-3)).any(1).all()
    assert_close(candidates.scores.flatten().topk(300).values, expected["detections.scores"], 2e-3)

    # Stage by stage. Near ties can swap ranks, so the decoder is given the authors' order.
    with detector.runtime.inference():
        tokens, grid = encoded.tokens[None], encoded.grid
        if "text" in case:
            caption_tokenizer = CaptionTokenizer(read_tokenizer(None))
            captions = caption_tokenizer.make_captions(
                [[caption_tokenizer.tokenize_phrase(phrase) for phrase in inputs]], device
            )
            assert captions.token_ids[0].tolist() == expected["text.token_ids"].tolist()
            memory, vectors = network.enhancer.run_text_route(tokens, grid, network.bert(captions), captions)
        else:
            memory, vectors = encoded.memory[None], inputs[None].to(device)
        prompts = PromptEmbeddings(vectors, is_text="text" in case)
        selected = network.selection.select_tokens(memory, grid, prompts)
        proposals = network.selection.propose_boxes(memory, grid, expected["selected"][None].to(device))
        prediction = network.decoder(proposals.boxes, memory, grid, prompts)[-1]

    assert_close(tokens[0, expected["neck.rows"]], expected["neck"], 1e-3)
    assert_close(memory[0, expected["memory.rows"]], expected["memory"], 1e-3)
    assert_close(vectors[0], expected["prompts"], 1e-3)
    assert set(selected[0].tolist()) == set(expected["selected"].tolist())
    assert_close(prediction.compute_logits(prompts)[0], expected["logits"], 1e-3)
    assert_close(prediction.boxes[0], expected["boxes"], 1e-4)
