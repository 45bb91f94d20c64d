"""int8 stays within its rounding error, and is refused where no model implements it."""

import network_runs
import pytest
import torch
import weights

import petdino_core
from petdino_core.backends import optimize_network
from petdino_core.backends.cpu_int8 import Int8Linear, quantize_network
from petdino_core.backends.onednn import supports_dtype
from petdino_core.errors import UsageError
from petdino_core.runtime import Runtime

pytestmark = pytest.mark.skipif(not supports_dtype(torch.int8), reason="needs an x86 CPU with AVX2")


def make_layer(weight, input_minimum=None):
    layer = Int8Linear(weight.shape[1], len(weight))
    layer.load_state_dict({"weight": weight, "bias": torch.randn(len(weight))})
    layer.input_minimum = input_minimum
    return layer


@pytest.mark.parametrize("input_minimum", [None, 0, -0.17])
@torch.no_grad()
def test_values_on_the_levels_multiply_exactly_without_saturating(input_minimum):
    torch.manual_seed(0)
    for width in torch.randint(2, 200, (8,)).tolist():
        weight = torch.randint(-64, 65, (9, width)).float()
        weight[:, 0] = weight[0] = 64
        weight[1] = -64
        weight[2] = 0
        lowest, highest = (-127, 127) if input_minimum is None else (0, 255)
        levels = torch.randint(lowest, highest + 1, (2, 7, width))
        levels[..., 1] = levels[0, 0] = highest
        levels[0, 1] = lowest
        levels[0, 2] = 0
        x = levels * torch.rand(2, 7, 1).add(0.01) / 100 + (input_minimum or 0)
        layer = make_layer(weight / 64, input_minimum)
        torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("outlier", [1e6, torch.inf, torch.nan])
@torch.no_grad()
def test_outlier_affects_only_its_own_token(outlier):
    torch.manual_seed(0)
    layer = make_layer(torch.randn(10, 32))
    x = torch.randn(20, 32)
    x[0, 5] = outlier
    actual = layer(x)
    assert torch.equal(actual[1:], layer(x[1:]))
    assert torch.equal(actual[0].isfinite(), (x[0] @ layer.weight.T).isfinite())


def test_network_memory_is_close_to_float32_and_gradients_are_unchanged():
    stock, quantized = (weights.make_random_checkpoint().build_network() for _ in range(2))
    optimize_network(quantized, torch.device("cpu"))
    quantize_network(quantized)
    assert [isinstance(layer, Int8Linear) for layer in quantized.backbone.stages[-1].blocks[0].ffn] == [True, False]
    runtime = Runtime.choose("cpu", "int8", supports_int8=True)
    expected = runtime.run_inference(lambda: network_runs.run_both_routes(stock, 2, is_padded=True))
    actual = runtime.run_inference(lambda: network_runs.run_both_routes(quantized, 2, is_padded=True))
    for memory_index in 0, 4:
        assert 1e-4 < (actual[memory_index] - expected[memory_index]).norm() / expected[memory_index].norm() < 0.03
    expected, actual = (network_runs.compute_gradients(network) for network in (stock, quantized))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_detect_runs_in_int8_and_its_results_are_not_reused_in_float32(petdino, tiny_model, tmp_path):
    def run_detect(precision, output_name, status=0):
        arguments = weights.REFERENCE / "images" / "coffee.png", "--text", "cup", "--threshold", 0, "--device", "cpu"
        options = "--model", tiny_model, "--precision", precision, "--out", tmp_path / output_name
        return petdino("detect", *arguments, *options, status=status)

    run_detect("int8", "int8")
    run_detect("fp32", "fp32")
    assert (tmp_path / "int8/detections.jsonl").read_text() != (tmp_path / "fp32/detections.jsonl").read_text()
    assert "another precision" in " ".join(run_detect("fp32", "int8", status=1).output.split())


@pytest.mark.parametrize("model", ["lite", "agentdet"])
def test_other_models_refuse_int8(model):
    with pytest.raises(UsageError, match="'int8' is only for inference with a PET-DINO checkpoint"):
        petdino_core.load(model, "cpu", "int8")


def test_int8_is_never_automatic_and_needs_a_supporting_model_on_a_cpu():
    assert Runtime.choose("cpu", supports_int8=True).precision != "int8"
    with pytest.raises(UsageError, match="'int8' is only for inference with a PET-DINO checkpoint"):
        Runtime.choose("cpu", "int8")
    with pytest.raises(UsageError, match="'int8' is only for a CPU, not meta"):
        Runtime.choose("meta", "int8", supports_int8=True)
