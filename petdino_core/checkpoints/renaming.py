"""Applies a key-conversion table, and infers the architecture from the converted tensors' shapes."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from petdino_core.errors import PetDinoError
from petdino_core.model.config import BertConfig, NetworkConfig, SwinConfig
from petdino_core.model.deformable import POINT_COUNT

type Rule = tuple[str, str | Callable[[re.Match[str]], str]]
"""A pattern and its replacement. Every rule is applied to every name, in order; an empty result drops the tensor."""

BERT_RULES: list[Rule] = [
    (r"^bert\.(pooler\..*|embeddings\.position_ids)", ""),
    (r"^bert\.embeddings\.(?:token_)?(word|position|type)_embeddings\.weight", r"bert.\1_embedding"),
    (r"^bert\.embeddings\.LayerNorm", "bert.norm"),
    (r"^bert\.encoder\.layer\.", "bert.layers."),
    (r"^(bert\..*)attention\.self", r"\1attention"),
    (r"^(bert\..*)attention\.output\.dense", r"\1attention.out"),
    (r"^(bert\..*)attention\.output\.LayerNorm", r"\1attention_norm"),
    (r"^(bert\..*)intermediate\.dense", r"\1ffn.0"),
    (r"^(bert\..*)output\.dense", r"\1ffn.1"),
    (r"^(bert\..*)output\.LayerNorm", r"\1ffn_norm"),
]

DEFORMABLE_RULES: list[Rule] = [
    (r"\w+\.sampling_offsets", "deformable.offsets"),
    (r"\w+\.attention_weights", "deformable.weights"),
    (r"\w+\.value_proj", "deformable.value"),
    (r"\w+\.output_proj", "deformable.out"),
]


def rename_patch_merging(match: re.Match[str]) -> str:
    """Move patch merging from the end of a Swin stage, where the source has it, to the start of the next."""
    return f"backbone.stages.{int(match[1]) + 1}.embed.{['norm', 'reduction'].index(match[2])}"


def convert_tensors(tensors: dict[str, Tensor], rules: Sequence[Rule], merge_order: Sequence[str]) -> dict[str, Tensor]:
    """Rename and reshape `tensors` for `Network`. `merge_order` is the axis order of the source's patch merging."""
    converted = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        if not name:
            continue
        tensor = tensor.float()
        if name == "backbone.stages.0.embed.0.weight":
            tensor = tensor.permute(0, 2, 3, 1).flatten(1)
        elif re.match(r"backbone\.stages\.[1-9]\.embed", name):
            tensor = tensor.unflatten(-1, [-1 if axis == "channel" else 2 for axis in merge_order])
            axes = [merge_order.index(axis) - 3 for axis in ("row", "column", "channel")]
            tensor = tensor.movedim(axes, [-3, -2, -1]).flatten(-3)
        elif re.fullmatch(r"neck\.(projections\.\d+|coarsest)\.weight", name):
            tensor = tensor.flatten(1)
        elif name.endswith("head.bias"):
            tensor = tensor.reshape(1)
        elif ".deformable.offsets." in name:
            tensor = torch.cat([tensor[0::2], tensor[1::2]])
        converted[name] = tensor.contiguous()
    return converted


def read_swin(tensors: dict[str, Tensor], origin: str) -> SwinConfig:
    get_shape = partial(_get_shape, tensors, origin)
    count_children = partial(_count_children, tensors)
    stages = range(count_children("backbone.stages."))
    return SwinConfig(
        width=get_shape("backbone.stages.0.embed.0.weight")[0],
        depths=tuple(count_children(f"backbone.stages.{stage}.blocks.") for stage in stages),
        heads=tuple(get_shape(f"backbone.stages.{stage}.blocks.0.position_bias")[1] for stage in stages),
        window=round(get_shape("backbone.stages.0.blocks.0.position_bias")[0] ** 0.5 + 1) // 2,
        first_output=len(stages) - count_children("neck.projections."),
    )


def read_bert(tensors: dict[str, Tensor], origin: str) -> BertConfig:
    get_shape = partial(_get_shape, tensors, origin)
    vocabulary, width = get_shape("bert.word_embedding")
    return BertConfig(
        vocabulary=vocabulary,
        positions=get_shape("bert.position_embedding")[0],
        width=width,
        ffn_width=get_shape("bert.layers.0.ffn.0.weight")[0],
        layers=_count_children(tensors, "bert.layers."),
        heads=max(1, width // 64),
    )


def read_architecture(tensors: dict[str, Tensor], origin: str) -> NetworkConfig:
    get_shape = partial(_get_shape, tensors, origin)
    count_children = partial(_count_children, tensors)
    levels, width = get_shape("enhancer.level_embedding")
    return NetworkConfig(
        swin=read_swin(tensors, origin),
        bert=read_bert(tensors, origin),
        width=width,
        ffn_width=get_shape("enhancer.image_layers.0.ffn.0.weight")[0],
        heads=get_shape("enhancer.image_layers.0.deformable.weights.weight")[0] // (levels * POINT_COUNT),
        enhancer_layers=count_children("enhancer.image_layers."),
        decoder_layers=count_children("decoder.layers."),
        prompt_layers=count_children("prompt_encoder.layers."),
        queries=get_shape("decoder.query_embedding")[0],
        denoising_labels=len(tensors.get("decoder.label_embedding", ())),
    )


def _get_shape(tensors: dict[str, Tensor], origin: str, name: str) -> torch.Size:
    if name not in tensors:
        raise PetDinoError(f"{origin} does not have the expected architecture: tensor {name} is missing.")
    return tensors[name].shape


def _count_children(tensors: dict[str, Tensor], prefix: str) -> int:
    """Count the distinct submodules directly under `prefix`."""
    return len({name.removeprefix(prefix).split(".")[0] for name in tensors if name.startswith(prefix)})
