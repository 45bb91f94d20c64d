"""The network that a run starts from, and the learning rate multiplier of each of its parameters."""

import json
from dataclasses import replace
from typing import NamedTuple

import torch

from petdino_core import hub
from petdino_core.backends import optimize_network
from petdino_core.checkpoints import renaming, sources, transformers
from petdino_core.checkpoints.checkpoint import Checkpoint, find_tokenizer_file
from petdino_core.model.config import NetworkConfig
from petdino_core.model.initialization import initialize_parameters
from petdino_core.model.layers import Layer
from petdino_core.model.network import Network
from petdino_core.model.swin import SwinBlock
from petdino_core.training.recipe import Recipe, Scratch

_OTHER_RATE_PREFIXES = ("neck.", "enhancer.text_projection.", "enhancer.fusions.", "enhancer.text_layers.")


class InitialModel(NamedTuple):
    network: Network
    inherited: Checkpoint
    """The tensors that were loaded, and not randomly initialized."""
    lr_multipliers: dict[str, float]


def build_initial_model(recipe: Recipe, device: torch.device) -> InitialModel:
    """The network is optimized for `device`, but is still on the CPU."""
    if recipe.inherit:
        inherited = replace(sources.read_checkpoint(sources.locate(recipe.model)), origin=recipe.model)
        inherited.build_network()  # Raises if a tensor is missing: only the modules added below may be.
    else:
        inherited = _load_pretrained_encoders(recipe.scratch)
    config = replace(
        inherited.config,
        prompt_layers=inherited.config.prompt_layers or (NetworkConfig.prompt_layers if recipe.visual_steps else 0),
        denoising_labels=inherited.config.denoising_labels or NetworkConfig.denoising_labels,
        prompt_source=recipe.prompt_source or inherited.config.prompt_source,
    )
    initialized = Network(config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        for name, module in initialized.named_children():
            if any(f"{name}.{key}" not in inherited.tensors for key in module.state_dict()):
                initialize_parameters(module)
    tensors = initialized.state_dict() | inherited.tensors
    network = Checkpoint(config, tensors, inherited.origin).build_network()

    lr_multipliers = {name: _get_lr_multiplier(name, name in inherited.tensors, recipe, config) for name in tensors}
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(lr_multipliers[name] > 0)
        if parameter.requires_grad:
            parameter.data = parameter.data.clone()  # The inherited tensor may be memory-mapped.
    _configure_layers(network, recipe)
    optimize_network(network, device)
    return InitialModel(network, inherited, lr_multipliers)


def get_unfreezing_progress(name: str, recipe: Recipe) -> float:
    """Return the fraction of the run from which the network's parameter `name` trains, if it trains at all."""
    if name.startswith(("backbone.", "bert.")):
        return recipe.unfreeze_backbone_at
    return recipe.unfreeze_enhancer_at if name.startswith(("neck.", "enhancer.")) else 0


def _get_lr_multiplier(name: str, is_inherited: bool, recipe: Recipe, config: NetworkConfig) -> float:
    if name.startswith("backbone.stages."):
        stage_index = int(name.split(".")[2])
        return recipe.backbone_rate if stage_index >= len(config.swin.depths) - recipe.backbone_stages else 0
    if name.startswith("bert."):
        return recipe.bert_rate
    return recipe.other_rate if is_inherited and name.startswith(_OTHER_RATE_PREFIXES) else 1


def _configure_layers(network: Network, recipe: Recipe) -> None:
    blocks = [module for module in network.modules() if isinstance(module, SwinBlock)]
    for depth, block in enumerate(blocks if recipe.backbone_rate else ()):
        block.drop_path = recipe.drop_path * depth / (len(blocks) - 1)
    for module in network.modules():
        if isinstance(module, Layer):
            module.checkpointing = recipe.activation_checkpointing


def _load_pretrained_encoders(scratch: Scratch) -> Checkpoint:
    """Return a checkpoint that holds only the backbone's and BERT's tensors."""
    swin_tensors = transformers.read_weights(hub.download_model(scratch.backbone))
    bert_directory = hub.download_model(scratch.bert)
    bert_tensors = transformers.read_weights(bert_directory)
    head_count = json.loads((bert_directory / "config.json").read_bytes()).get("num_attention_heads", 12)
    config = replace(
        scratch.get_network_config(),
        swin=replace(renaming.read_swin(swin_tensors, scratch.backbone), first_output=scratch.first_stage),
        bert=replace(renaming.read_bert(bert_tensors, scratch.bert), heads=head_count),
    )
    origin = f"{scratch.backbone} and {scratch.bert}"
    return Checkpoint(config, swin_tensors | bert_tensors, origin, find_tokenizer_file(bert_directory))
