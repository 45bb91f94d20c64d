"""Linear layers on oneDNN, which fuses the activation and, on AMD processors, is up to twice as fast as `F.linear`."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from petdino_core.model.layers import Activation, apply_activation, get_compute_dtype

_MIN_CONVOLUTION_WEIGHTS = 2**17
_MIN_CONVOLUTION_TOKENS = 256
"""From these sizes on, with AVX2, oneDNN's 1x1 convolution is up to a quarter faster than its matmul."""


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Tensor:
    """Compute `F.linear` and an activation in autocast's dtype, with oneDNN where it applies."""
    dtype = get_compute_dtype(x)
    x, weight = x.to(dtype), weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    if x.is_cpu and x.numel() and supports_dtype(dtype):
        if not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)):
            return _run_fused_linear(x, weight, bias, activation)
        if dtype == torch.float32:
            return apply_activation(_OneDnnLinear.apply(x, weight, bias), activation)
    return apply_activation(F.linear(x, weight, bias), activation)


@cache
def supports_dtype(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype in (torch.float32, torch.int8)


def _run_fused_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Tensor:
    bias = None if bias is None else bias.contiguous()
    if x.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2":
        if activation == "gelu":  # With 16 vector registers, the fused GELU is slower than a separate pass.
            return torch.ops.aten.gelu_(_run_fused_linear(x, weight, bias))
        if weight.numel() >= _MIN_CONVOLUTION_WEIGHTS and x.shape[:-1].numel() >= _MIN_CONVOLUTION_TOKENS:
            return _run_convolution(x, weight, bias, activation)
    algorithm = "none" if activation == "gelu" else ""  # The exact GELU, not its tanh approximation.
    return torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), bias, activation, [], algorithm)


def _run_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """Apply a linear layer as a 1x1 convolution on one row of pixels, with channels last."""
    pixels = x.reshape(1, 1, -1, x.shape[-1]).contiguous().permute(0, 3, 1, 2)
    kernel = weight.contiguous()[:, :, None, None]
    output = torch.ops.mkldnn._convolution_pointwise(
        pixels, kernel, bias, [0, 0], [1, 1], [1, 1], 1, activation, [], ""
    )
    return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(weight))


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _run_fused_linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_needs_gradient, weight_needs_gradient, bias_needs_gradient = ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight)).contiguous()
        x_gradient = _run_fused_linear(rows, weight.T).view_as(x) if x_needs_gradient else None
        weight_gradient = None
        if weight_needs_gradient:
            inputs = x.reshape(len(rows), -1).to_mkldnn()
            weight_gradient = torch.mkldnn_linear_backward_weights(rows.to_mkldnn(), inputs, weight, False)[0]
        return x_gradient, weight_gradient, rows.sum(0) if bias_needs_gradient else None
