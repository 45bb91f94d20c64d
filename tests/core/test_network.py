"""The stock network is functional PyTorch: it compiles, exports and stays on its device."""

import ast
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import weights
from torch._subclasses.fake_tensor import FakeTensorMode

import petdino_core.model
from petdino_core.checkpoints.checkpoint import read_tokenizer
from petdino_core.model.deformable import POINT_COUNT, DeformableAttention, make_table_layout
from petdino_core.model.grid import make_grid
from petdino_core.model.heads import PromptEmbeddings
from petdino_core.model.network import Network
from petdino_core.model.visual_prompts import pad_examples
from petdino_core.tokenization import CaptionTokenizer


@pytest.fixture(scope="module")
def network():
    return weights.make_random_checkpoint().build_network().requires_grad_(False)


def make_inputs(route, seed):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (2, 70, 100, 3), dtype=torch.uint8, generator=generator)
    if route == "visual":
        return pixels, torch.randn(2, 3, weights.TINY.width, generator=generator)
    tokenizer = CaptionTokenizer(read_tokenizer(None))
    names = [["cat", "tea cup"], ["dog"]] if seed else [["sun"], ["red car", "bus"]]
    return pixels, tokenizer.make_captions([list(map(tokenizer.tokenize_phrase, each)) for each in names], "cpu")


@pytest.mark.parametrize("route", ["visual", "text"])
def test_route_compiles_to_one_graph(network, route):
    inputs = make_inputs(route, seed=1)
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), network(*inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("route", ["visual", "text"])
def test_exported_route_matches_on_other_inputs(network, route):
    exported = torch.export.export(network, make_inputs(route, seed=0)).module()
    inputs = make_inputs(route, seed=1)
    torch.testing.assert_close(exported(*inputs), network(*inputs), atol=1e-4, rtol=0)


def test_model_package_has_no_threads_caches_or_device_tests():
    forbidden = {"threading", "concurrent.futures", "cache", "lru_cache", "cached_property", "is_cpu", "is_cuda"}
    for path in Path(petdino_core.model.__file__).parent.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name", "module")}
        strings = {node.value for node in nodes if isinstance(node, ast.Constant)}
        assert not names & forbidden and not strings & {"cpu", "cuda"}, path.name


@pytest.mark.parametrize("is_padded", [False, True])
def test_both_routes_read_no_tensor_value_on_the_host(is_padded):
    """Fake tensors have no values, so any synchronizing read raises."""
    tokenizer = CaptionTokenizer(read_tokenizer(None))
    with FakeTensorMode():
        network = Network(weights.TINY)
        pixels = torch.empty(2, 70, 100, 3, dtype=torch.uint8)
        tokens, grid = network.extract_features(pixels, pixels[..., 0].bool() if is_padded else None)
        memory = network.enhancer.run_visual_route(tokens, grid)
        vectors = network.embed_examples(tokens, memory, grid, pad_examples([[torch.empty(3, 4)]] * 2, "cpu"))
        captions = tokenizer.make_captions([[tokenizer.tokenize_phrase("cat")]] * 2, "cpu")
        text_route = network.fuse_text(tokens, grid, network.bert(captions), captions)
        for (route_memory, prompts), prompt_count in ((memory, PromptEmbeddings(vectors)), 1), (text_route, 4):
            logits = network.decode(route_memory, grid, prompts)[-1].compute_logits(prompts)
            assert logits.shape == (2, weights.TINY.queries, prompt_count)


@pytest.mark.parametrize("seed", range(5))
def test_deformable_sampling_and_its_gradients_equal_grid_sample(seed):
    torch.manual_seed(seed)
    shapes = [tuple(shape) for shape in torch.randint(1, 7, (3, 2)).tolist()]
    batch_size, head_count, query_count, head_width = 2, 2, 9, 3
    grid = make_grid(shapes, "cpu")
    layout = make_table_layout(grid, head_count)
    attention = DeformableAttention(head_count * head_width, head_count, len(shapes))
    attention.value = torch.nn.Identity()
    tokens = torch.randn(batch_size, sum(grid.token_counts), head_count * head_width, requires_grad=True)
    sample_shape = head_count, len(shapes), POINT_COUNT
    locations = (torch.rand(batch_size, query_count, 2, *sample_shape) * 3 - 1).requires_grad_()  # Most lie outside.
    sample_weights = torch.rand(batch_size, query_count, *sample_shape, requires_grad=True)

    points = locations.flatten(3) * layout.extents + 0.5
    actual = attention.sample_values(
        attention.project_values(tokens, layout), points, sample_weights.flatten(2), layout
    )
    expected = 0
    for level, (values, shape) in enumerate(zip(tokens.split(grid.token_counts, dim=1), shapes, strict=True)):
        level_points = locations[..., level, :].permute(0, 3, 1, 4, 2).flatten(0, 1) * 2 - 1
        samples = F.grid_sample(values.mT.reshape(-1, head_width, *shape), level_points, align_corners=False)
        samples = samples.unflatten(0, (batch_size, head_count)).permute(0, 3, 1, 2, 4)
        expected = expected + (samples * sample_weights[:, :, :, None, level]).sum(-1)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(x.square().sum(), (tokens, locations, sample_weights)) for x in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
