"""Untrained weights for tests and benchmarks: full-size ones in the authors' layout, and a tiny model in ours."""

import math
import re
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch

from petdino_core.checkpoints import authors
from petdino_core.checkpoints.checkpoint import Checkpoint
from petdino_core.model.config import BertConfig, NetworkConfig, SwinConfig
from petdino_core.model.initialization import initialize_parameters
from petdino_core.model.network import Network

REFERENCE = Path(__file__).parent / "reference"

TINY = NetworkConfig(
    swin=SwinConfig(width=8, depths=(1, 2, 2, 1), heads=(1, 1, 2, 2), window=4),
    bert=BertConfig(width=16, ffn_width=32, layers=1, heads=2),
    width=32,
    ffn_width=64,
    heads=4,
    enhancer_layers=1,
    decoder_layers=2,
    prompt_layers=1,
    queries=40,
    short_side=96,
    long_side=160,
)

# The first pattern that matches gives a tensor's mean and deviation, or a weight matrix's gain.
DISTRIBUTIONS = [
    ("cls_branches", -2, 0.3),
    ("gamma_", 0.3, 0.05),
    (r"sampling_offsets\.bias$", 0, 2),
    ("bias$", 0, 0.02),
]
GAINS = [
    (r"reg_branches\.\d\.4", 0.4),
    (r"^decoder.*self_attn\.attn\.out_proj", 0.3),
    (r"value_proj|cross_attn\.", 1),
    (r"(proj|ffn\.layers\.1|output\.dense)\.weight$", 0.5),
]


def make_seeded_tensor(name, shape):
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name == "query_embedding.weight":  # neighbouring ranks are alike, so a swapped near tie matters little
        angles = np.linspace(0, math.pi, len(noise))
        return (np.outer(np.cos(angles), noise[0]) + np.outer(np.sin(angles), noise[1])) / 2
    for pattern, mean, deviation in DISTRIBUTIONS:
        if re.search(pattern, name):
            return mean + deviation * noise
    if len(shape) == 1:
        return 1 + noise / 10
    if re.search("embedding|level_embed$|bias_table$", name):
        return 0.3 * noise
    gain = next((gain for pattern, gain in GAINS if re.search(pattern, name)), 1)
    return noise * (gain / math.sqrt(math.prod(shape[1:])))


@cache
def _make_bert_tensor(name, shape):
    return torch.tensor(make_seeded_tensor(name, shape), dtype=torch.float32)


def make_authors_state_dict(size, excluded_pattern=None):
    """The weights that the outputs in `reference/` came from, for "swin-t" or "swin-l"."""
    state = {}
    for line in (REFERENCE / f"{size}.keys.tsv").read_text().splitlines():
        name, sides, dtype = line.split("\t")
        shape = tuple(int(side) for side in sides.split("x"))
        if excluded_pattern and re.search(excluded_pattern, name):
            continue
        if dtype == "int64":
            state[name] = torch.zeros(shape, dtype=torch.int64)
        elif name.startswith("language_model"):
            state[name] = _make_bert_tensor(name, shape)
        else:
            state[name] = torch.tensor(make_seeded_tensor(name, shape), dtype=torch.float32)
    return state


@cache
def make_shallow_state_dict():
    """The published layout, with one layer of everything."""
    return make_authors_state_dict("swin-t", r"(blocks|layer|(coder\.|_)layers)\.[1-9]|branches\.[2-9]")


def save_seeded_model(size, directory):
    """Those weights, converted into a model directory."""
    torch.save(make_authors_state_dict(size), directory / "seeded.pth")
    authors.read_pth_file(directory / "seeded.pth").save(directory)
    (directory / "seeded.pth").unlink()


def make_random_checkpoint(config=TINY, seed=0):
    """Initialized and then perturbed, so that no parameter is zero."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = Network(config)
        initialize_parameters(network)
        tensors = {name: tensor + 0.02 * torch.randn_like(tensor) for name, tensor in network.state_dict().items()}
    return Checkpoint(config, tensors, "random weights")
