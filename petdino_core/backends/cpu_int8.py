"""The large linear layers in int8 on oneDNN, with a scale for each token and for each row of the weight."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from petdino_core.backends.cpu_layers import CpuLinear
from petdino_core.model.enhancer import ImageLayer
from petdino_core.model.layers import Activation, Linear, Mlp, apply_activation
from petdino_core.model.network import Network
from petdino_core.model.swin import SwinBlock

_MAX_WEIGHT = 64
"""Without VNNI, the CPU adds two products in int16 and saturates. 2 * 255 * 64 still fits."""
_MIN_SCALE = 1e-20
_ACTIVATION_MINIMA: dict[Activation, float] = {"relu": 0, "gelu": -0.17}


class _PackedWeight(NamedTuple):
    values: Tensor
    scales: Tensor
    zero_points: Tensor
    bias: Tensor


class Int8Linear(CpuLinear):
    """Without gradients, it multiplies in int8. Its parameters must not change after the first such call."""

    input_minimum: float | None = None
    """A lower bound of the input, which lets all 256 levels lie above it."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return super().forward(x)
        tokens, scales, zero_point = _quantize_tokens(x.flatten(0, -2), self.input_minimum)
        weight = self._packed_weight
        products = torch.ops.onednn.qlinear_pointwise(
            tokens, 1.0, zero_point, weight.values, weight.scales, weight.zero_points, None,
            output_scale=1.0, output_zero_point=0, output_dtype=torch.float32,
            post_op_name="none", post_op_args=[], post_op_algorithm="",
        )  # fmt: skip
        return apply_activation(products.mul_(scales).add_(weight.bias), self.activation).unflatten(0, x.shape[:-1])

    @cached_property
    def _packed_weight(self) -> _PackedWeight:
        assert self.bias is not None
        scales = self.weight.abs().amax(1).clamp_min(_MIN_SCALE) / _MAX_WEIGHT
        values = (self.weight / scales[:, None]).round_()
        bias = self.bias + (self.input_minimum or 0) * values.sum(1) * scales
        packed_values = torch.ops.onednn.qlinear_prepack(values.to(torch.int8), None)
        return _PackedWeight(packed_values, scales, torch.zeros_like(scales, dtype=torch.long), bias)


def quantize_network(network: Network) -> None:
    """Switch the layers with most of the arithmetic to int8. The network is already optimized for the CPU.

    Swin's first stage is too narrow to gain. Sampling offsets, the neck, the text and the decoder stay in float32 too.
    """
    for module in (*network.backbone.stages[1:].modules(), *network.enhancer.image_layers):
        if isinstance(module, SwinBlock):
            _quantize_layers(module.ffn, module.qkv, module.out)
        elif isinstance(module, ImageLayer):
            _quantize_layers(module.ffn, module.deformable.value, module.deformable.out)
    # With ImageNet's Swin-T weights, the last stage's second FFN layers would cause most of the backbone's error.
    for module in network.backbone.stages[-1].modules():
        if isinstance(module, SwinBlock):
            module.ffn[-1].__class__ = CpuLinear


def _quantize_layers(ffn: Mlp, *projections: Linear) -> None:
    for layer in (*ffn, *projections):
        layer.__class__ = Int8Linear
    hidden_layer, output_layer = ffn
    assert isinstance(hidden_layer, Int8Linear) and isinstance(output_layer, Int8Linear)
    output_layer.input_minimum = _ACTIVATION_MINIMA[hidden_layer.activation]


def _quantize_tokens(x: Tensor, minimum: float | None) -> tuple[Tensor, Tensor, int]:
    """Return uint8 levels [N, K], scales [N, 1] and a zero point, which approximate `x` less any `minimum`."""
    if minimum is None:
        zero_point = 128
        scales = x.abs().amax(1, keepdim=True).clamp_min_(_MIN_SCALE) / 127
        levels = x * scales.reciprocal()
    else:
        zero_point = 0
        levels = x - minimum
        scales = levels.amax(1, keepdim=True).clamp_min_(_MIN_SCALE) / 255
        levels *= scales.reciprocal()
    # Adding 2**23 rounds to an integer in the mantissa's low byte. That is faster than converting from float32.
    return levels.add_(2**23 + zero_point).view(torch.int32).to(torch.uint8), scales, zero_point
