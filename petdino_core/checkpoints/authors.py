"""Reads the authors' `.pth` files, and mmdetection's MM-Grounding-DINO files, which lack only the prompt encoder."""

import pickle
import shlex
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from petdino_core.checkpoints import renaming
from petdino_core.checkpoints.checkpoint import Checkpoint
from petdino_core.errors import PetDinoError

_MODALITIES = {"v": "image", "l": "text"}
_NORM_NAMES = {
    "enhancer.image_layers": ["deformable_norm", "ffn_norm"],
    "enhancer.text_layers": ["attention_norm", "ffn_norm"],
    "prompt_encoder.layers": ["deformable_norm", "attention_norm", "ffn_norm"],
    "decoder.layers": ["attention_norm", "text_norm", "deformable_norm", "ffn_norm"],
}

RULES: list[renaming.Rule] = [
    (r"^module\.", ""),
    (r".*relative_position_index", ""),
    (r"^language_model\.language_backbone\.body\.model", "bert"),
    *renaming.BERT_RULES,
    *renaming.DEFORMABLE_RULES,
    (r"ffn\.layers\.(\d)(\.0)?", r"ffn.\1"),
    (r"self_attn\.attn", "attention"),
    (r"cross_attn_text\.attn", "text_attention"),
    (r"attention\.out_proj", "attention.out"),
    (r"ref_point_head\.layers", "box_embedding.mlp"),
    # Backbone and neck
    (r"^backbone\.patch_embed\.projection", "backbone.stages.0.embed.0"),
    (r"^backbone\.patch_embed\.norm", "backbone.stages.0.embed.1"),
    (r"^backbone\.stages\.(\d)\.downsample\.(norm|reduction)", renaming.rename_patch_merging),
    (r"^backbone\.norm(\d)", r"backbone.stages.\1.output_norm"),
    (r"\.norm1\.", ".attention_norm."),
    (r"\.norm2\.", ".ffn_norm."),
    (r"attn\.w_msa\.relative_position_bias_table", "position_bias"),
    (r"attn\.w_msa\.qkv", "qkv"),
    (r"attn\.w_msa\.proj", "out"),
    (r"^neck\.convs\.(\d)\.conv", r"neck.projections.\1"),
    (r"^neck\.convs\.(\d)\.gn", r"neck.norms.\1"),
    (r"^neck\.extra_convs\.0\.conv", "neck.coarsest"),
    (r"^neck\.extra_convs\.0\.gn", "neck.coarsest_norm"),
    # Enhancer
    (r"^level_embed$", "enhancer.level_embedding"),
    (r"^text_feat_map", "enhancer.text_projection"),
    (r"^encoder\.layers", "enhancer.image_layers"),
    (r"^encoder\.text_layers", "enhancer.text_layers"),
    (r"^encoder\.fusion_layers", "enhancer.fusions"),
    (r"gamma_([vl])", lambda match: f"{_MODALITIES[match[1]]}_gain"),
    (r"layer_norm_([vl])", lambda match: f"{_MODALITIES[match[1]]}_norm"),
    (r"attn\.([vl])_proj", lambda match: f"{_MODALITIES[match[1]]}_key"),
    (r"attn\.values_([vl])_proj", lambda match: f"{_MODALITIES[match[1]]}_value"),
    (r"attn\.out_([vl])_proj", lambda match: f"{_MODALITIES[match[1]]}_out"),
    # Prompt encoder
    (r"^visual_prompt_model\.content_embedding\.weight", "prompt_encoder.box_token"),
    (r"^visual_prompt_model\.universal_content_embedding\.weight", "prompt_encoder.universal_token"),
    (r"^visual_feat_map", "prompt_encoder.projection"),
    (r"^visual_prompt_encoder\.(visual_)?", "prompt_encoder."),
    # Selection and decoder
    (r"^memory_trans_fc", "selection.projection"),
    (r"^memory_trans_norm", "selection.norm"),
    (r"^query_embedding\.weight", "decoder.query_embedding"),
    (r"^dn_query_generator\.label_embedding\.weight", "decoder.label_embedding"),
    (r"^bbox_head\.cls_branches\.(\d+)", r"decoder.layers.\1.head"),
    (r"^bbox_head\.reg_branches\.(\d+)\.(\d)", lambda m: f"decoder.layers.{m[1]}.head.box_mlp.{int(m[2]) // 2}"),
    *(
        (rf"^({prefix}\.\d+)\.norms\.{index}", rf"\1.{norm}")
        for prefix, norms in _NORM_NAMES.items()
        for index, norm in enumerate(norms)
    ),
    (r"^(prompt_encoder\.layers\.\d+)\.(attention|ffn)", r"\1.mix.\2"),
]

_LEGACY_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
"""The first bytes of a checkpoint in PyTorch's non-zip format."""
_CONVERSION_SCRIPT = "import sys, torch; torch.save(torch.load(sys.argv[1], 'cpu', weights_only=False), sys.argv[2])"


def read_pth_file(path: Path) -> Checkpoint:
    """Read a `.pth` file without running its pickled code."""
    state_dict = _load_state_dict(path)
    # The head after the last decoder layer's belongs to query selection.
    head_count = sum("cls_branches" in name for name in state_dict)
    rules = [*RULES, (rf"^decoder\.layers\.{head_count - 1}\.head", "selection.head")]
    tensors = renaming.convert_tensors(state_dict, rules, merge_order=("channel", "row", "column"))
    for name in [name for name in tensors if ".in_proj_" in name]:
        attention, kind = name.split(".in_proj_")
        for part, tensor in zip(("query", "key", "value"), tensors.pop(name).chunk(3), strict=True):
            tensors[f"{attention}.{part}.{kind}"] = tensor.clone()
    return Checkpoint(renaming.read_architecture(tensors, str(path)), tensors, str(path))


class _Placeholder:
    """Replaces every pickled global that PyTorch does not consider safe, so that none of them runs."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _load_state_dict(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        if file.read(len(_LEGACY_HEADER)) == _LEGACY_HEADER:
            command = f'python -c "{_CONVERSION_SCRIPT}" {shlex.quote(str(path))} converted.pth'
            raise PetDinoError(
                f"{path} is in PyTorch's legacy non-zip format, which cannot be loaded without running its pickled "
                f"code. If you trust the file, convert it and pass converted.pth as the model: {command}"
            )
    try:
        unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Placeholder, name) for name in unsafe_globals]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, LookupError) as error:
        raise PetDinoError(f"{path} is not a checkpoint, is truncated, or requires running pickled code.") from error
    tensors = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise PetDinoError(f"{path} contains no state_dict in mmdetection's layout.")
    return tensors
