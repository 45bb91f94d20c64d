"""The CPU substitutes compute what the stock modules compute."""

import threading
from concurrent.futures import ThreadPoolExecutor

import network_runs
import pytest
import torch
import torch.nn.functional as F
import weights

from petdino_core.backends import apply_linear, chunking, cpu_layers, onednn, optimize_network
from petdino_core.backends.worker_pool import parallel_map
from petdino_core.model.layers import DotProductAttention
from petdino_core.runtime import Runtime

RUNTIME = Runtime.choose("cpu", "fp32")


@pytest.fixture
def set_thread_count():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


def make_networks():
    stock, optimized = (weights.make_random_checkpoint().build_network() for _ in range(2))
    optimize_network(optimized, torch.device("cpu"))
    return stock, optimized


def test_every_substitute_is_used_and_parameter_names_are_unchanged():
    stock, optimized = make_networks()
    assert set(cpu_layers.SUBSTITUTES.values()) <= {type(module) for module in optimized.modules()}
    assert list(optimized.state_dict()) == list(stock.state_dict())


@pytest.mark.parametrize("chunk_tokens", [7, 40, 2048])
@pytest.mark.parametrize(("batch_size", "is_padded"), [(1, False), (2, False), (2, True)])
def test_inference_equals_stock_modules(monkeypatch, chunk_tokens, batch_size, is_padded):
    monkeypatch.setattr(chunking, "CHUNK_TOKENS", chunk_tokens)
    expected, actual = (
        RUNTIME.run_inference(lambda network=network: network_runs.run_both_routes(network, batch_size, is_padded))
        for network in make_networks()
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def test_gradients_with_drop_path_equal_stock_modules(monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_TOKENS", 40)
    expected, actual = (network_runs.compute_gradients(network) for network in make_networks())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("mask", [None, torch.rand(1, 1, 5, 21) < 0.8, torch.linspace(-2, 2, 21).bfloat16()[None]])
def test_padded_bfloat16_attention_equals_stock_attention(monkeypatch, mask):
    monkeypatch.setattr(cpu_layers, "supports_dtype", lambda dtype: True)
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, count, 8).bfloat16() for count in (5, 21, 21)]
    actual = cpu_layers.CpuDotProductAttention()(*inputs, mask)
    torch.testing.assert_close(actual, DotProductAttention()(*inputs, mask), atol=0.03, rtol=0)


@pytest.mark.parametrize("thread_count", [2, 3, 4])
def test_concurrent_callers_get_identical_results(monkeypatch, set_thread_count, thread_count):
    monkeypatch.setattr(chunking, "CHUNK_TOKENS", 40)
    _, network = make_networks()

    def run_network(_):
        return RUNTIME.run_inference(lambda: network_runs.run_both_routes(network))

    set_thread_count(1)
    expected = run_network(None)
    set_thread_count(thread_count)
    with ThreadPoolExecutor(3) as callers:
        first, *others = callers.map(run_network, range(3))
    torch.testing.assert_close(first, expected, atol=2e-5, rtol=0)
    torch.testing.assert_close(others, [first, first], atol=0, rtol=0)


def test_workers_split_the_threads_and_leave_the_callers_count(set_thread_count):
    set_thread_count(6)
    barrier = threading.Barrier(2, timeout=60)

    def get_thread_state(name):
        barrier.wait()
        return name, torch.get_num_threads(), torch.is_grad_enabled()

    assert RUNTIME.run_inference(lambda: parallel_map(get_thread_state, "ab")) == [("a", 3, False), ("b", 3, False)]
    with ThreadPoolExecutor(1) as new_thread:
        assert torch.get_num_threads() == new_thread.submit(torch.get_num_threads).result() == 6


@pytest.mark.parametrize("divisors", [(0, 1), (1, 0)])
def test_error_in_either_worker_reaches_the_caller(set_thread_count, divisors):
    set_thread_count(2)
    barrier = threading.Barrier(2, timeout=60)
    with pytest.raises(ZeroDivisionError):
        RUNTIME.run_inference(lambda: parallel_map(lambda divisor: barrier.wait() / divisor, divisors))
    assert RUNTIME.run_inference(lambda: parallel_map(abs, [-1, -2, -3])) == [1, 2, 3]


@pytest.mark.parametrize(("activation", "function"), [("none", lambda x: x), ("relu", F.relu), ("gelu", F.gelu)])
@pytest.mark.parametrize("is_convolution", [False, True])
def test_linear_and_its_gradients_equal_torch(monkeypatch, activation, function, is_convolution):
    if is_convolution:
        monkeypatch.setattr(onednn, "_MIN_CONVOLUTION_WEIGHTS", 0)
        monkeypatch.setattr(onednn, "_MIN_CONVOLUTION_TOKENS", 0)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 7), (3, 7), (3,))]
    actual, expected = apply_linear(*inputs, activation), function(F.linear(*inputs))
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), inputs) for x in (actual, expected)))
    with torch.no_grad():
        torch.testing.assert_close(apply_linear(*inputs, activation), expected)


@pytest.mark.parametrize("has_bias", [False, True])
def test_large_linear_equals_torch_for_transposed_operands(has_bias):
    torch.manual_seed(0)
    x = torch.randn(2, 260, 150).mT
    weight = torch.randn(260, 515).T / 16
    bias = torch.randn(515, 2)[:, 0] if has_bias else None
    torch.testing.assert_close(apply_linear(x, weight, bias), F.linear(x, weight, bias))
