"""Reads directories that transformers saved: MM-Grounding-DINO, LLMDet, and pretrained Swin and BERT."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from petdino_core.checkpoints import renaming
from petdino_core.checkpoints.checkpoint import Checkpoint, find_tokenizer_file, read_tensors
from petdino_core.errors import PetDinoError

MODEL_TYPE = "mm-grounding-dino"
_MODALITIES = {"vision": "image", "text": "text"}
_FIXED_SETTINGS = {
    "activation_function": "relu",
    "embedding_init_target": True,
    "layer_norm_eps": 1e-5,
    "position_embedding_type": "sine",
    "positional_embedding_temperature": 20,
    "two_stage": True,
}

RULES: list[renaming.Rule] = [
    (r"^model\.", ""),
    (r"^text_backbone", "bert"),
    (r"LayerNorm\.gamma", "LayerNorm.weight"),
    (r"LayerNorm\.beta", "LayerNorm.bias"),
    *renaming.BERT_RULES,
    # Swin, in the names of version 4 and of version 5
    (r"^backbone\.conv_encoder\.model\.(swin\.)?", "swin."),
    (r"^(swin\.layernorm|classifier|cls)\..*|.*relative_position_index", ""),
    (r"^swin\.embeddings\.patch_embeddings\.projection", "backbone.stages.0.embed.0"),
    (r"^swin\.embeddings\.norm", "backbone.stages.0.embed.1"),
    (r"^swin\.encoder\.layers\.(\d)\.downsample\.(norm|reduction)", renaming.rename_patch_merging),
    (r"^swin\.encoder\.layers", "backbone.stages"),
    (r"^swin\.hidden_states_norms\.stage(\d)", lambda match: f"backbone.stages.{int(match[1]) - 1}.output_norm"),
    (r"attention\.\w+\.relative_position_bias_table", "position_bias"),
    (r"^(backbone\..*)attention\.(?:self\.)?([qkv])\w+", r"\1\2"),
    (r"attention\.(output\.dense|o_proj)", "out"),
    (r"intermediate\.dense|(mlp\.)?fc1", "ffn.0"),
    (r"output\.dense|(mlp\.)?fc2", "ffn.1"),
    (r"layer_?norm_before", "attention_norm"),
    (r"layer_?norm_after|final_layer_norm", "ffn_norm"),
    # Neck and enhancer
    (r"^input_proj_vision\.(\d)\.0", r"neck.projections.\1"),
    (r"^input_proj_vision\.(\d)\.1", r"neck.norms.\1"),
    (r"^level_embed$", "enhancer.level_embedding"),
    (r"^text_projection", "enhancer.text_projection"),
    *renaming.DEFORMABLE_RULES,
    (r"deformable_layer\.self_attn_layer_norm", "deformable_layer.deformable_norm"),
    (r"^encoder\.layers\.(\d+)\.deformable_layer", r"enhancer.image_layers.\1"),
    (r"^encoder\.layers\.(\d+)\.text_enhancer_layer", r"enhancer.text_layers.\1"),
    (r"^encoder\.layers\.(\d+)\.fusion_layer", r"enhancer.fusions.\1"),
    (r"(vision|text)_param", lambda match: f"{_MODALITIES[match[1]]}_gain"),
    (r"layer_norm_(vision|text)", lambda match: f"{_MODALITIES[match[1]]}_norm"),
    (r"attn\.(vision|text)_proj", lambda match: f"{_MODALITIES[match[1]]}_key"),
    (r"attn\.values_(vision|text)_proj", lambda match: f"{_MODALITIES[match[1]]}_value"),
    (r"attn\.out_(vision|text)_proj", lambda match: f"{_MODALITIES[match[1]]}_out"),
    # Selection and decoder
    (r"^enc_output_norm", "selection.norm"),
    (r"^enc_output", "selection.projection"),
    (r"^encoder_output_bbox_embed\.layers", "selection.head.box_mlp"),
    (r"^encoder_output_class_embed", "selection.head"),
    (r"^query_position_embeddings\.weight", "decoder.query_embedding"),
    (r"reference_points_head\.layers", "box_embedding.mlp"),
    (r"^decoder\.layer_norm", "decoder.norm"),
    (r"self_attn_layer_norm", "attention_norm"),
    (r"encoder_attn_text_layer_norm", "text_norm"),
    (r"encoder_attn_layer_norm", "deformable_norm"),
    (r"self_attn", "attention"),
    (r"encoder_attn_text", "text_attention"),
    (r"attention\.out_proj", "attention.out"),
    (r"^(?:decoder\.)?bbox_embed\.(\d+)\.layers", r"decoder.layers.\1.head.box_mlp"),
    (r"^(?:decoder\.)?class_embed\.(\d+)", r"decoder.layers.\1.head"),
]


def read_model(directory: Path, config_json: dict[str, Any]) -> Checkpoint:
    """Read a directory whose `config.json` contains `config_json`."""
    supported_settings = _FIXED_SETTINGS | {"decoder_attention_heads": config_json.get("encoder_attention_heads", 8)}
    for key, value in supported_settings.items():
        if config_json.get(key, value) != value:
            raise PetDinoError(f"{directory} has {key}={config_json[key]!r}; only {value!r} is supported.")
    last_level = config_json.get("num_feature_levels", 4) - 1
    neck_rules = [
        (rf"^neck\.projections\.{last_level}", "neck.coarsest"),
        (rf"^neck\.norms\.{last_level}", "neck.coarsest_norm"),
    ]
    tensors = read_weights(directory, neck_rules)
    config = renaming.read_architecture(tensors, str(directory))
    # Heads that the layers share are saved once.
    for name, tensor in list(tensors.items()):
        sharing_key = "decoder_bbox_embed_share" if "box_mlp" in name else "decoder_cls_embed_share"
        if config_json.get(sharing_key, True) and name.startswith("decoder.layers.0.head."):
            for layer in range(1, config.decoder_layers):
                tensors.setdefault(name.replace(".0.head.", f".{layer}.head."), tensor.clone())
    bert = replace(config.bert, heads=(config_json.get("text_config") or {}).get("num_attention_heads", 12))
    return Checkpoint(replace(config, bert=bert), tensors, str(directory), find_tokenizer_file(directory))


def read_weights(directory: Path, extra_rules: Sequence[renaming.Rule] = ()) -> dict[str, Tensor]:
    """Return the tensors of a complete or partial model, under `Network`'s parameter names."""
    files = ["model.safetensors"]
    if (index := directory / "model.safetensors.index.json").exists():
        files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    state_dict = {name: tensor for file in files for name, tensor in read_tensors(directory / file).items()}
    tensors = renaming.convert_tensors(state_dict, [*RULES, *extra_rules], merge_order=("column", "row", "channel"))
    for name in [name for name in tensors if ".q." in name]:
        parts = [name.replace(".q.", f".{part}.") for part in "qkv"]
        if all(part in tensors for part in parts):
            tensors[name.replace(".q.", ".qkv.")] = torch.cat([tensors.pop(part) for part in parts])
    return tensors
