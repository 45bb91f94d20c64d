"""A checkpoint that transformers saved gives the same logits and boxes as transformers' implementation."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import MMGroundingDinoConfig, MMGroundingDinoForObjectDetection

import petdino_core
from petdino_core.checkpoints import read_tokenizer
from petdino_core.model.network import PIXEL_MEAN, PIXEL_STD

NAMES = ["cat", "traffic light", "saucer"]


def create_random_model(shared_heads):
    """Randomize every parameter, because constant initial values would hide a wrong key conversion."""
    config = MMGroundingDinoConfig(
        backbone_config={"model_type": "swin", "embed_dim": 8, "depths": [2, 2, 2, 1], "num_heads": [1, 2, 2, 4]}
        | {"out_indices": [2, 3, 4]},
        text_config={"model_type": "bert", "hidden_size": 24, "intermediate_size": 40}
        | {"num_hidden_layers": 2, "num_attention_heads": 3},
        d_model=64,
        encoder_ffn_dim=96,
        decoder_ffn_dim=96,
        encoder_layers=2,
        decoder_layers=3,
        num_queries=20,
        decoder_bbox_embed_share=shared_heads,
        decoder_cls_embed_share=shared_heads,
    )
    torch.manual_seed(0)
    model = MMGroundingDinoForObjectDetection(config).eval().requires_grad_(False)
    for name, tensor in model.named_parameters():
        if tensor.ndim > 1:
            tensor.normal_(std=0.7 * tensor[0].numel() ** -0.5)
        else:
            tensor.normal_(mean=float("bias" not in name), std=0.2)
    return model


def rewrite_as_version_4(directory, model):
    """Version 4 saved index buffers, had no final norm in Swin, and could keep the heads under the decoder."""
    tensors = {
        name: t for name, t in load_file(directory / "model.safetensors").items() if "swin.layernorm" not in name
    }
    assert any(".model.encoder.layers.0.blocks.0.attention.self.query." in name for name in tensors)
    for name in list(tensors):
        if name.endswith("relative_position_bias_table"):
            tensors[name.replace("bias_table", "index")] = torch.zeros(49, 49, dtype=torch.int64)
        if name.startswith(("bbox_embed", "class_embed")):
            tensors[f"model.decoder.{name}"] = tensors.pop(name)
    save_file(tensors, directory / "model.safetensors")


def rewrite_with_state_dict_keys(directory, model):
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, directory / "model.safetensors")


def rewrite_as_shards(directory, model):
    (directory / "model.safetensors").unlink()
    model.save_pretrained(directory, max_shard_size="1MB")


@pytest.mark.parametrize("rewrite", [None, rewrite_as_version_4, rewrite_with_state_dict_keys, rewrite_as_shards])
@pytest.mark.parametrize("shared_heads", [True, False])
def test_scores_and_boxes_match_transformers(tmp_path, shared_heads, rewrite):
    model = create_random_model(shared_heads)
    model.save_pretrained(tmp_path)
    if rewrite:
        rewrite(tmp_path, model)
    detector = petdino_core.load(tmp_path, device="cpu", precision="fp32")
    pixels = np.random.default_rng(0).integers(0, 256, (150, 1333, 3), dtype=np.uint8)  # a size that is not rescaled
    (actual,) = detector.predict(detector.encode(Image.fromarray(pixels)), NAMES)

    tokens = torch.tensor([read_tokenizer(None).encode("cat. traffic light. saucer. ").ids])
    normalized = (torch.tensor(pixels) - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)
    expected = model(pixel_values=normalized.permute(2, 0, 1)[None], input_ids=tokens)
    scores = torch.stack([expected.logits[0][:, span].sigmoid().mean(1) for span in ([1], [3, 4], [6, 7])], dim=1)
    centers, sizes = expected.pred_boxes[0].split(2, dim=1)
    corners = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=1).clamp(0, 1)
    torch.testing.assert_close(actual.scores.logit(), scores.logit(), atol=1e-3, rtol=0)
    torch.testing.assert_close(actual.boxes / torch.tensor([1333, 150] * 2), corners, atol=1e-4, rtol=0)


def test_text_only_model_rejects_example_boxes(tmp_path):
    create_random_model(True).save_pretrained(tmp_path)
    with pytest.raises(petdino_core.PetDinoError, match="names"):
        petdino_core.load(tmp_path).detect(Image.new("RGB", (64, 64)), {"jar": [[1, 1, 20, 20]]})


def test_unsupported_setting_is_rejected(tmp_path):
    config = {"model_type": "mm-grounding-dino", "activation_function": "gelu"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(petdino_core.PetDinoError, match="activation_function"):
        petdino_core.load(tmp_path)
