"""Replaces a network's modules with the subclasses that are fastest on a device, caches and compiles them."""

from functools import lru_cache

import torch

from petdino_core.backends import cpu_layers, cuda_layers
from petdino_core.backends.kernel_check import check_kernel
from petdino_core.model.decoder import Decoder, DecoderLayer
from petdino_core.model.enhancer import Enhancer, Fusion, ImageLayer
from petdino_core.model.heads import QuerySelection
from petdino_core.model.layers import BoxEmbedding
from petdino_core.model.network import Network

_CACHED_SHAPE_COUNT = 16
"""The position embeddings of one shape take 20 MB in Swin-T."""
_CACHED_METHODS: dict[type, str] = {
    Network: "make_grid",
    cuda_layers.TritonSwinBlock: "gather_position_bias",
    Enhancer: "make_geometry",
    Decoder: "make_layout",
}
_COMPILED_METHODS: dict[type, list[str]] = {
    cuda_layers.TritonSwinBlock: ["project_qkv", "update_tokens"],
    Fusion: ["update_tokens"],
    ImageLayer: ["forward"],
    QuerySelection: ["score_tokens"],
    BoxEmbedding: ["forward"],
    DecoderLayer: ["forward"],
}


def optimize_network(network: Network, device: torch.device) -> None:
    """Change the classes of the modules in place. Their parameters, and the names of those, stay the same."""
    for module in network.modules():
        if device.type == "cpu":
            module.__class__ = cpu_layers.SUBSTITUTES.get(type(module), type(module))
        elif device.type == "cuda":
            module.__class__ = cuda_layers.choose_substitute(module, device)


def cache_geometry(network: Network) -> None:
    """Reuse what depends only on the image's shape. The network is optimized for CUDA, and its weights are constant."""
    for module in network.modules():
        if name := _CACHED_METHODS.get(type(module)):
            setattr(module, name, lru_cache(_CACHED_SHAPE_COUNT)(getattr(module, name)))


def can_compile(device: torch.device) -> bool:
    return check_kernel(_compare_compiled_function, device)


def compile_layers(network: Network, backend: str = "inductor") -> None:
    """Compile the per-token work of a network optimized for CUDA. Layers of one size share code for all shapes."""
    torch._dynamo.config.recompile_limit = 64  # Each Swin stage and precision is a variant of the same function.
    torch.fx.experimental._config.use_duck_shape = False  # Sizes that are equal by chance would cause recompilation.
    for module in network.modules():
        for name in _COMPILED_METHODS.get(type(module), []):
            setattr(module, name, torch.compile(getattr(module, name), dynamic=True, backend=backend))


def _compare_compiled_function(device: torch.device) -> None:
    x = torch.randn(8, 8).to(device)
    torch.testing.assert_close(torch.compile(lambda rows: rows.softmax(1))(x), x.softmax(1))
